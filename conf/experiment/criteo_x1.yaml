# @package _global_
# BARS's Criteo_x1: a folder of train.csv, valid.csv and test.csv. Its published AUC has not been reproduced: BARS
# trains with Adam and an L2 term on whole tables, which sparse gradients rule out.
#   fastexp train experiment=criteo_x1 dataset.path=Criteo_x1
defaults:
  - override /dataset: criteo
  - _self_

dataset:
  label: label
  dense: [I1, I2, I3, I4, I5, I6, I7, I8, I9, I10, I11, I12, I13]
  categorical: [C1, C2, C3, C4, C5, C6, C7, C8, C9, C10, C11, C12, C13, C14, C15, C16, C17, C18, C19, C20, C21, C22,
    C23, C24, C25, C26]
  dense_transform: none  # The values are normalised already.
  frequency_threshold: 1

model:
  embedding_dim: 10
  top: [400, 400, 400]

sampler:
  batch_size: 4096
