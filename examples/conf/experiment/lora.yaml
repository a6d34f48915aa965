# @package _global_
defaults:
  - override /dataset: torch
  - _self_
model: {_target_: examples.lora.model, name: distilbert/distilgpt2, rank: 4, dropout: 0.1}
dataset:
  train: {_target_: examples.lora.Lines, text_path: docs/api.md, tokenizer: "${model.name}", split: train}
  val: {_target_: examples.lora.Lines, text_path: "${dataset.train.text_path}", tokenizer: "${model.name}", split: val}
  collate_fn: {_target_: examples.lora.collate}
optimizer: {_target_: torch.optim.AdamW, lr: 1e-3}
param_groups:
  down: {match: "*.lora_A.*", weight_decay: 0.1}
  up: {match: "*.lora_B.*", lr: 4e-3, weight_decay: 0}
schedule: {_target_: torch.optim.lr_scheduler.CosineAnnealingLR}
trainer: {default_batch_size: 8, max_steps: 40, validate_every: 20, ema: 0.9}
