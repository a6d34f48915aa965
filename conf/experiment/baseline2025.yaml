# @package _global_
# The audio-only baseline of DCASE 2025, in stereo. Its published scores have not been reproduced here.
#   fastexp train experiment=baseline2025 dataset.path=FOLDER
defaults:
  - override /dataset: seld
  - override /features: mel_stereo
  - _self_

dataset:
  year: 2025
  window_s: 5.0
  hop_s: 5.0
  collisions: last
  channel_swap: 0.0
  frequency_shift: 0.0

optimizer:  # plain Adam
  lr: 1.0e-3
  betas: [0.9, 0.999]
  weight_decay: 0.0

trainer:
  default_epochs: 200
  default_batch_size: 256

schedule:
  warmup_steps: 0
  decay: none
