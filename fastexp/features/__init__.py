"""Audio features, as (channels, frames, columns) float32. None of them needs torch."""

from fastexp.features.mel import LogMel, MelGcc, MelIntensity
from fastexp.features.salsa import Salsa, salsa
from fastexp.features.salsa_lite import SalsaLite

__all__ = ["LogMel", "MelGcc", "MelIntensity", "Salsa", "SalsaLite", "salsa"]
