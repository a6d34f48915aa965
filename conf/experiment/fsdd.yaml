# @package _global_
# Trains on the Free Spoken Digit Dataset, in well under a minute on two cores:
#   fastexp train experiment=fsdd dataset.path=FSDD/clips.csv
defaults:
  - override /dataset: clips
  - _self_

dataset:
  path: ${oc.env:FASTEXP_SHARED,../shared}/data/clips/fsdd/clips.csv
  sample_rate: 8000

trainer:
  default_epochs: 30
