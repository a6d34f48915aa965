_target_: fastexp.samplers.BlockShuffleSampler
batch_size: ${trainer.default_batch_size}
window: 32  # the number of blocks whose items are mixed together
