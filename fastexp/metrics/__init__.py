"""Metrics over whole splits."""

from fastexp.metrics.binary import log_loss, roc_auc
from fastexp.metrics.retrieval import equal_error_rate, pairwise_equal_error_rate, retrieval_scores
from fastexp.metrics.seld import seld_scores
from fastexp.metrics.translation import translation_scores

__all__ = [
    "equal_error_rate",
    "log_loss",
    "pairwise_equal_error_rate",
    "retrieval_scores",
    "roc_auc",
    "seld_scores",
    "translation_scores",
]
