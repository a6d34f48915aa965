# @package _global_
# The line above lets this file set every section, and not only `dataset`.
defaults:
  - /sampler: shuffle
  - /loss: plain_cross_entropy
  - /optimizer: adamw
  - _self_

dataset:
  _target_: examples.text_dataset.TextDataset
  path: null
  context: 64

model:
  _target_: examples.text_dataset.ByteModel
  width: 64

task:
  _target_: examples.text_dataset.TextTask

trainer:
  default_epochs: 3
  default_batch_size: 32
