_target_: fastexp.samplers.CategoryBalancedSampler
impl: ${impl}
n_categories: 2  # C, the categories in a batch
n_labels: 4  # P, the classes of each category
n_instances: 8  # K, the items of each class
resample_labels: false
weight_categories: true
n_batches: null
