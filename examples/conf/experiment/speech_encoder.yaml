# @package _global_
defaults:
  - override /dataset: clips
  - override /model: null
  - _self_
dataset: {waveforms: true, sample_rate: 16000, crop_s: 0.8}
model: {_target_: examples.speech_encoder.Encoder, name: openai/whisper-tiny}
optimizer: {lr: 1e-4}
trainer: {default_epochs: 3}
