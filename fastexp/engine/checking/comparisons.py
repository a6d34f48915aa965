"""How the two sides of each kind of part are compared.

Each comparison depends on its keyword inputs alone, so the file that is saved at a mismatch can replay it.
"""

import copy
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import count, dropwhile
from typing import Any, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.optim import Optimizer

from fastexp.config.component import Component
from fastexp.engine.build import build_optimizer, build_seeded
from fastexp.engine.checking.stores import store_difference
from fastexp.engine.data import GlobalBatch, Position, epoch_batches, global_batches, read_batch, read_for_evaluation
from fastexp.engine.device import Device
from fastexp.parity import EXACT, Tolerance
from fastexp.parity.comparison import Comparison as CallComparison
from fastexp.parity.comparison import equal_buffers
from fastexp.parity.difference import Difference, Place
from fastexp.parity.distribution.check import check_distribution
from fastexp.parity.divergence import first_divergence
from fastexp.parity.judging.judge import Judge
from fastexp.parity.judging.outcome import Outcome
from fastexp.parity.optimizers import step_evidence, take_step
from fastexp.parity.result import PairResult
from fastexp.parity.running import generators, sides
from fastexp.parity.running.arithmetic import Arithmetic
from fastexp.parity.running.calls import Call
from fastexp.parity.running.state import plain_state, set_plain_state
from fastexp.parity.running.traces import Trial
from fastexp.parity.running.weights import match_weights
from fastexp.parity.values import Values, comparable, find_difference
from fastexp.protocols import Sampler, Side, Split
from fastexp.support.errors import ArgumentError, InputError
from fastexp.support.trees import map_every_leaf, map_leaves

FULL_EVERY = 100
"""One check in this many gets the measured rule in full. The others get it only for what fails a cheap screen."""
SIDES: tuple[Side, Side] = get_args(Side)


class Comparison:
    reference: Any = None
    distribution: PairResult | None = None
    """Of sides that are declared to be equal in distribution only."""
    __call__: Callable[..., Outcome]

    def start_over(self) -> None:
        """The weights have been replaced, so the next checks are in full."""


def declared_tolerance(part: Any, override: Tolerance, default: Tolerance | None = None) -> Tolerance:
    declared = getattr(part, "tolerance", None)
    return override.otherwise(declared if isinstance(declared, Tolerance) else default or Tolerance())


class SamplerComparison(Comparison):
    """Follows two samplers of its own, since loader workers keep the live one some steps ahead."""

    def __init__(self, component: Component, seed: int, tolerance: Tolerance) -> None:
        self.reference, self._candidate = (build_seeded(component, seed, side) for side in SIDES)
        self._seed = seed
        self._epoch: int | None = None
        self._in_distribution = component.is_equal_in_distribution

    def __call__(self, *, n_items: int, position: tuple[int, int, int]) -> Outcome:
        if self._in_distribution:
            if self.distribution is None:
                reference = _sorted_epochs(self.reference, n_items, self._seed, 0)
                candidate = _sorted_epochs(self._candidate, n_items, self._seed, 1)
                self.distribution = check_distribution(reference, candidate, seed=self._seed, time_s=0)
            return Outcome(self.distribution.difference)
        start = Position(*position)
        if len(self.reference) != len(self._candidate):
            return Outcome(find_difference("its length", len(self.reference), len(self._candidate), EXACT))
        if start.epoch != self._epoch:
            self._epoch = start.epoch
            self._batches = [global_batches(s, n_items, self._seed, start) for s in (self.reference, self._candidate)]
        expected, found = (next(dropwhile(lambda batch: batch.offset < start.offset, side)) for side in self._batches)
        if difference := find_difference("indices", expected.indices, found.indices, EXACT):
            return Outcome(difference)
        if expected.ends_epoch != found.ends_epoch:
            side = "reference" if expected.ends_epoch else "candidate"
            return Outcome(Difference(f"the epoch ends here only in the {side}", "missing", Place("data", "indices")))
        return Outcome()


def _sorted_epochs(sampler: Sampler, n_items: int, seed: int, first: int) -> Callable[[], list[NDArray[np.int64]]]:
    """Every second epoch, as the engine would draw it. A batch is a set: its order changes no mean over its rows."""
    epochs = count(first, 2)
    return lambda: list(map(np.sort, epoch_batches(sampler, n_items, seed, next(epochs))))


