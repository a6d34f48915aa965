# @package _global_
# An hour of synthetic scenes, whose 1.6 GB of features the reference reader loads and concatenates:
#   python -m fastexp.train -m experiment=many_scenes impl=reference,optimized
defaults:
  - override /dataset: seld
  - _self_

dataset:
  demo_scenes: 450

trainer:
  max_steps: 40
