# @package _global_
# Your own torch Datasets and model. Name them in an experiment file: see docs/own-model.md.
defaults:
  - /model: null
  - /sampler: shuffle
  - /loss: from_model
  - /optimizer: torch
  - _self_

dataset:
  _target_: fastexp.datasets.TorchDataset
  train: null
  val: null
  test: null
  collate_fn: null
  labels: null
  lengths: null
  categories: null

task:
  _target_: fastexp.datasets.TorchTask
  target: null
  average: auto
  ignore_index: null
  metrics: null
  monitor: null
  maximize: null
  eval_batch_size: null

trainer:
  default_epochs: 5
  default_batch_size: 64
