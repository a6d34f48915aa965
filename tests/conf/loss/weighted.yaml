_target_: toy.Weighted
impl: ${impl}
