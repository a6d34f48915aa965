_target_: fastexp.losses.ADPITLoss
impl: ${impl}
backend: auto
