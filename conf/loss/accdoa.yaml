_target_: fastexp.losses.ACCDOALoss
