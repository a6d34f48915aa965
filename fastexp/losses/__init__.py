"""Losses."""

from fastexp.losses.axe import AXELoss, axe_loss
from fastexp.losses.bce import BCELoss
from fastexp.losses.cross_entropy import CrossEntropyLoss, cross_entropy_loss

__all__ = ["AXELoss", "BCELoss", "CrossEntropyLoss", "axe_loss", "cross_entropy_loss"]
