_target_: fastexp.losses.LossFromModel
