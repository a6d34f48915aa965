# @package _global_
dataset:
  audio_format: foa
  features:
    _target_: fastexp.features.Salsa
    audio_format: ${dataset.audio_format}
    impl: optimized  # Not ${impl}: the two implementations' features agree only within a tolerance.
    n_fft: 512
    hop_length: 300
