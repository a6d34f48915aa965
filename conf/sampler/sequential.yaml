_target_: fastexp.samplers.SequentialSampler
batch_size: ${trainer.default_batch_size}
