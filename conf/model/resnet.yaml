_target_: fastexp.models.SeldResNet
filters: 64
width: 256
