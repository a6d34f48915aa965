# @package _global_
# The FOA baseline of DCASE 2023. Its published scores have not been reproduced here.
#   fastexp train experiment=baseline2023 dataset.path=FOLDER
# For the microphone array, add features=mel_gcc
defaults:
  - override /dataset: seld
  - override /features: mel_iv
  - _self_

dataset:
  features:
    variant: baseline
  window_s: 5.0
  hop_s: 5.0
  collisions: last
  channel_swap: 0.0
  frequency_shift: 0.0

task:
  version: 2023

optimizer:  # plain Adam
  lr: 1.0e-3
  betas: [0.9, 0.999]
  weight_decay: 0.0

trainer:
  default_epochs: 100
  default_batch_size: 128

schedule:
  warmup_steps: 0
  decay: none
