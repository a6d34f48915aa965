"""Checking a sharded run: an unsharded twin takes each step too, from the same weights and optimizer state.

Fused tables have no gradient, so what is compared is each tensor's change. A third step, from weights that are moved
by about one rounding error, shows how far rounding alone moves that.
"""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fastexp.config.schema import Config
from fastexp.engine.build import Parts
from fastexp.engine.checked import Checks, PartComparison
from fastexp.engine.data import DeviceBatch
from fastexp.engine.device import Device
from fastexp.engine.distributed import Ranks
from fastexp.engine.evaluation import Evaluator
from fastexp.engine.sharded_step import ShardedStepper
from fastexp.engine.shards import Shards, is_sharded
from fastexp.engine.step import Stepper
from fastexp.engine.stopwatch import Stopwatch
from fastexp.parity.rounding import Outcome
from fastexp.parity.sides import own_attributes, set_plain_state
from fastexp.parity.values import Difference, as_tensor
from fastexp.protocols import ModelMembers
from fastexp.support.config_keys import SHARDING
from fastexp.support.fingerprints import N_PROJECTIONS, noise, of_block
from fastexp.support.trees import leaves

FLOOR, HALF_FLOOR, TIMES_NOISE = 1e-5, 1e-2, 10
TIE_SIZE, TIE_SIZE_OF_ONE = 0.05, 0.5
"""Rounding can flip a ReLU. That moves a whole step, and any one tensor's, by less than these, and is rare."""
COARSEST = 0.05
"""A step whose noise would hide a larger error is no check."""
OUTPUT_FACTOR = 10
"""Evaluation has no third run to measure its noise, and is allowed so many times the floor."""

Projections = dict[tuple[str, str], NDArray[np.float64]]
"""By the kind of tensor, which is "weight" or a key of the optimizer's state, and the weight's name."""


class Twin:
    def __init__(self, parts: Parts, config: Config, device: Device, ranks: Ranks, checks: Checks) -> None:
        # The sharded side's schedule gives the rates.
        config = replace(config, schedule=Config().schedule, trainer=replace(config.trainer, ema=None))
        self.parts, self.checks, self._ranks = parts, checks, ranks
        self.take_step = Stepper(config, parts, device, ranks, checks, Stopwatch(device.where), dict)
        self.evaluator = Evaluator(parts.task, parts.dataset, device, ranks, checks, config.trainer.eval_batches)
        self.floor = FLOOR if device.precision == "float32" and not device.numerics["tf32"] else HALF_FLOOR
        checks.add(SHARDING, PartComparison())

    def follow(self, sharded: Parts, *, nudge: int = 0) -> None:
        """Take over the sharded side's weights, optimizer state and attributes. `nudge` seeds a tiny change."""
        task, own = self.parts.task, self.parts.task.state_dict()
        for name, value in sharded.task.state_dict().items():
            if isinstance(value, Tensor):
                self._copy(value, own[name])
        for name, state in own_attributes(sharded.task).items():
            set_plain_state(task.get_submodule(name), state)
        theirs = _states(sharded)
        for optimizer in self.parts.optimizers:
            for name, weight in _named(task, optimizer):
                for key, value in theirs.get(next(iter(_split(task, name, weight))), {}).items():
                    state = optimizer.state[weight]
                    if not is_sharded(value):
                        state[key] = copy.deepcopy(value)
                        continue
                    if key not in state:
                        # Without a fused optimizer, a table's gradient may be dense, and its state that of any weight.
                        state[key] = weight.new_empty((len(weight), *value.shape[1:]), dtype=value.dtype)
                    for part, view in _split(task, name, state[key]).items():
                        self._copy(theirs[part][key], view)
                if not theirs.get(next(iter(_split(task, name, weight)))):
                    optimizer.state.pop(weight, None)
        for weight in task.parameters() if nudge else ():
            _nudge(weight.detach(), nudge)

    def _copy(self, source: Any, target: Tensor) -> None:
        if not is_sharded(source):
            target.copy_(source)
            return
        for start, rows in self._ranks.whole_rows(Shards.of(source)):
            target[start : start + len(rows)] = rows


