"""Losses."""

from fastexp.losses.accdoa import ACCDOALoss
from fastexp.losses.adpit import ADPITLoss, adpit_loss
from fastexp.losses.axe import AXELoss, axe_loss
from fastexp.losses.bce import BCELoss
from fastexp.losses.cross_entropy import CrossEntropyLoss, cross_entropy_loss
from fastexp.losses.sed_doa import SedDoaLoss
from fastexp.losses.supcon import SupConLoss, supcon_loss
from fastexp.losses.triplet import TripletLoss, mine_triplets, triplet_loss

__all__ = [
    "ACCDOALoss",
    "ADPITLoss",
    "AXELoss",
    "BCELoss",
    "CrossEntropyLoss",
    "SedDoaLoss",
    "SupConLoss",
    "TripletLoss",
    "adpit_loss",
    "axe_loss",
    "cross_entropy_loss",
    "mine_triplets",
    "supcon_loss",
    "triplet_loss",
]
