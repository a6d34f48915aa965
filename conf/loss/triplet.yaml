_target_: fastexp.losses.TripletLoss
impl: ${impl}
backend: auto
mining: hard
margin: 0.2
distance: euclidean
reduction: mean
