# @package _global_
# Demo: a million rows of synthetic click logs, remapped and shuffled:
#   fastexp train -m experiment=million_rows impl=reference,optimized
defaults:
  - override /dataset: criteo
  - _self_

dataset:
  demo_rows: 1000000
  shuffle: true

sampler:
  batch_size: 2048

trainer:
  max_steps: 40
