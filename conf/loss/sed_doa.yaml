_target_: fastexp.losses.SedDoaLoss
sed_weight: 0.3
doa_weight: 0.7
