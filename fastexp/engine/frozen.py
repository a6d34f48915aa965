"""Leaving out of checkpoints the frozen weights that the model's constructor gives again, such as a pretrained base."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from xxhash import xxh3_128_hexdigest

from fastexp.config.component import Component
from fastexp.engine.data import Purpose, seed_generators
from fastexp.engine.sharding import allocate_tables
from fastexp.engine.shards import is_sharded
from fastexp.parity.sides import forked_generators
from fastexp.parity.values import as_bytes
from fastexp.support.errors import InputError, describe_fault, listing
from fastexp.support.terminal import log

WORTH_BYTES = 1 << 20
PREFIX = "model."


def saved_facts(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Return what the constructors of a checkpoint's model and task may ask for."""
    return {**saved["info"], "seed": saved["config"]["seed"], **({"head": saved["head"]} if saved["head"] else {})}


def build_model(saved: Mapping[str, Any], seed_offset: int = 0) -> nn.Module:
    """Return a checkpoint's model, with the weights that it had before training."""
    with forked_generators():
        seed_generators(saved["config"]["seed"] + seed_offset, Purpose.MODEL_WEIGHTS)
        facts = saved_facts(saved) | {"seed": saved["config"]["seed"] + seed_offset}
        model: nn.Module = Component("model", saved["config"]["model"]).given(facts).build()
        allocate_tables(model)
    return model


def rebuildable(model: nn.Module, saved: Mapping[str, Any]) -> dict[str, str]:
    """Return the digests of the frozen weights that are the same in a model built with another seed.

    Random ones are kept, since another release of torch might draw them otherwise.
    """
    frozen = {
        name: weight
        for name, weight in model.state_dict(prefix=PREFIX, keep_vars=True).items()
        if type(weight) is nn.Parameter and not weight.requires_grad and not weight.is_sparse
    }
    if sum(weight.nbytes for weight in frozen.values()) < WORTH_BYTES:
        return {}
    digests = {name: _digest(weight) for name, weight in frozen.items()}
    try:
        return _found(build_model(saved, 1).state_dict(prefix=PREFIX), digests)
    except Exception as error:  # It must not cost the run its checkpoint.
        log.warning(f"Frozen weights are saved, since building the model again raised {describe_fault(error)}")
        return {}


def without_frozen(weights: dict[str, Any], digests: Mapping[str, str]) -> dict[str, Any]:
    """Return a checkpoint's entries for the task's `state_dict`. A weight that has changed after all stays."""
    left_out = _found(weights, digests)
    for name in left_out:
        del weights[name]
    return {"weights": weights, "frozen": left_out} if left_out else {"weights": weights}


def with_frozen(saved: dict[str, Any], model: nn.Module, source: object) -> dict[str, Any]:
    """Return the checkpoint, with what it left out taken from `model`, or else from one that is built for it."""
    lacking = dict(saved.pop("frozen", {}))

    def take_from(donor: nn.Module) -> None:
        weights = donor.state_dict(prefix=PREFIX)
        for name in _found(weights, lacking):
            saved["weights"][name] = weights[name]
            del lacking[name]

    if lacking:
        take_from(model)
    if lacking:
        take_from(build_model(saved))
    if lacking:
        raise InputError(
            f"{source} leaves out frozen weights, and {saved['config']['model']['_target_']} now gives other "
            f"values for {listing([name.removeprefix(PREFIX) for name in lacking], 3)}. Restore the pretrained model "
            "that the run began with, in the same revision and dtype."
        )
    return saved


def _found(weights: Mapping[str, Any], digests: Mapping[str, str]) -> dict[str, str]:
    return {name: digest for name, digest in digests.items() if name in weights and _digest(weights[name]) == digest}


def _digest(weight: Tensor) -> str:
    if nn.parameter.is_lazy(weight) or is_sharded(weight) or weight.is_meta:
        return ""
    return f"{weight.dtype} {tuple(weight.shape)} {xxh3_128_hexdigest(as_bytes(weight.detach()))}"
