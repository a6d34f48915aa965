_target_: fastexp.samplers.BlockShuffleSampler
batch_size: ${trainer.default_batch_size}
window: 32
