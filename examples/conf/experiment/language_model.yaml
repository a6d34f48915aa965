# @package _global_
defaults:
  - override /dataset: torch
  - _self_
dataset:
  train: {_target_: examples.language_model.Lines, text_path: docs/api.md, split: train}
  val: {_target_: examples.language_model.Lines, text_path: "${dataset.train.text_path}", split: val}
  collate_fn: {_target_: examples.language_model.collate}
model: {_target_: examples.language_model.llama, impl: "${impl}"}
optimizer: {_target_: torch.optim.AdamW, lr: 3e-3}
trainer: {default_batch_size: 16, default_epochs: 1}
