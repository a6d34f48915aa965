# @package _global_
# Demo: half an hour of synthetic scenes, whose 0.8 GB of features the reference reader loads and concatenates:
#   fastexp train -m experiment=many_scenes impl=reference,optimized
defaults:
  - override /dataset: seld
  - _self_

dataset:
  demo_scenes: 225

trainer:
  max_steps: 20
