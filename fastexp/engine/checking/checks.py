"""`impl=checked`: beside each step, both sides of a pair get the step's inputs. Training itself is not touched."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fastexp.config.component import Component
from fastexp.config.schema import Config
from fastexp.engine import checkpoints
from fastexp.engine.build import Parts
from fastexp.engine.checking.comparisons import COMPARISONS, Comparison, ModuleComparison, attributes_of, modes_of
from fastexp.engine.compiling import compile_model
from fastexp.engine.data import GlobalBatch
from fastexp.engine.device import Device
from fastexp.engine.recording.timing import Stopwatch
from fastexp.parity import Tolerance
from fastexp.parity.difference import Difference
from fastexp.parity.judging.judge import TIE_SHARE, TIES_BY_CHANCE, too_many_ties
from fastexp.parity.judging.outcome import Outcome
from fastexp.parity.result import PairResult
from fastexp.parity.running import generators
from fastexp.parity.running.sides import plain_name
from fastexp.support.errors import InputError
from fastexp.support.terminal import log
from fastexp.support.trees import leaves

COUNTS = ("checks", "ties", "evaluation_checks")
MAX_NOTES = 5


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
        """The sampler, dataset and optimizer are alike on all ranks, so only the first checks them."""
        self._parts, self._config, self._device, self._watch = parts, config, device, watch
        self._replay_file = replay_file
        self._tolerance = Tolerance(config.check.rtol, config.check.atol)
        self._comparisons: dict[str, Comparison] = {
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

    def check_data(self, batch: GlobalBatch) -> None:
        """Called first in each step."""
        every = self._config.check.every
        self._step, self._due = batch.step, (batch.step - 1) % every == 0
        if self._due:
            if not self._spans or batch.step != self._spans[-1][1] + every:
                self._spans.append([batch.step, batch.step])
            self._spans[-1][1] = batch.step
        position = (batch.step - 1, batch.epoch, batch.offset)
        self._check("sampler", n_items=len(self._parts.train), position=position)
        self._check("dataset", draw=tuple(batch))

    @contextmanager
    def checking_calls(self) -> Iterator[None]:
        """Calls to the loss and the model are checked inside this block."""
        self._watching = self._due
        try:
            yield
        finally:
            self._watching = False

    @contextmanager
    def checking_evaluation(self, split: str, number: int, indices: NDArray[np.int64]) -> Iterator[None]:
        """For the `number`-th batch of a split. Decoding may call other methods than `forward`, so all are watched."""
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
        """Called just before the optimizers' step."""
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
        """For result.json. `steps` holds the first and last of each stretch in which every `every`-th was checked."""
        pairs = {
            group: {
                **{key: counts[key] for key in COUNTS},
                "resolution": self._resolutions.get(group),
                "reference_backend": getattr(self._comparisons[group].reference, "backend_used", None),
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
                counts.update({key: summary["pairs"][group].get(key, 0) for key in COUNTS})
                if resolution := summary["pairs"][group].get("resolution"):
                    self._resolutions[group] = resolution

    def refuse_unchecked(self) -> None:
        if idle := [group for group, counts in self._counts.items() if not counts["checks"]]:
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
            generator_state=generators.get_state(),
            device=str(self._device.where),
            precision=self._device.precision,
            tf32=self._device.numerics["tf32"],
        )
        self._watching = True

    def _check(self, group: str, **inputs: Any) -> None:
        if not self._due or group not in self._comparisons:
            return
        with nullcontext() if self._split else self._watch.phase("check"), generators.forked():
            outcome = self._comparisons[group](**inputs)
        counts = self._counts[group]
        counts["evaluation_checks" if self._split else "checks"] += 1
        counts["ties"] += bool(outcome.tie)
        if outcome.resolution:
            self._resolutions.setdefault(group, max(outcome.resolution.values()))
        for note in outcome.notes:
            if note not in self._notes and len(self._notes) < MAX_NOTES:
                self._notes.add(note)
                log.warning(f"Checking the {group}: {note}")
        if outcome.difference:
            self._stop(group, outcome.difference, inputs)
        if outcome.tie and counts["ties"] > self._max_ties:
            self._stop(group, too_many_ties(outcome.tie, counts["ties"], counts["checks"]), inputs)

    def _stop(self, group: str, difference: Difference, inputs: dict[str, Any]) -> None:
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
        self._mismatch = {"component": group, "step": self._step, "split": self._split, "difference": str(difference)}
        self._mismatch |= difference.as_record()
        when = f"in evaluation on {self._split}, after step {self._step}" if self._split else f"at step {self._step}"
        raise Mismatch(
            f"The two sides of the {group} differ {when}: {difference}. "
            f"To see it again: fastexp.replay({str(self._replay_file)!r})",
            self.summary(),
        )


def _distribution_summary(result: PairResult | None) -> dict[str, Any]:
    if result is None or result.draws is None:
        return {}
    gaps = list(map(str, result.not_compared))
    return {"distribution": {**result.draws._asdict(), "resolution": result.resolution, "not_compared": gaps}}


def _shared_methods(reference: nn.Module, candidate: nn.Module) -> list[str]:
    """The public methods that both classes add to nn.Module."""
    names = (name for name in dir(type(candidate)) if not name.startswith("_") and not hasattr(nn.Module, name))
    return [
        name
        for name in names
        if name not in vars(candidate)
        and all(inspect.isfunction(getattr(type(side), name, None)) for side in (reference, candidate))
    ]


def replay(path: str | Path) -> Difference | None:
    """Build both sides of a pair from today's code, and give them the inputs that were saved at a mismatch.

    Args:
        path: The `mismatch.pt` of a checked run. It names classes to import, so trust it as you would code.

    Returns:
        A sentence that says how the two sides differ, or None if they now agree.
    """
    saved = checkpoints.load(Path(path))
    component = Component(**saved["component"])
    with generators.forked():
        comparison = COMPARISONS[component.key](component, saved["seed"], Tolerance(**saved["tolerance"]))
        if saved.get("compiled"):
            compile_model(comparison.candidate)
        outcome: Outcome = comparison(**saved["inputs"])
    return outcome.difference
