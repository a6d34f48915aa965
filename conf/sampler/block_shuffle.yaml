_target_: fastexp.samplers.BlockShuffleSampler
batch_size: 128
window: 32
