# @package _global_
# The autoregressive baseline on Multi30k, German to English, in a few minutes on two cores:
#   fastexp train experiment=multi30k_autoregressive dataset.path=FOLDER
defaults:
  - multi30k
  - override /dataset: translation
  - override /model: autoregressive
  - _self_

loss:
  label_smoothing: 0.1

trainer:
  default_epochs: 5
