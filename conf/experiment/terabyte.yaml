# @package _global_
# The Terabyte settings of facebookresearch/dlrm. Its published AUC has not been reproduced with them.
#   fastexp train experiment=terabyte dataset.path=FOLDER
defaults:
  - override /dataset: criteo
  - override /optimizer: sgd
  - _self_

dataset:
  id_modulus: 10000000
  frequency_threshold: 1
  shuffle: true

model:
  embedding_dim: 64
  bottom: [512, 256]
  top: [512, 512, 256]

sampler:
  batch_size: 2048

optimizer:
  lr: 0.1

trainer:
  validate_every: 102400
