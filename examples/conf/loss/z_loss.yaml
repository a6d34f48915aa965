_target_: examples.z_loss.ZLoss
impl: ${impl}
weight: 1e-4
