"""The schema, the start-up checks, and the one place that builds objects from config."""

from fastexp.config.app import SweepCallback

__all__ = ["SweepCallback"]
