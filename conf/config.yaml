# The dataset chooses its own model, sampler, loss and optimizer. An experiment may change any of them.
defaults:
  - base
  - _self_
  - dataset: translation
  - logger: null
  - experiment: null
  - debug: null
