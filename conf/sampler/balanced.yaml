_target_: fastexp.samplers.BalancedSampler
impl: ${impl}
n_labels: null  # P, the classes in a batch
n_instances: null  # K, the items of each class
n_batches: null
cover_items: true  # Without it, an epoch shows each class once, so ten classes would make a single batch.
default_batch_size: ${trainer.default_batch_size}
