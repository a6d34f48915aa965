_target_: fastexp.samplers.BalancedSampler
impl: ${impl}
n_labels: null
n_instances: null
n_batches: null
cover_items: true  # Otherwise ten classes would make an epoch of one batch.
default_batch_size: ${trainer.default_batch_size}
