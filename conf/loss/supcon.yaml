_target_: fastexp.losses.SupConLoss
temperature: 0.1
