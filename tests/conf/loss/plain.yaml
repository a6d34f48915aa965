_target_: planted.PlainCrossEntropy
impl: ${impl}
