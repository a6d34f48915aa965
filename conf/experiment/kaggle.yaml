# @package _global_
# The Kaggle settings of facebookresearch/dlrm. Its published AUC has not been reproduced with them.
#   fastexp train experiment=kaggle dataset.path=train.txt
defaults:
  - override /dataset: criteo
  - override /optimizer: sgd
  - _self_

dataset:
  split: [0.857142, 0.071429, 0.071429]  # Six of the seven days for training; the last is halved into validation and test.
  frequency_threshold: 1
  shuffle: true

model:
  embedding_dim: 16
  bottom: [512, 256, 64]
  top: [512, 256]

sampler:
  batch_size: 128

optimizer:
  lr: 0.1
