"""Metrics over whole splits."""

from fastexp.metrics.translation import translation_scores

__all__ = ["translation_scores"]
