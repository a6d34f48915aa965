# @package _global_
# Demo: learns the demo sounds' azimuths and distances from stereo, as in DCASE 2025, in about two minutes on two cores:
#   fastexp train experiment=synthetic_stereo
defaults:
  - synthetic_scenes
  - override /dataset: seld
  - _self_

dataset:
  year: 2025
  channel_swap: 0.5

trainer:
  default_epochs: 20
