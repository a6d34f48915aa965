"""Audio features, as (channels, frames, columns) float32, and indices for categorical ids. None needs torch."""

from typing import TYPE_CHECKING

import lazy_loader

from fastexp.features.mel import LogMel, MelGcc, MelIntensity, MelStereo
from fastexp.features.salsa import Salsa, salsa
from fastexp.features.salsa_lite import SalsaLite

if TYPE_CHECKING:
    from fastexp.features.ids.vocabulary import IdVocabulary

__all__ = ["IdVocabulary", "LogMel", "MelGcc", "MelIntensity", "MelStereo", "Salsa", "SalsaLite", "salsa"]

__getattr__ = lazy_loader.attach(__name__, submod_attrs={"ids.vocabulary": ["IdVocabulary"]})[0]
