# @package _global_
# MLPerf's DLRM-DCNv2, on its multi-hot files. Its target, an AUC of 0.80275, has not been reproduced with it.
#   torchrun --nproc-per-node 8 -m fastexp.train experiment=mlperf_dcn dataset.path=FOLDER
defaults:
  - override /dataset: criteo
  - override /model: dcn
  - override /sampler: batch_shuffle  # MLPerf's training days are shuffled already.
  - _self_

dataset:
  remap: false

model:
  embedding_dim: 128
  bottom: [512, 256]
  top: [1024, 1024, 512, 256]
  cross_layers: 3
  cross_rank: 512

sampler:
  batch_size: 65536

optimizer:
  lr: 0.004
  eps: 1.0e-8

trainer:
  shard: true
  validate_every: 3200  # 20 times an epoch
