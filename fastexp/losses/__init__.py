"""Losses, each as a function and as a module."""

from fastexp.losses.axe import AXELoss, axe_loss
from fastexp.losses.cross_entropy import CrossEntropyLoss, cross_entropy_loss

__all__ = ["AXELoss", "CrossEntropyLoss", "axe_loss", "cross_entropy_loss"]
