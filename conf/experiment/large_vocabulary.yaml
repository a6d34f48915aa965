# @package _global_
# Demo: AXE over a vocabulary of 32,000 subwords, on a synthetic corpus:
#   fastexp train -m experiment=large_vocabulary impl=reference,optimized
defaults:
  - override /dataset: translation
  - _self_

dataset:
  demo_pairs: 120000
  vocab_size: 32000

sampler:
  max_tokens: 1024

trainer:
  max_steps: 12