class CheckedShardedStepper(ShardedStepper):
    twin: Twin

    def attach(self, twin: Twin) -> None:
        """Compare the two sides' first weights, which the first check reports."""
        self.twin = twin
        ours, theirs = self._project(self.parts), self._project(twin.parts)
        unequal = [key[1] for key in ours if key[0] == "weight" and _distance(ours[key], theirs.get(key, math.inf))]
        self._at_start = Difference(f"{unequal[0]} has other first values when sharded", "value") if unequal else None

    def __call__(self, batch: DeviceBatch, prefetch: Callable[[], DeviceBatch | None]) -> dict[str, Any]:
        step, twin = batch.whole.step, self.twin
        if (step - 1) % self.config.check.every:
            twin.checks.check_data(batch.whole)  # It only counts the step.
            return super().__call__(batch, prefetch)
        with self.watch.phase("check"):
            probe = self._twins_change(batch, nudge=step)
            expected = self._twins_change(batch)
            before = self._project(self.parts)
        values = super().__call__(batch, prefetch)
        with self.watch.phase("check"):
            found = _change(before, self._project(self.parts), values["loss"])
            outcome = Outcome(self._at_start) if self._at_start else self._judge(expected, probe, found)
        if outcome:
            twin.checks.record(SHARDING, outcome)
        return values

    def _twins_change(self, batch: DeviceBatch, nudge: int = 0) -> Projections:
        twin = self.twin
        twin.follow(self.parts, nudge=nudge)
        groups = (
            [group for optimizer in parts.optimizers for group in optimizer.param_groups]
            for parts in (twin.parts, self.parts)
        )
        for own, group, rate in zip(*groups, self.schedule.rates(batch.whole.step), strict=True):
            own.update(group | {"params": own["params"], "lr": rate})
        twin.take_step.loss_scale = copy.copy(self.loss_scale)
        twin.take_step.checks = None if nudge else twin.checks
        before = self._project(twin.parts)
        values = twin.take_step(copy.deepcopy(batch._replace(whole=None))._replace(whole=batch.whole), lambda: None)  # type: ignore[arg-type]
        return _change(before, self._project(twin.parts), values["loss"])

    def _project(self, parts: Parts) -> Projections:
        """Return a side's fingerprints. Each rank takes the blocks that it holds on the sharded side."""
        layout, own = self.parts.task.state_dict(), {}
        for kind, name, tensor in _tensors(parts):
            blocks = Shards.of(tensor).blocks
            if not is_sharded(tensor) and is_sharded(layout[name]) and tensor.shape[:1] == layout[name].size()[:1]:
                whole, sharded = blocks[0], Shards.of(layout[name]).blocks
                blocks = [whole.rows(block.offsets[0], block.offsets[0] + len(block.values)) for block in sharded]
            own[kind, name] = np.zeros(N_PROJECTIONS)
            for block in blocks:
                own[kind, name] += of_block(torch.atleast_1d(block.values), sum(block.offsets[:1]), 0)[2:]
        by_rank = self.ranks.gather(own)
        return {key: sum((other[key] for other in by_rank[1:]), first) for key, first in by_rank[0].items()}

    def _judge(self, expected: Projections, probe: Projections, found: Projections) -> Outcome | None:
        """Return None for a step that is too noisy to show anything."""
        errors, sizes, limits = {}, {}, {}
        for key in sorted(expected.keys() | found.keys()):
            ours = expected.get(key, np.zeros(N_PROJECTIONS))
            errors[key], sizes[key] = _distance(ours, found.get(key, 0)), _distance(ours, 0)
            limits[key] = TIMES_NOISE * _distance(ours, probe.get(key, 0))

        def total(values: dict[tuple[str, str], float], kind: str = "weight") -> float:
            return math.hypot(*(value for key, value in values.items() if key[0] == kind))

        for key in limits:  # A change that is zero in theory holds the rounding of the others.
            limits[key] = max(limits[key], self.twin.floor * math.hypot(sizes[key], 0.01 * total(sizes, key[0])))
        beyond = [key for key in errors if not errors[key] <= limits[key]]
        if not beyond:
            resolution = total(limits) / total(sizes) if total(sizes) else math.inf
            is_fine = resolution <= max(COARSEST, TIMES_NOISE * self.twin.floor)
            return Outcome(resolution={"update": resolution}) if is_fine else None

        kind, name = worst = max(
            beyond, key=lambda key: (key[0] == "loss", key[0] == "weight", errors[key] / (limits[key] or 1e-300))
        )
        subject = {"loss": "the loss", "weight": f"the update of {name}"}.get(
            kind, f"the optimizer's {kind} for {name}"
        )
        gap = f"is off by {errors[worst] / sizes[worst]:.2g} of its size" if sizes[worst] else "is zero only unsharded"
        others = f", and {len(beyond) - 1:,} more tensors differ" if len(beyond) > 1 else ""
        difference = Difference(f"{subject} {gap}{others}", "value")
        is_small = kind != "loss" and total(errors) <= TIE_SIZE * total(sizes)
        if is_small and all(errors[key] <= TIE_SIZE_OF_ONE * sizes[key] for key in beyond):
            return Outcome(tie=difference)
        return Outcome(difference)


