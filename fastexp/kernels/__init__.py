"""Helpers for optimized implementations: backend selection, kernel compilation, and sparse gradients."""
