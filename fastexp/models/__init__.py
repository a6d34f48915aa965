"""Models."""

from fastexp.models.nat import NATransformer

__all__ = ["NATransformer"]
