# It has no other keys, so that any optimizer can take its place.
_target_: torch.optim.AdamW
lr: null  # the default of the optimizer