class DatasetComparison(Comparison):
    def __init__(self, component: Component, seed: int, tolerance: Tolerance) -> None:
        # A pair inside the dataset may build another store. Batches are compared on that of the optimized side.
        has_store = getattr(component.target, "has_store", True)
        read = component.checking_only_itself() if has_store else component
        self.reference, candidate = self._datasets = [read.build(side) for side in SIDES]
        self._splits: dict[str, list[Split]] = {}
        self._seed = seed
        self._tolerance = declared_tolerance(candidate, tolerance, EXACT)
        splits = self._open("train")
        facts = [{"items": len(split), **dataset.info} for dataset, split in zip(self._datasets, splits, strict=True)]
        self._info_difference = find_difference("info", facts[0], facts[1], self._tolerance)
        compares_stores = self._tolerance == EXACT or hasattr(candidate, "find_store_difference")
        if has_store and compares_stores and not self._info_difference:
            sentence = store_difference(component.build("reference"), candidate)
            self._info_difference = Difference(sentence, "value", Place("data", "store")) if sentence else None

    def __call__(
        self, *, draw: tuple[Any, ...] = (), split: str = "train", indices: NDArray[np.int64] | None = None
    ) -> Outcome:
        """A training batch is given as `draw`, a plain `GlobalBatch`; one of evaluation by `split` and `indices`."""
        if self._info_difference:
            return Outcome(self._info_difference)
        splits = self._open(split)
        if indices is None:
            expected, found = (read_batch(side, self._seed, GlobalBatch(*draw)) for side in splits)
        elif difference := find_difference(f"the length of {split}", len(splits[0]), len(splits[1]), EXACT):
            return Outcome(difference)
        else:
            expected, found = (read_for_evaluation(side, indices) for side in splits)
        difference = find_difference("batch", expected, found, self._tolerance)
        return Outcome(difference, resolution={"data": self._tolerance.for_dtype(torch.float32)[0]})

    def _open(self, split: str) -> list[Split]:
        if split not in self._splits:
            self._splits[split] = [dataset.open(split) for dataset in self._datasets]
        return self._splits[split]


class ModuleComparison(Comparison):
    """For a loss or a model. In a run, `candidate` is then replaced by the live module, which ends as it began."""

    def __init__(self, component: Component, seed: int, tolerance: Tolerance) -> None:
        self.reference, self.candidate = modules = [build_seeded(component, seed, side) for side in SIDES]
        self._judge = Judge(declared_tolerance(self.candidate, tolerance), learns=True)
        saved = [{sides.plain_name(name): value for name, value in side.state_dict().items()} for side in modules]
        self._start_difference = find_difference("the initial state_dict", saved[0], saved[1], self._judge.tolerance)
        self._shared_buffers = [*{*equal_buffers(*map(sides.Side, modules)), *saved[0]}]
        theirs, ours = map(attributes_of, modules)
        self._alike_at_first = [
            (part, name)
            for part, state in ours.items()
            for name, value in state.items()
            if not find_difference(name, theirs.get(part, {}).get(name), value, EXACT)
        ]
        self._comparison: CallComparison | None = None
        self._followed_modes = [True, *(module.training for module in self.candidate.modules())]
        self._n_calls: Counter[Trial] = Counter()

    def __call__(
        self,
        *,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        generator_state: dict[str, Any],
        device: str,
        precision: str,
        tf32: bool = False,
        method: str | None = None,
        gradients: bool = True,
        training: bool = True,
        weights: dict[str, Tensor] | None = None,
        modes: dict[str, bool] | None = None,
        attributes: dict[str, Any] | None = None,
        attributes_by_module: dict[str, dict[str, Any]] | None = None,
    ) -> Outcome:
        """A replay gives the candidate's `weights`, `modes` and attributes, perhaps those of its root alone."""
        if self._start_difference:
            return Outcome(self._start_difference)
        where = Device.named(device, precision, tf32=tf32)
        if weights is not None:
            self.candidate.to(where.where).load_state_dict(weights)
            saved = where.move(attributes_by_module) or {"": attributes or {}}
            for name, module in sides.submodules(self.candidate).items():
                module.training = (modes or {}).get(name, True)
                set_plain_state(module, saved.get(name, {}))
        try:
            comparison = self._comparison or self._connect(where)
        except ArgumentError as error:
            return Outcome(Difference(str(error), "missing"))
        if weights is not None:
            self.catch_up()

        call = Call(*where.move(args), **where.move(kwargs))
        trial = Trial(gradients, method=method, select=_floats if method else None)
        in_full = self._n_calls[trial] % FULL_EVERY == 0
        self._n_calls[trial] += 1
        live = comparison.candidate.state = comparison.candidate.snapshot()
        try:
            self._follow_modes(comparison, training)
            comparison.share_weights()
            generators.set_state(generator_state)
            with where.autocast():
                outcome = comparison.compare(call, trial, in_full=in_full)
                if outcome.difference and (inner := first_divergence(comparison, call, trial, outcome.difference)):
                    sentence = f"{outcome.difference}. The first submodule that differs on equal inputs is {inner}"
                    outcome.difference = outcome.difference.reworded(sentence)
                if unread := next((gap for gap in outcome.gaps if gap.name == "outputs"), None):
                    raise InputError(f"impl=checked cannot compare {unread}. Return tensors, or plain containers.")
        finally:
            live.restore()
        return outcome

    def catch_up(self) -> None:
        """After calls that the reference has missed, give it the attributes that were once alike, such as a counter."""
        ours, theirs = attributes_of(self.candidate), sides.submodules(self.reference)
        with self._comparison.reference.editing() if self._comparison else nullcontext():
            for part, name in self._alike_at_first:
                if name in ours.get(part, {}):
                    set_plain_state(theirs[part], {name: ours[part][name]})

    def start_over(self) -> None:
        self._n_calls.clear()

    def _connect(self, where: Device) -> CallComparison:
        reference = sides.Side(self.reference.to(where.where))
        pair = reference, sides.Side(self.candidate, twin=reference)
        weights = match_weights(*pair, "shared")
        self._comparison = CallComparison(*pair, weights, self._judge, shared_buffers=self._shared_buffers)
        return self._comparison

    def _follow_modes(self, comparison: CallComparison, training: bool) -> None:
        """Each side's own `train` decides what the task's mode means. What the task set besides holds for both."""
        flags = [training, *(module.training for module in self.candidate.modules())]
        if flags == self._followed_modes:
            return
        self._followed_modes, actual = flags, modes_of(self.candidate)
        self.candidate.train(training)
        set_by_task = dict(actual.items() - modes_of(self.candidate).items())
        comparison.candidate.state.restore()
        with comparison.reference.editing():
            self.reference.train(training)
            for name, module in sides.submodules(self.reference).items():
                module.training = set_by_task.get(name, module.training)


