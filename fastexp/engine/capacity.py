"""Whether a model fits, from a lower bound on what its weights, gradients and optimizer state take."""

import os
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn, optim

from fastexp.config.schema import TrainerConfig
from fastexp.support.errors import InputError
from fastexp.support.memory import MIB, total_mb

GIB = 1 << 30
WHOLE_SHARE = 0.25
"""Of a rank's memory. Dense weights of up to this size may be whole on it for a while."""


def fused_name(optimizer: Any) -> str | None:
    """Return the name of the fused optimizer that equals this class. A subclass may differ, so it has none."""
    name: str | None = {optim.SGD: "sgd", optim.Adagrad: "adagrad"}.get(optimizer, vars(optimizer).get("fused_as"))
    return name


def state_bytes(optimizer: Any, weight: Tensor, *, is_table: bool) -> int:
    """Return what an optimizer of that class keeps for a weight. One that is not known counts as keeping nothing."""
    kind = fused_name(optimizer)
    if kind == "rowwise_adagrad" and is_table:
        return len(weight) * weight.element_size()
    return weight.nbytes * (2 if optimizer in (optim.Adam, optim.AdamW) else kind not in (None, "sgd"))


def rank_bytes(trainer: TrainerConfig, device: torch.device) -> float:
    """Return the memory that a rank has: its GPU's, or its share of the machine's."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return total_mb() * MIB / min(int(os.environ.get("LOCAL_WORLD_SIZE", trainer.ranks)), trainer.ranks)


def fit_whole(weights: Iterable[Tensor], trainer: TrainerConfig, device: torch.device) -> bool:
    return sum(weight.nbytes for weight in weights) <= WHOLE_SHARE * rank_bytes(trainer, device)


def check_fits(
    model: nn.Module, optimizer: Any, trainer: TrainerConfig, device: torch.device, has_tables: bool
) -> None:
    """Refuse a run that cannot fit. With `has_tables`, gradients may be sparse, and are not counted."""
    needed = 0
    for weight in model.parameters():
        if nn.parameter.is_lazy(weight):
            continue
        needed += weight.nbytes
        if weight.requires_grad:
            needed += state_bytes(optimizer, weight, is_table=has_tables and weight.ndim == 2)
            needed += weight.nbytes * ((not has_tables) + bool(trainer.ema))
    memory, n_sharing = rank_bytes(trainer, device), trainer.ranks if trainer.shard else 1
    if needed / n_sharing <= memory:
        return
    if device.type == "cuda":
        advice = f"trainer.shard=true on at least {-(-needed // memory):,.0f} GPUs"
    elif needed <= total_mb() * MIB:
        advice = "trainer.shard=true"
    else:
        advice = f"trainer.shard=true on at least {-(-needed // (total_mb() * MIB)):,.0f} such machines"
    raise InputError(
        f"The weights, gradients and optimizer state need at least {needed / n_sharing / GIB:,.1f} GiB on each rank, "
        f"which has {memory / GIB:,.1f}. Spread them with {advice}, or use a smaller model"
        + (": a higher dataset.frequency_threshold, or dataset.id_modulus." if has_tables else ".")
    )
