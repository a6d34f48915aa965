# @package _global_
dataset:
  audio_format: mic
  features:
    _target_: fastexp.features.SalsaLite
    audio_format: ${dataset.audio_format}
    fmax: 2000.0
