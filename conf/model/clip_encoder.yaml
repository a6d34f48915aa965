_target_: fastexp.models.ClipEncoder
impl: ${impl}
widths: [64, 64, 128]
embedding_dim: 64
normalize: true
batch_norm: true
