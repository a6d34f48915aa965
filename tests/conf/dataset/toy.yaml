# @package _global_
defaults:
  - /model: toy
  - /sampler: shuffle
  - /loss: toy
  - /optimizer: toy
  - _self_

dataset: {_target_: toy.Dataset, impl: "${impl}", fault: false, name: toy}
task: {_target_: toy.Task}
sampler: {batch_size: 16}
trainer: {default_epochs: 2}
