_target_: fastexp.losses.AXELoss
impl: ${impl}
backend: auto
fused: auto
delta: 2.0
label_smoothing: 0.0
validate: true
