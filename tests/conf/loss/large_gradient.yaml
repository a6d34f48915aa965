_target_: planted.LargeGradient
impl: ${impl}
