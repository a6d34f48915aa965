"""Deciding whether two results differ by more than rounding."""
