_target_: toy.Optimizer
impl: ${impl}
lr: 0.05
fault: false
