_target_: toy.Model
impl: ${impl}
fault: null
