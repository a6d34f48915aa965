_target_: fastexp.losses.BCELoss
