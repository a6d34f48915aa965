# @package _global_
# fastexp train dataset=seld dataset.path=FOLDER
defaults:
  - /features: salsa
  - /model: crnn
  - /sampler: shuffle
  - /loss: adpit
  - /optimizer: adamw
  - _self_

dataset:
  _target_: fastexp.datasets.SeldDataset
  impl: ${impl}
  path: null
  labels_path: null
  store: null
  limit: null
  year: null
  n_classes: null
  train_folds: null
  val_folds: null
  test_folds: null
  coordinates: auto
  distance_unit: null
  dtype: float32
  compression: none
  window_s: 4.0
  hop_s: 2.0
  eval_window_s: null
  collisions: longest
  channel_swap: 0.5
  frequency_shift: 0.5
  cutout: 0.0
  demo_scenes: 18

task:
  _target_: fastexp.datasets.SeldTask
  threshold: null
  version: null
  official: false
  plot: false
  scorer: null

optimizer:
  lr: 1.0e-3  # At the default rate of optimizer=adamw, the CRNN does not learn elevations.

trainer:
  default_epochs: 10
  default_batch_size: 8

schedule:
  warmup_steps: 20
  decay: linear
  decay_fraction: 0.5
