# @package _global_
defaults:
  - override /dataset: torch
  - _self_
dataset:
  train: {_target_: examples.digits.Digits, split: train}
  val: {_target_: examples.digits.Digits, split: val}
  test: {_target_: examples.digits.Digits, split: test}
model: {_target_: examples.digits.Net, impl: "${impl}"}
loss: {_target_: torch.nn.CrossEntropyLoss}
