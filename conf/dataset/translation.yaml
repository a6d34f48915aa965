# @package _global_
# fastexp train dataset=translation dataset.path=FOLDER
defaults:
  - /loss: axe  # Before the model, which may choose another.
  - /model: nat
  - /sampler: token_budget
  - /optimizer: adamw
  - _self_

dataset:
  _target_: fastexp.datasets.TranslationDataset
  path: null
  store: null
  limit: null
  source: de
  target: en
  distilled_path: null
  columns: null
  split_column: null
  val_folds: null
  test_folds: null
  ignore_columns: null
  segmentation: auto
  sentencepiece_path: null
  vocab_size: 4000
  character_coverage: 1.0
  lossless: auto
  max_length: 256
  demo_pairs: 600

task:
  _target_: fastexp.datasets.TranslationTask
  inputs: masked
  glance_from: 0.5
  glance_to: 0.3
  upsample: 2
  length_weight: 0.1
  length_stretch: null
  length_beam: 1
  passes: 1
  beam: 5
  length_penalty: 1.0
  merge_repeats: false
  bleu_tokenizer: null
  timed_sentences: 100

trainer:
  default_epochs: 10
  clip_norm: 1.0

schedule:
  warmup_steps: 100
  decay: linear
  decay_fraction: 0.5
