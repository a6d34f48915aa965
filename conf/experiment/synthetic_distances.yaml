# @package _global_
# Demo: learns the demo sounds' directions and distances, as in DCASE 2024, in about three minutes on two cores:
#   fastexp train experiment=synthetic_distances
defaults:
  - synthetic_scenes
  - override /dataset: seld
  - _self_

dataset:
  year: 2024

trainer:
  default_epochs: 20
