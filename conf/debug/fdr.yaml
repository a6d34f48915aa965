# @package _global_
# A fast development run: one batch of training, validation and testing, in the command's own process.
trainer:
  max_steps: 1
  eval_batches: 1
  isolate: false
  workers: 0
