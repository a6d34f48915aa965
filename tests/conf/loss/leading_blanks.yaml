_target_: planted.LeadingBlanksPayDelta
impl: ${impl}
delta: 2.0
