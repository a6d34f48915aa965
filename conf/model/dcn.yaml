_target_: fastexp.models.DCN
impl: ${impl}
embedding_dim: 16
bottom: [64]
top: [64]
cross_layers: 3
cross_rank: 64
