_target_: fastexp.models.DLRM
impl: ${impl}
embedding_dim: 16
bottom: [64]
top: [64]
