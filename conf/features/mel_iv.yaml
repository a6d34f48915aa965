# @package _global_
dataset:
  audio_format: foa
  features:
    _target_: fastexp.features.MelIntensity
    audio_format: ${dataset.audio_format}
    variant: salsa
