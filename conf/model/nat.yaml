_target_: fastexp.models.NATransformer
impl: ${impl}
width: 128
ffn_width: 256
n_heads: 4
encoder_layers: 2
decoder_layers: 2
dropout: 0.0
