"""How the two sides of each kind of part are compared.

Each comparison depends on its keyword inputs alone, so the file that is saved at a mismatch can replay it.
"""

import copy
from itertools import dropwhile
from typing import Any, Protocol, get_args

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fastexp.config.component import Component
from fastexp.engine.device import Device
from fastexp.engine.draws import Draw, Position, draws
from fastexp.engine.loader import read_batch
from fastexp.engine.parts import build_optimizer, build_seeded
from fastexp.engine.preparation import store_difference
from fastexp.parity import EXACT, Tolerance, generators
from fastexp.parity.calls import Outcome, compare_calls, unlike_buffers
from fastexp.parity.state import plain_state, set_plain_state
from fastexp.parity.values import find_difference, norm
from fastexp.protocols import Side
from fastexp.support.trees import map_leaves

SIDES: tuple[Side, Side] = get_args(Side)


class Comparison(Protocol):
    reference: Any

    def __call__(self, **inputs: Any) -> Outcome: ...


def declared_tolerance(part: Any, override: Tolerance, default: Tolerance | None = None) -> Tolerance:
    declared = getattr(part, "tolerance", None)
    return override.otherwise(declared if isinstance(declared, Tolerance) else default or Tolerance())


class SamplerComparison:
    """Follows two samplers of its own, since loader workers keep the live one some steps ahead."""

    def __init__(self, component: Component, seed: int, tolerance: Tolerance) -> None:
        self.reference, self._candidate = (build_seeded(component, seed, side) for side in SIDES)
        self._seed = seed
        self._epoch: int | None = None

    def __call__(self, *, n_items: int, position: tuple[int, int, int]) -> Outcome:
        start = Position(*position)
        if len(self.reference) != len(self._candidate):
            return Outcome(f"its length is {len(self._candidate)}, but {len(self.reference)} in the reference")
        if start.epoch != self._epoch:
            self._epoch = start.epoch
            self._draws = [draws(sampler, n_items, self._seed, start) for sampler in (self.reference, self._candidate)]
        expected, found = (next(dropwhile(lambda draw: draw.offset < start.offset, side)) for side in self._draws)
        if difference := find_difference("indices", expected.indices, found.indices, EXACT):
            return Outcome(difference)
        if expected.ends_epoch != found.ends_epoch:
            return Outcome(
                f"the epoch ends here only in the {'reference' if expected.ends_epoch else 'optimized'} form"
            )
        return Outcome()


class DatasetComparison:
    def __init__(self, component: Component, seed: int, tolerance: Tolerance) -> None:
        # A pair inside the dataset may build another store. Batches are compared on that of the optimized side.
        self.reference, candidate = datasets = [component.checking_only_itself().build(side) for side in SIDES]
        self._splits = [dataset.open("train") for dataset in datasets]
        self._seed = seed
        self._tolerance = declared_tolerance(candidate, tolerance, EXACT)
        facts = [{"items": len(split), **dataset.info} for dataset, split in zip(datasets, self._splits, strict=True)]
        self._info_difference = find_difference("info", facts[0], facts[1], self._tolerance)
        if self._tolerance == EXACT or hasattr(candidate, "find_store_difference"):
            self._info_difference = self._info_difference or store_difference(component.build("reference"), candidate)

    def __call__(self, *, draw: tuple[Any, ...]) -> Outcome:
        if self._info_difference:
            return Outcome(self._info_difference)
        expected, found = (read_batch(split, self._seed, Draw(*draw)) for split in self._splits)
        return Outcome(find_difference("batch", expected, found, self._tolerance))


