# @package _global_
dataset:
  audio_format: stereo
  features:
    _target_: fastexp.features.MelStereo
    audio_format: ${dataset.audio_format}
