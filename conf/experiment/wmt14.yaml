# @package _global_
# The AXE paper's English to German model on WMT14. NOT REPRODUCED: it has only been run for a few steps.
# The paper gets tokenised BLEU 23.5 from distilled data, in 300,000 updates of 128,000 tokens on many GPUs.
#   fastexp train experiment=wmt14 dataset.path=FOLDER dataset.distilled_path=TEACHERS_OUTPUT trainer.ranks=8
defaults:
  - override /dataset: translation
  - override /loss: axe
  - _self_

dataset:
  source: en
  target: de
  vocab_size: 32000
  character_coverage: 0.9999

model:  # The paper's sizes. Unlike this model, the paper's has post-norm, learned positions and masks as decoder input.
  width: 512
  ffn_width: 2048
  n_heads: 8
  encoder_layers: 6
  decoder_layers: 6
  dropout: 0.3

sampler:
  max_tokens: 128000

loss:
  delta: 3.0  # The paper tunes it from 1 to 5.
  label_smoothing: 0.1

task:
  inputs: observed
  length_beam: 5

optimizer:
  lr: 5.0e-4
  betas: [0.9, 0.999]
  eps: 1.0e-6
  weight_decay: 0.01

schedule:
  warmup_steps: 10000
  decay: inverse_sqrt

trainer:
  max_steps: 300000
  accumulate: 16  # Micro-batches of 8,000 tokens. With 8 ranks, use 2 for the same size.
  clip_norm: null
  average_best: 5
