_target_: fastexp.samplers.SequentialSampler
batch_size: 128
