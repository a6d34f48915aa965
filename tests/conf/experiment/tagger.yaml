# @package _global_
defaults:
  - override /dataset: torch
  - _self_
dataset:
  train: {_target_: sharded.Sentences, size: 35}  # The last batch has three rows, which one rank takes.
  val: {_target_: sharded.Sentences, size: 21}
model: {_target_: sharded.Tagger, fault: null}
loss: {_target_: torch.nn.CrossEntropyLoss}
optimizer: {_target_: torch.optim.AdamW, lr: 0.01, weight_decay: 0.1}
trainer: {default_batch_size: 16, default_epochs: 3, device: cpu}
