_target_: fastexp.models.SeldResNet
impl: ${impl}
filters: 64
width: 256
