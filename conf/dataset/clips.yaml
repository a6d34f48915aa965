# @package _global_
# fastexp train dataset=clips dataset.path=FOLDER_OR_TABLE
defaults:
  - /model: clip_encoder
  - /sampler: balanced
  - /loss: triplet
  - /optimizer: adamw
  - _self_

dataset:
  _target_: fastexp.datasets.ClipsDataset
  path: null
  store: null
  limit: null
  path_column: null
  label_column: null
  trusted_columns: null
  split_column: null
  val_folds: null
  test_folds: null
  start_column: null
  end_column: null
  duration_column: null
  span_unit: null
  ignore_columns: null
  audio_path: null
  skip_bad_clips: false
  sample_rate: 16000
  waveforms: false
  n_mels: 40
  window_ms: 32.0
  hop_ms: 10.0
  dtype: float32
  crop_s: 1.0
  demo_classes: 12

task:
  _target_: fastexp.datasets.ClipsTask
  audio_path: null
  skip_bad_clips: false
  span_unit: null
  ignore_columns: null
  path_column: null
  trials_path: null

trainer:
  default_epochs: 20
  default_batch_size: 80

schedule:
  warmup_steps: 10
  decay: cosine
