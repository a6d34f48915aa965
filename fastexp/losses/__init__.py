"""Losses."""

from fastexp.losses.accdoa import ACCDOALoss
from fastexp.losses.adpit import ADPITLoss, adpit_loss
from fastexp.losses.axe import AXELoss, axe_alignment, axe_loss
from fastexp.losses.bce import BCELoss
from fastexp.losses.cross_entropy import CrossEntropyLoss, cross_entropy_loss
from fastexp.losses.ctc import CTCLoss, ctc_alignment, ctc_can_align, ctc_loss
from fastexp.losses.from_model import LossFromModel
from fastexp.losses.oaxe import OaXELoss, oaxe_alignment, oaxe_loss
from fastexp.losses.sed_doa import SedDoaLoss
from fastexp.losses.supcon import SupConLoss, supcon_loss
from fastexp.losses.triplet import TripletLoss, TripletMiner, mine_triplets, triplet_loss

__all__ = [
    "ACCDOALoss",
    "ADPITLoss",
    "AXELoss",
    "BCELoss",
    "CTCLoss",
    "CrossEntropyLoss",
    "LossFromModel",
    "OaXELoss",
    "SedDoaLoss",
    "SupConLoss",
    "TripletLoss",
    "TripletMiner",
    "adpit_loss",
    "axe_alignment",
    "axe_loss",
    "cross_entropy_loss",
    "ctc_alignment",
    "ctc_can_align",
    "ctc_loss",
    "mine_triplets",
    "oaxe_alignment",
    "oaxe_loss",
    "supcon_loss",
    "triplet_loss",
]
