"""Metrics over whole splits."""

from fastexp.metrics.binary import log_loss, roc_auc
from fastexp.metrics.retrieval import equal_error_rate, min_detection_cost, pairwise_equal_error_rate, retrieval_scores
from fastexp.metrics.seld import seld_scores
from fastexp.metrics.translation import translation_scores
from fastexp.metrics.trials import trial_scores

__all__ = [
    "equal_error_rate",
    "log_loss",
    "min_detection_cost",
    "pairwise_equal_error_rate",
    "retrieval_scores",
    "roc_auc",
    "seld_scores",
    "translation_scores",
    "trial_scores",
]
