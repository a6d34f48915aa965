_target_: planted.FaultySampler
impl: ${impl}
fault: swap
