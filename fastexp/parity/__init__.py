"""Comparing two implementations on equal inputs."""

from fastexp.parity.values import EXACT, Tolerance

__all__ = ["EXACT", "Tolerance"]
