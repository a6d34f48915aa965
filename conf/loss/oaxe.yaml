_target_: fastexp.losses.OaXELoss
impl: ${impl}
fused: auto
truncation: null  # 0.15 with init_from, and otherwise off
label_smoothing: 0.0
validate: true
