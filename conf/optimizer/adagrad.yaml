_target_: fastexp.optimizers.Adagrad
impl: ${impl}
backend: auto
lr: 0.02
eps: 1.0e-8
