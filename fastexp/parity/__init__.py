"""Comparing two implementations on equal inputs."""

from fastexp.parity.tolerance import EXACT, Tolerance

__all__ = ["EXACT", "Tolerance"]
