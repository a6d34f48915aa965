# @package _global_
# Avazu's train file from Kaggle, or BARS's Avazu_x4 folder. No published AUC has been reproduced with this recipe.
#   fastexp train experiment=avazu dataset.path=train.gz
defaults:
  - override /dataset: criteo
  - _self_

dataset:
  label: click
  dense: []
  # `id` numbers the rows. `hour` stays one id, where BARS cuts it into hour, weekday and weekend.
  categorical: [hour, C1, banner_pos, site_id, site_domain, site_category, app_id, app_domain, app_category, device_id,
    device_ip, device_model, device_type, device_conn_type, C14, C15, C16, C17, C18, C19, C20, C21]
  frequency_threshold: 2
  shuffle: true

model:
  embedding_dim: 16
  top: [400, 400, 400]

sampler:
  batch_size: 4096
