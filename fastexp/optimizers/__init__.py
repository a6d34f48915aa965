"""Optimizers for models with embedding tables. Their optimized implementations apply sparse gradients in one pass."""

from fastexp.optimizers.adagrad import Adagrad, RowwiseAdagrad
from fastexp.optimizers.sgd import SGD

__all__ = ["SGD", "Adagrad", "RowwiseAdagrad"]
