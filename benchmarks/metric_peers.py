"""Importing Open Metric Learning (OML) and pytorch-metric-learning (PML), set to compute what fastexp does."""

import sys
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

from torch import Tensor

Loss = Callable[[Tensor, Tensor], Tensor]


def oml_sampler(labels: Any, n_labels: int, n_instances: int) -> Iterable[Any]:
    from oml.samplers.balance import BalanceSampler

    sampler: Iterable[Any] = BalanceSampler(labels, n_labels, n_instances)
    return sampler


def pml_sampler(labels: Any, n_labels: int, n_instances: int) -> Iterable[Any]:
    from pytorch_metric_learning.samplers import MPerClassSampler

    size, n_batches = n_labels * n_instances, (int(labels.max()) + 1) // n_labels
    sampler: Iterable[Any] = MPerClassSampler(labels, n_instances, size, size * n_batches)
    return sampler


def oml_hard_loss(margin: float | None) -> Loss:
    for name in ("torchvision", "torchvision.ops"):  # OML's losses import it for a class that these do not use.
        vars(sys.modules.setdefault(name, ModuleType(name))).setdefault("MLP", None)
    from oml.losses.triplet import TripletLossWithMiner
    from oml.miners.inbatch_hard_tri import HardTripletsMiner

    loss: Loss = TripletLossWithMiner(margin, HardTripletsMiner())
    return loss


def pml_loss(mining: str, margin: float | None) -> Loss:
    from pytorch_metric_learning import distances, losses, miners, reducers

    distance = distances.LpDistance(normalize_embeddings=False)
    loss = losses.TripletMarginLoss(
        margin or 0, smooth_loss=margin is None, distance=distance, reducer=reducers.MeanReducer()
    )
    miner = miners.BatchHardMiner(distance=distance)
    return lambda embeddings, labels: loss(embeddings, labels, miner(embeddings, labels) if mining == "hard" else None)
