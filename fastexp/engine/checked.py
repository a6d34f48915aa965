"""`impl=checked`: beside each step, both sides of a pair get the step's inputs. Training itself is not touched."""

import copy
import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict
from functools import partial
from itertools import count, dropwhile
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.optim import Optimizer

from fastexp.config.component import Component
from fastexp.config.schema import Config
from fastexp.engine import checkpoints
from fastexp.engine.build import Parts, build_optimizer, build_seeded
from fastexp.engine.data import GlobalBatch, Position, epoch_batches, global_batches, read_batch, read_for_evaluation
from fastexp.engine.device import Device, compile_model
from fastexp.engine.stopwatch import Stopwatch
from fastexp.parity import EXACT, Tolerance, sides
from fastexp.parity.arithmetic import Arithmetic
from fastexp.parity.comparison import TIE_SHARE, TIES_BY_CHANCE, Judge, equal_buffers, too_many_ties
from fastexp.parity.comparison import Comparison as CallComparison
from fastexp.parity.distribution import check_distribution
from fastexp.parity.optimizers import step_evidence, take_step
from fastexp.parity.result import PairResult
from fastexp.parity.rounding import Outcome
from fastexp.parity.sides import (
    Call,
    forked_generators,
    get_random_state,
    plain_name,
    plain_state,
    set_plain_state,
    set_random_state,
)
from fastexp.parity.traces import Trial
from fastexp.parity.values import Difference, Place, Values, comparable, find_difference
from fastexp.parity.variants import first_divergence
from fastexp.parity.weights import match_weights
from fastexp.protocols import DatasetMembers, PairMembers, Sampler, Side, Split, Stream, store_difference
from fastexp.support.config_keys import SHARDING
from fastexp.support.errors import ArgumentError, InputError
from fastexp.support.terminal import log
from fastexp.support.trees import leaves, map_every_leaf, map_leaves

# How the two sides of each kind of part are compared.
# Each comparison depends on its keyword inputs alone, so the file that is saved at a mismatch can replay it.

FULL_EVERY = 100
"""One check in this many gets the measured rule in full. The others get it only for what fails a cheap screen."""
SIDES: tuple[Side, Side] = get_args(Side)


class PartComparison:
    reference: Any = None
    distribution: PairResult | None = None
    """Of sides that are declared to be equal in distribution only."""
    __call__: Callable[..., Outcome]

    def start_over(self) -> None:
        """Make the next checks full ones, since the weights have been replaced."""


def declared_tolerance(part: Any, override: Tolerance, default: Tolerance | None = None) -> Tolerance:
    declared = PairMembers(part).tolerance
    return override.otherwise(declared if isinstance(declared, Tolerance) else default or Tolerance())


class SamplerComparison(PartComparison):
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
    """Return every second epoch, as the engine would draw it."""
    # A batch is a set: its order changes no mean over its rows.
    epochs = count(first, 2)
    return lambda: list(map(np.sort, epoch_batches(sampler, n_items, seed, next(epochs))))


class DatasetComparison(PartComparison):
    def __init__(self, component: Component, seed: int, tolerance: Tolerance) -> None:
        # A pair inside the dataset may build another store. Batches are compared on that of the optimized side.
        has_store = DatasetMembers(component.target).has_store
        read = component.checking_only_itself() if has_store else component
        self.reference, candidate = self._datasets = [read.build(side) for side in SIDES]
        self._splits: dict[str, list[Split]] = {}
        self._seed = seed
        self._tolerance = declared_tolerance(candidate, tolerance, EXACT)
        splits = self._open("train")
        sizes = [None if isinstance(split, Stream) else len(split) for split in splits]
        facts = [{"items": size, **dataset.info} for dataset, size in zip(self._datasets, sizes, strict=True)]
        self._info_difference = find_difference("info", facts[0], facts[1], self._tolerance)
        compares_stores = self._tolerance == EXACT or DatasetMembers(candidate).find_store_difference
        if has_store and compares_stores and not self._info_difference:
            sentence = store_difference(component.build("reference"), candidate)
            self._info_difference = Difference(sentence, "value", Place("data", "store")) if sentence else None

    def __call__(
        self, *, draw: tuple[Any, ...] = (), split: str = "train", indices: NDArray[np.int64] | None = None
    ) -> Outcome:
        # A training batch is given as `draw`, a plain `GlobalBatch`; one of evaluation by `split` and `indices`.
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