def check_evaluation(twin: Twin, sharded: Parts, evaluator: Evaluator, split: str, n_batches: int | None) -> None:
    """Compare the floats that the two sides infer for the first batches of a split."""
    twin.follow(sharded)
    sides = [side.inferred(split, n_batches) for side in (twin.evaluator, evaluator)]
    outcomes = []
    for outputs in zip(*sides, strict=True):
        expected, found = (_floats(output) for output in outputs)
        if (
            not expected
            or expected.keys() != found.keys()
            or any(x.shape != found[p].shape for p, x in expected.items())
        ):
            continue  # It has chosen tokens or classes, which rounding can flip.
        errors = {path: float((x - found[path]).norm() / x.norm().clamp_min(1e-30)) for path, x in expected.items()}
        path = max(errors, key=errors.__getitem__)
        is_off = errors[path] > OUTPUT_FACTOR * twin.floor
        outcomes.append(
            Outcome(
                Difference(f"the inferred{path} is off by {errors[path]:.2g} of its size", "value") if is_off else None
            )
        )
    for outcome in evaluator.ranks.from_first(outcomes):
        twin.checks.record(SHARDING, outcome, split=split)


def _floats(output: Any) -> dict[str, Tensor]:
    tensors = {
        path: as_tensor(np.asarray(x) if isinstance(x, float) else x)
        for path, x in leaves(output)
        if isinstance(x, Tensor | np.ndarray | float)
    }
    return {
        path: x.double().nan_to_num(1e30, 1e30, -1e30)
        for path, x in tensors.items()
        if x is not None and x.is_floating_point()
    }


def _named(task: nn.Module, optimizer: torch.optim.Optimizer) -> list[tuple[str, nn.Parameter]]:
    own = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
    return [(name, weight) for name, weight in task.named_parameters() if id(weight) in own]


def _split(task: nn.Module, name: str, tensor: Tensor) -> dict[str, Tensor]:
    """Return views of a weight, or of a state with its rows, by their names in the `state_dict`."""
    as_reference = ModelMembers(task.model).as_reference
    if not as_reference or not name.startswith("model.") or is_sharded(tensor) or not tensor.ndim:
        return {name: tensor}
    return {f"model.{part}": view for part, view in as_reference({name.removeprefix("model."): tensor}).items()}


def _states(parts: Parts) -> dict[str, dict[str, Any]]:
    """Return the optimizers' state for each weight, by its name in the `state_dict`."""
    states: dict[str, dict[str, Any]] = dict(parts.sharding.table_states()) if parts.sharding else {}
    for optimizer in parts.optimizers:
        for name, weight in _named(parts.task, optimizer):
            for key, value in optimizer.state.get(weight, {}).items():
                for part, view in (
                    _split(parts.task, name, value) if isinstance(value, Tensor) else {name: value}
                ).items():
                    states.setdefault(part, {})[key] = view
    return states


def _tensors(parts: Parts) -> Iterator[tuple[str, str, Any]]:
    weights = parts.task.state_dict()
    yield from (
        ("weight", name, x) for name, x in weights.items() if isinstance(x, Tensor) and x.dtype.is_floating_point
    )
    for name, state in _states(parts).items():
        for key, value in state.items() if name in weights else ():
            if isinstance(value, Tensor | Shards) and len(value.shape):  # Only one side may count a table's steps.
                yield key, name, value


def _change(before: Projections, after: Projections, loss: float) -> Projections:
    # A state is judged by its size, not by its change, which may be below its rounding.
    changes = {key: x - before.get(key, 0) if key[0] == "weight" else x for key, x in after.items()}
    return changes | {("loss", ""): np.full(N_PROJECTIONS, loss)}


def _distance(a: NDArray[np.float64], b: Any) -> float:
    """Estimate the norm of two tensors' difference."""
    return float(np.linalg.norm(a - b)) / math.sqrt(N_PROJECTIONS)


def _nudge(weight: Tensor, seed: int) -> None:
    if weight.is_floating_point():
        for start, stop in Shards.of(weight).row_ranges():
            rows = weight[start:stop]
            rows.mul_(noise(seed, rows, start, 0).mul_(2 * torch.finfo(weight.dtype).eps).add_(1))
