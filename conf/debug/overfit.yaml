# @package _global_
# Trains on the same three batches over and over. The training loss should fall towards its floor.
trainer:
  overfit_batches: 3
  max_steps: 150
  max_epochs: null
  patience: null
  validate_every: 50
  eval_batches: 3