class ModuleComparison(PartComparison):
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
        tf32: bool,
        method: str | None,
        gradients: bool,
        training: bool,
        weights: dict[str, Tensor] | None = None,
        modes: dict[str, bool] | None = None,
        attributes_by_module: dict[str, dict[str, Any]] | None = None,
    ) -> Outcome:
        # A replay gives the candidate's `weights`, `modes` and attributes.
        if self._start_difference:
            return Outcome(self._start_difference)
        where = Device.named(device, precision, tf32=tf32)
        if weights is not None:
            self.candidate.to(where.where).load_state_dict(weights)
            saved = where.move(attributes_by_module)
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
            set_random_state(generator_state)
            with where.autocast():
                outcome = comparison.compare(call, trial, in_full=in_full)
                if outcome.difference and (inner := first_divergence(comparison, call, trial, outcome.difference)):
                    sentence = f"{outcome.difference}. The first submodule that differs on equal inputs is {inner}"
                    outcome.difference = outcome.difference.reworded(sentence)
        finally:
            live.restore()
        return outcome

    def catch_up(self) -> None:
        """Give a reference that has missed calls the attributes that were once alike, such as a counter."""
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
        # Each side's own `train` decides what the task's mode means. What the task set besides holds for both.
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
    """Return the numbers and tensors that each submodule keeps in plain attributes."""
    return {name: plain_state(part, tensors=True) for name, part in sides.submodules(module).items()}


def _floats(output: Any) -> Any:
    # A method may go on to choose tokens or classes, which rounding can flip.
    return map_every_leaf(lambda x: x if isinstance(x, Tensor) and x.is_floating_point() else None, comparable(output))


class OptimizerComparison(PartComparison):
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
        device: str,
        names: list[str],
    ) -> Outcome:
        weights, gradients = map_leaves(Tensor, lambda tensor: tensor.to(device), (weights, gradients))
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
    """Return the settings of a parameter group that are no longer as built, and the factor on its learning rate."""
    changed = {key: value for key, value in live.items() if key != "params" and value != built.get(key)}
    return changed, live["lr"] / built["lr"] if built["lr"] else 1


COMPARISONS: dict[str, Any] = {
    "sampler": SamplerComparison,
    "dataset": DatasetComparison,
    "loss": ModuleComparison,
    "model": ModuleComparison,
    "optimizer": OptimizerComparison,
}


COUNTS = ("checks", "ties", "evaluation_checks")
MAX_NOTES = 5
REMEDIES = {"outputs": "Return tensors, or plain containers.", "noise": "Set check.rtol, or use a smaller batch."}
"""For the gaps that stop a run."""


class Mismatch(InputError):
    """The two sides of a pair disagreed. `summary` is that of the checks so far."""

    def __init__(self, message: str, summary: dict[str, Any]) -> None:
        super().__init__(message)
        self.summary = summary


