_target_: fastexp.models.SeldCRNN
filters: 64
width: 128
gru_layers: 2
attention_layers: 2
dropout: 0.05
stride: null
batch_norm: true
