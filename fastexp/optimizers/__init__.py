"""Optimizers for models with tables. Each is a pair, whose optimized side updates sparse rows in one pass."""

from fastexp.optimizers.adagrad import Adagrad, RowwiseAdagrad
from fastexp.optimizers.sgd import SGD

__all__ = ["SGD", "Adagrad", "RowwiseAdagrad"]