class Checks:
    """Runs the comparison of each checked component when it is due, and stops the run at a difference."""

    def __init__(
        self,
        parts: Parts,
        config: Config,
        device: Device,
        watch: Stopwatch,
        n_steps: int,
        replay_file: Path,
        *,
        is_first_rank: bool,
    ) -> None:
        # The sampler, dataset and optimizer are alike on all ranks, so only the first checks them.
        self._parts, self._config, self._device, self._watch = parts, config, device, watch
        self._replay_file = replay_file
        self._tolerance = Tolerance(config.check.rtol, config.check.atol)
        self._comparisons: dict[str, PartComparison] = {
            group: COMPARISONS[group](component, config.seed, self._tolerance)
            for group, component in parts.components.items()
            if component.is_checked and (is_first_rank or group in ("loss", "model"))
        }
        if config.trainer.compile == "checked" and "model" not in self._comparisons:
            self._comparisons["model"] = ModuleComparison(parts.components["model"], config.seed, self._tolerance)
        n_checks = -(-n_steps // config.check.every)
        self._max_ties = max(TIE_SHARE * n_checks, min(TIES_BY_CHANCE, n_checks / 2))
        self._counts: dict[str, Counter[str]] = {group: Counter() for group in self._comparisons}
        self._spans: list[list[int]] = []
        self._mismatch: dict[str, Any] | None = None
        self._step = 0
        self._due = self._watching = False
        self._split: str | None = None
        """The one that is being evaluated."""
        self._resolutions: dict[str, float] = {}
        self._notes: set[str] = set()
        self._behind: set[str] = set()
        self._modules = {group: c for group, c in self._comparisons.items() if isinstance(c, ModuleComparison)}
        self._open_calls: Counter[str] = Counter()
        self._names = {id(weight): plain_name(name) for name, weight in parts.task.named_parameters()}
        for group, comparison in self._modules.items():
            live = comparison.candidate = getattr(parts.task, group)
            live.register_forward_pre_hook(partial(self._enter_forward, group), with_kwargs=True)
            live.register_forward_hook(partial(self._leave_forward, group), always_call=True)

    def add(self, group: str, comparison: PartComparison) -> None:
        """Count the checks of something that is no component. Their outcomes go to `record`."""
        self._comparisons[group], self._counts[group] = comparison, Counter()

    def check_data(self, batch: GlobalBatch) -> None:
        """Check the sampler and the dataset, first in each step."""
        every = self._config.check.every
        self._step, self._due = batch.step, (batch.step - 1) % every == 0
        if self._due:
            if not self._spans or batch.step != self._spans[-1][1] + every:
                self._spans.append([batch.step, batch.step])
            self._spans[-1][1] = batch.step
        position = (batch.step - 1, batch.epoch, batch.offset)
        if "sampler" in self._comparisons:  # A stream has no length.
            self._check("sampler", n_items=len(self._parts.train), position=position)
        self._check("dataset", draw=tuple(batch._replace(streamed=None)))

    @contextmanager
    def checking_calls(self) -> Iterator[None]:
        """Check the calls to the loss and the model inside this block."""
        self._watching = self._due
        try:
            yield
        finally:
            self._watching = False

    @contextmanager
    def checking_evaluation(self, split: str, number: int, indices: NDArray[np.int64]) -> Iterator[None]:
        """Check the `number`-th batch of a split."""
        # Decoding may call other methods than `forward`, so all are watched.
        self._due, self._split = number % self._config.check.every == 0, split
        try:
            self._check("dataset", split=split, indices=indices)
            with self.checking_calls(), ExitStack() as stack:
                for group, comparison in self._modules.items():
                    for name in _shared_methods(comparison.reference, live := comparison.candidate):
                        vars(live)[name] = partial(self._call_method, group, name, getattr(live, name))
                        stack.callback(vars(live).pop, name)
                yield
        finally:
            self._due, self._split = False, None

    def check_updates(self) -> None:
        """Check the optimizers, just before their step."""
        for optimizer in self._parts.optimizers if self._due and "optimizer" in self._comparisons else []:
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            self._check(
                "optimizer",
                weights=[parameter.detach() for parameter in parameters],
                gradients=[parameter.grad for parameter in parameters],
                names=[self._names.get(id(parameter), f"parameter {k}") for k, parameter in enumerate(parameters)],
                state=optimizer.state_dict(),
                device=str(self._device.where),
            )

    def summary(self) -> dict[str, Any]:
        """Return the entry for result.json."""
        # `steps` holds the first and last of each stretch in which every `every`-th was checked.
        pairs = {
            group: {
                **{key: counts[key] for key in COUNTS},
                "resolution": self._resolutions.get(group),
                "reference_backend": PairMembers(self._comparisons[group].reference).backend_used,
                **_distribution_summary(self._comparisons[group].distribution),
            }
            for group, counts in self._counts.items()
        }
        return {"pairs": pairs, "every": self._config.check.every, "steps": self._spans, "mismatch": self._mismatch}

    def catch_up(self, step: int, summary: dict[str, Any] | None) -> None:
        """Go on after that step's checkpoint has been loaded into the optimized side, counting on from `summary`."""
        self._step, self._behind = step, set(self._modules)
        for comparison in self._comparisons.values():
            comparison.start_over()
        if summary:
            self._spans = summary["steps"]
            for group, counts in self._counts.items():
                counts.update({key: summary["pairs"][group][key] for key in COUNTS})
                if resolution := summary["pairs"][group]["resolution"]:
                    self._resolutions[group] = resolution

    def refuse_unchecked(self) -> None:
        idle = [group for group, counts in self._counts.items() if not counts["checks"]]
        if SHARDING in idle:
            raise InputError(
                "Sharding cannot be checked: each step changed nothing, or rounding alone changed it much."
            )
        if idle:
            raise InputError(f"{idle[0]}.impl=checked checked nothing: the task never called the {idle[0]} itself.")

    def _enter_forward(self, group: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._open_calls[group] += 1
        self._check_call(group, args, kwargs)

    def _leave_forward(self, group: str, *_: Any) -> None:
        self._open_calls[group] -= 1

    def _call_method(self, group: str, name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._open_calls[group] and any(isinstance(leaf, Tensor) for _, leaf in leaves((args, kwargs))):
            self._check_call(group, args, kwargs, name)
        return method(*args, **kwargs)

    def _check_call(self, group: str, args: tuple[Any, ...], kwargs: dict[str, Any], method: str | None = None) -> None:
        if not self._watching:
            return
        self._watching = False  # The comparison calls the module too.
        # The reference keeps its own attributes for as long as it sees every call, so that a wrong update shows.
        if self._config.check.every > 1 or group in self._behind:
            self._modules[group].catch_up()
            self._behind.discard(group)
        self._check(
            group,
            args=args,
            kwargs=kwargs,
            method=method,
            gradients=torch.is_grad_enabled(),
            training=self._split is None,
            generator_state=get_random_state(),
            device=str(self._device.where),
            precision=self._device.precision,
            tf32=self._device.numerics["tf32"],
        )
        self._watching = True

    def _check(self, group: str, **inputs: Any) -> None:
        if not self._due or group not in self._comparisons:
            return
        with nullcontext() if self._split else self._watch.phase("check"), forked_generators():
            outcome = self._comparisons[group](**inputs)
        self.record(group, outcome, inputs, self._split)

    def record(
        self, group: str, outcome: Outcome, inputs: dict[str, Any] | None = None, split: str | None = None
    ) -> None:
        """Count a check, or stop the run. With `inputs`, a mismatch can be replayed."""
        for gap in outcome.gaps:
            if gap.name in REMEDIES and not outcome.difference:
                raise InputError(f"impl=checked cannot compare {gap}, in the {group}. {REMEDIES[gap.name]}")
        counts = self._counts[group]
        counts["evaluation_checks" if split else "checks"] += 1
        counts["ties"] += bool(outcome.tie)
        if outcome.resolution:
            self._resolutions.setdefault(group, max(outcome.resolution.values()))
        for note in outcome.notes:
            if note not in self._notes and len(self._notes) < MAX_NOTES:
                self._notes.add(note)
                log.warning(f"Checking the {group}: {note}")
        if outcome.difference:
            self._stop(group, outcome.difference, inputs, split)
        if outcome.tie and counts["ties"] > self._max_ties:
            self._stop(group, too_many_ties(outcome.tie, counts["ties"], counts["checks"]), inputs, split)

    def _stop(self, group: str, difference: Difference, inputs: dict[str, Any] | None, split: str | None) -> None:
        self._mismatch = {"component": group, "step": self._step, "split": split, "difference": str(difference)}
        self._mismatch |= difference.as_record()
        when = f"in evaluation on {split}, after step {self._step}" if split else f"at step {self._step}"
        message = f"The two sides of the {group} differ {when}: {difference}."
        if inputs is not None:
            self._save_inputs(group, inputs)
            message += f" To see it again: fastexp.replay({str(self._replay_file)!r})"
        raise Mismatch(message, self.summary())

    def _save_inputs(self, group: str, inputs: dict[str, Any]) -> None:
        if group in self._modules:
            live = self._modules[group].candidate
            inputs |= {
                "weights": live.state_dict(),
                "modes": modes_of(live),
                "attributes_by_module": attributes_of(live),
            }
        component = self._parts.components[group]
        checkpoints.save(
            self._replay_file,
            {
                "component": {"key": group, "node": component.node, "facts": component.facts},
                "compiled": group == "model" and bool(self._config.trainer.compile),
                "seed": self._config.seed,
                "tolerance": asdict(self._tolerance),
                "step": self._step,
                "inputs": inputs,
            },
        )


def _distribution_summary(result: PairResult | None) -> dict[str, Any]:
    if result is None or result.draws is None:
        return {}
    gaps = list(map(str, result.not_compared))
    return {"distribution": {**result.draws._asdict(), "resolution": result.resolution, "not_compared": gaps}}


def _shared_methods(reference: nn.Module, candidate: nn.Module) -> list[str]:
    """Return the public methods that both classes add to nn.Module."""
    names = (name for name in dir(type(candidate)) if not name.startswith("_") and not hasattr(nn.Module, name))
    return [
        name
        for name in names
        if name not in vars(candidate)
        and all(inspect.isfunction(getattr(type(side), name, None)) for side in (reference, candidate))
    ]


def replay(path: str | Path) -> str | None:
    """Build both sides of a pair from today's code, and give them the inputs that were saved at a mismatch.

    Args:
        path: The `mismatch.pt` of a checked run. It names classes to import, so trust it as you would code.

    Returns:
        A sentence that says how the two sides differ, or None if they now agree.
    """
    saved = checkpoints.load(Path(path))
    if "component" not in saved:
        raise InputError(f"{path} is not the mismatch.pt of a checked run.")
    component = Component(**saved["component"])
    with forked_generators():
        comparison = COMPARISONS[component.key](component, saved["seed"], Tolerance(**saved["tolerance"]))
        if saved.get("compiled"):
            compile_model(comparison.candidate)
        try:
            inspect.signature(comparison).bind(**saved["inputs"])
        except TypeError as error:
            raise InputError(f"{path} is from an earlier release. Repeat the checked run to get a new one.") from error
        outcome: Outcome = comparison(**saved["inputs"])
    return str(outcome.difference) if outcome.difference else None
