_target_: fastexp.optimizers.SGD
impl: ${impl}
backend: auto
lr: 0.1
