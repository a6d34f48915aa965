_target_: fastexp.samplers.BatchShuffleSampler
batch_size: 128
