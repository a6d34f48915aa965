_target_: fastexp.samplers.ShuffleSampler
batch_size: 128
