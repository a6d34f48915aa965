_target_: fastexp.samplers.ShuffleSampler
batch_size: ${trainer.default_batch_size}
