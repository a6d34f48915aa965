# @package _global_
# SALSA's recipe for DCASE 2021, which is meant for a GPU. Its published scores have not been reproduced here.
#   fastexp train experiment=salsa2021 dataset.path=FOLDER
# For the microphone array, add dataset.audio_format=mic dataset.cutout=0.5
defaults:
  - override /dataset: seld
  - override /model: resnet
  - override /loss: sed_doa
  - _self_

dataset:
  window_s: 8.0
  hop_s: 0.5
  eval_window_s: 60.0

task:
  version: 2021

optimizer:  # plain Adam
  lr: 3.0e-4
  betas: [0.9, 0.999]
  weight_decay: 0.0

trainer:
  default_epochs: 50
  default_batch_size: 32

schedule:
  warmup_steps: 0
  decay: linear
  decay_fraction: 0.3
  final_factor: 0.333
