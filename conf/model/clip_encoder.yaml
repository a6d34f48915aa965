_target_: fastexp.models.ClipEncoder
widths: [64, 64, 128]
embedding_dim: 64
normalize: true
batch_norm: true
