# @package _global_
# fastexp train dataset=criteo dataset.path=FILE_OR_FOLDER
defaults:
  - /model: dlrm
  - /sampler: block_shuffle
  - /loss: bce
  - /optimizer: adagrad
  - _self_

dataset:
  _target_: fastexp.datasets.CriteoDataset
  impl: ${impl}
  path: null
  store: null
  limit: null
  label: null
  dense: null
  categorical: null
  multi_hot: null
  decimal: null
  trusted_columns: null
  split: null
  split_column: null
  val_folds: null
  test_folds: null
  ignore_columns: null
  frequency_threshold: 3
  id_modulus: null
  remap: true
  dense_transform: null
  separate_missing: false
  shuffle: false
  shuffle_seed: 0
  skip_bad_rows: false
  compat: null
  demo_rows: 16000

task:
  _target_: fastexp.datasets.CriteoTask

trainer:
  default_epochs: 1  # Click models overfit from the second epoch on.
