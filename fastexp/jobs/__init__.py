"""From a command line to a finished run folder. Only `training` and `torchrun` import torch."""
