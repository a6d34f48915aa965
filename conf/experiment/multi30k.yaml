# @package _global_
# German to English on Multi30k, in a few minutes on two cores:
#   fastexp train experiment=multi30k dataset.path=FOLDER
defaults:
  - override /dataset: translation
  - _self_

dataset:
  path: ${oc.env:FASTEXP_SHARED,../shared}/data/translation/multi30k
  source: de
  target: en

trainer:
  default_epochs: 3