class ModuleComparison:
    """For a loss or a model. In a run, `candidate` is then replaced by the live module."""

    def __init__(self, component: Component, seed: int, tolerance: Tolerance) -> None:
        self.reference, self.candidate = (build_seeded(component, seed, side) for side in SIDES)
        self._tolerance = declared_tolerance(self.candidate, tolerance)
        weights = self.reference.state_dict(), self.candidate.state_dict()
        self._start_difference = find_difference("the initial state_dict", *weights, self._tolerance)
        self._own_buffers = unlike_buffers(self.reference, self.candidate) - self.reference.state_dict().keys()
        theirs = plain_state(self.reference)
        self._alike_at_first = {
            name for name, value in plain_state(self.candidate).items() if theirs.get(name) == value
        }

    def __call__(
        self,
        *,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        weights: dict[str, Tensor] | None,
        attributes: dict[str, Any] | None,
        generator_state: dict[str, Any],
        device: str,
        precision: str,
        tf32: bool = False,
    ) -> Outcome:
        """A replay gives the `weights`. `attributes` are the candidate's, after calls that the reference missed."""
        if self._start_difference:
            return Outcome(self._start_difference)
        where = Device.named(device, precision, tf32=tf32)
        if weights is not None:
            self.candidate.to(where.where).load_state_dict(weights)
        if attributes is not None:
            set_plain_state(self.candidate, attributes)
            set_plain_state(
                self.reference, {name: attributes[name] for name in self._alike_at_first & attributes.keys()}
            )
        modes = {name: module.training for name, module in self.candidate.named_modules()}
        for name, module in self.reference.named_modules():
            module.training = modes.get(name, self.candidate.training)
        generators.set_state(generator_state)
        with where.autocast():
            reference = self.reference.to(where.where)
            return compare_calls(
                reference, self.candidate, where.move(args), where.move(kwargs), self._tolerance, self._own_buffers
            )


class OptimizerComparison:
    """Each side takes one step, with its own settings, on copies of the weights, gradients and live state."""

    reference = None

    def __init__(self, component: Component, seed: int, tolerance: Tolerance) -> None:
        self._component = component
        self._tolerance = declared_tolerance(component.target, tolerance)

    def __call__(
        self, *, weights: list[Tensor], gradients: list[Tensor | None], state: dict[str, Any], device: str = "cpu"
    ) -> Outcome:
        weights, gradients = map_leaves(Tensor, lambda tensor: tensor.to(device), (weights, gradients))
        reference, candidate = optimizers = [self._build(side, weights, state) for side in SIDES]
        for live, *groups in zip(state["param_groups"], reference.param_groups, candidate.param_groups, strict=True):
            # What the task or the schedule changed since the candidate was built applies to both sides.
            changed = {key: value for key, value in live.items() if key != "params" and value != groups[1].get(key)}
            factor = live["lr"] / groups[1]["lr"] if groups[1]["lr"] else 1
            for group in groups:
                group.update(changed | {"lr": group["lr"] * factor})
        expected, found = (self._step(optimizer, gradients, state) for optimizer in optimizers)

        for k, weight in enumerate(weights):
            rtol, atol = self._tolerance.for_dtype(weight.dtype)
            rounding = torch.finfo(weight.dtype).eps * norm(weight) if rtol else 0  # of the new weights
            allowed = Tolerance(rtol, rounding if self._tolerance.atol is None else atol)
            updates = expected[k].detach() - weight, found[k].detach() - weight
            states = reference.state[expected[k]], candidate.state[found[k]]
            relative = self._tolerance.otherwise(Tolerance(atol=0))  # Second moments can be tiny.
            difference = find_difference(f"the update of parameter {k}", *updates, allowed)
            if difference := difference or find_difference(f"the state of parameter {k}", *states, relative):
                return Outcome(difference)
        return Outcome()

    def _build(self, side: Side, weights: list[Tensor], state: dict[str, Any]) -> Optimizer:
        groups = [{"params": [nn.Parameter(weights[k].clone()) for k in g["params"]]} for g in state["param_groups"]]
        return build_optimizer(self._component, groups, side)

    @staticmethod
    def _step(optimizer: Optimizer, gradients: list[Tensor | None], state: dict[str, Any]) -> list[nn.Parameter]:
        optimizer.load_state_dict(optimizer.state_dict() | {"state": copy.deepcopy(state["state"])})
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = None if gradient is None else gradient.clone()
        with generators.forked():
            optimizer.step()
        return parameters


COMPARISONS: dict[str, Any] = {
    "sampler": SamplerComparison,
    "dataset": DatasetComparison,
    "loss": ModuleComparison,
    "model": ModuleComparison,
    "optimizer": OptimizerComparison,
}
