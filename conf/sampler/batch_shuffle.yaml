_target_: fastexp.samplers.BatchShuffleSampler
batch_size: ${trainer.default_batch_size}
