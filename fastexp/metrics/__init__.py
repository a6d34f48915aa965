"""Metrics over whole splits."""

from fastexp.metrics.binary import log_loss, roc_auc
from fastexp.metrics.translation import translation_scores

__all__ = ["log_loss", "roc_auc", "translation_scores"]
