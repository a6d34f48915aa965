_target_: toy.Loss
impl: ${impl}
fault: null
at: 1
gap: 0.0
