# @package _global_
# Demo: metric learning on 500 synthetic words, over all triplets of a batch of 1,024:
#   fastexp train -m experiment=many_labels impl=reference,optimized
defaults:
  - override /dataset: clips
  - _self_

dataset:
  demo_classes: 500
  sample_rate: 8000
  crop_s: 0.5

sampler:
  n_labels: 128
  n_instances: 8

loss:
  mining: all

trainer:
  max_steps: 16
  validate_every: 16
