# @package _global_
dataset:
  audio_format: mic
  features:
    _target_: fastexp.features.MelGcc
    audio_format: ${dataset.audio_format}
    variant: salsa
