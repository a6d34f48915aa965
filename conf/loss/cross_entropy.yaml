_target_: fastexp.losses.CrossEntropyLoss
label_smoothing: 0.0
validate: true
