# @package _global_
# Demo: learns to detect and localize the demo data's four sounds, in about two minutes on two cores:
#   fastexp train experiment=synthetic_scenes
defaults:
  - override /dataset: seld
  - _self_

dataset:
  demo_scenes: 120
  window_s: 2.0
  hop_s: 1.0
  channel_swap: 1.0
  frequency_shift: 0.0

model:
  filters: 32
