# @package _global_
# The audio-only FOA baseline of DCASE 2024, with distances. Its published scores have not been reproduced here.
#   fastexp train experiment=baseline2024 dataset.path=FOLDER
# The baseline starts from a run on synthetic scenes, as init_from=RUN does. For the array, add features=mel_gcc
defaults:
  - baseline2023
  - override /dataset: seld
  - _self_

dataset:
  year: 2024

task:
  version: null

trainer:
  default_epochs: 250
