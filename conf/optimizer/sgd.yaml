_target_: fastexp.optimizers.SGD
impl: ${impl}
lr: 0.1