def modes_of(module: nn.Module) -> dict[str, bool]:
    return {name: part.training for name, part in sides.submodules(module).items()}


def attributes_of(module: nn.Module) -> dict[str, dict[str, Any]]:
    """The numbers and tensors that each submodule keeps in plain attributes."""
    return {name: plain_state(part, tensors=True) for name, part in sides.submodules(module).items()}


def _floats(output: Any) -> Any:
    """A method may go on to choose tokens or classes, which rounding can flip."""
    return map_every_leaf(lambda x: x if isinstance(x, Tensor) and x.is_floating_point() else None, comparable(output))


class OptimizerComparison(Comparison):
    """Each side takes one step, with its own settings, on copies of the weights, gradients and live state."""

    def __init__(self, component: Component, seed: int, tolerance: Tolerance) -> None:
        self._component = component
        self._judge = Judge(declared_tolerance(component.target, tolerance), learns=True)
        self._n_calls: Counter[str] = Counter()

    def __call__(
        self,
        *,
        weights: list[Tensor],
        gradients: list[Tensor | None],
        state: dict[str, Any],
        device: str = "cpu",
        names: list[str] | None = None,
    ) -> Outcome:
        weights, gradients = map_leaves(Tensor, lambda tensor: tensor.to(device), (weights, gradients))
        names = names or [f"parameter {k}" for k in range(len(weights))]
        # What the task or the schedule changed since the candidate was built applies to both sides.
        built = self._build("optimized", weights, state).param_groups
        changes = [_changes(live, group) for live, group in zip(state["param_groups"], built, strict=True)]

        def step(side: Side, arithmetic: Arithmetic | None) -> Values:
            start, given, saved = weights, gradients, copy.deepcopy(state["state"])
            if arithmetic:
                start, given = map_leaves(Tensor, partial(arithmetic.input, path=""), (weights, gradients))
            optimizer = self._build(side, [weight.clone() for weight in start], state)
            for group, (changed, lr_factor) in zip(optimizer.param_groups, changes, strict=True):
                group.update(changed | {"lr": group["lr"] * lr_factor})
            optimizer.load_state_dict(optimizer.state_dict() | {"state": saved})
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            return take_step(optimizer, dict(zip(names, parameters, strict=True)), given, arithmetic)

        reruns = partial(step, "reference"), partial(step, "optimized")
        evidence = step_evidence(reruns, reruns[0](None), reruns[1](None), dict(zip(names, weights, strict=True)))
        in_full = self._n_calls[names[0]] % FULL_EVERY == 0
        self._n_calls[names[0]] += 1
        return self._judge(evidence, in_full=in_full)

    def start_over(self) -> None:
        self._n_calls.clear()

    def _build(self, side: Side, weights: list[Tensor], state: dict[str, Any]) -> Optimizer:
        groups = [{"params": [nn.Parameter(weights[k]) for k in group["params"]]} for group in state["param_groups"]]
        return build_optimizer(self._component, groups, side)


def _changes(live: dict[str, Any], built: dict[str, Any]) -> tuple[dict[str, Any], float]:
    """The settings of a parameter group that are no longer as built, and the factor on its learning rate."""
    changed = {key: value for key, value in live.items() if key != "params" and value != built.get(key)}
    return changed, live["lr"] / built["lr"] if built["lr"] else 1


COMPARISONS: dict[str, Any] = {
    "sampler": SamplerComparison,
    "dataset": DatasetComparison,
    "loss": ModuleComparison,
    "model": ModuleComparison,
    "optimizer": OptimizerComparison,
}
