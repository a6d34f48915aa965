"""Each step's learning rates: the parameter groups, the built-in decays, and torch's schedulers."""

import inspect
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from torch import nn
from torch.optim import Optimizer

from fastexp.config.component import Component
from fastexp.config.schema import ScheduleConfig, unknown_key
from fastexp.parity.sides import plain_name
from fastexp.protocols import Monitor
from fastexp.support.errors import InputError, listing

LENGTH_ARGUMENTS = ("total_steps", "T_max", "num_training_steps")


def grouped(parameters: Iterable[Any], task: nn.Module, groups: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return the optimizer's groups: the unmatched parameters, and then those that each entry is the first to match."""
    given = list(parameters)
    if not all(isinstance(parameter, nn.Parameter) for parameter in given):
        raise InputError("param_groups cannot be set, since this task makes groups of its own.")
    names = {id(weight): plain_name(name).removeprefix("model.") for name, weight in task.named_parameters()}
    members: dict[str | None, list[nn.Parameter]] = {key: [] for key in (None, *groups)}
    for parameter in given:
        matching = (key for key, group in groups.items() if _matches(names.get(id(parameter), ""), group["match"]))
        members[next(matching, None)].append(parameter)
    built: list[dict[str, Any]] = [{"params": members[None]}]
    for key, group in groups.items():
        built.append({"params": members[key], "name": key, **{k: v for k, v in group.items() if k != "match"}})
    return [group for group in built if group["params"]]


def _matches(name: str, patterns: str | Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in ([patterns] if isinstance(patterns, str) else patterns))


def check_groups(optimizers: Sequence[Optimizer], task: nn.Module, groups: Mapping[str, Any]) -> None:
    """Refuse a group or a setting that would have no effect."""
    owners = {group.get("name"): optimizer for optimizer in optimizers for group in optimizer.param_groups}
    for key, group in groups.items():
        if key not in owners:
            names = [name.removeprefix("model.") for name, weight in task.named_parameters() if weight.requires_grad]
            raise InputError(
                f"param_groups.{key}.match={group['match']} matches no parameter that an earlier group has not taken. "
                f"A pattern must cover a whole name, with * for any text. The names are {listing(names)}."
            )
        unknown = group.keys() - {"match", *owners[key].defaults}
        if unknown:
            raise unknown_key(f"param_groups.{key}.{min(unknown)}", ["match", *owners[key].defaults])


def lr_factor(schedule: ScheduleConfig, step: int, total_steps: int) -> float:
    """Return the fraction of the peak rate at `step`, counted from 1. It is never zero, so that no step is wasted."""
    step = min(step, total_steps)
    warmup = max(schedule.warmup_steps, 1)
    left = min((total_steps - step + 1) / (schedule.decay_fraction * total_steps), 1)
    decay = {
        "none": 1,
        "linear": left,
        "cosine": (1 - math.cos(math.pi * left)) / 2,
        "inverse_sqrt": math.sqrt(warmup / max(step, warmup)),
    }[schedule.decay]
    return min(step / warmup, 1) * (schedule.final_factor + (1 - schedule.final_factor) * decay)


class Schedule:
    """Between steps, the groups hold their peak rates, or a scheduler's. `applied` scales those for a step."""

    def __init__(
        self, node: Mapping[str, Any], optimizers: Sequence[Optimizer], total_steps: int, epoch: int, monitor: Monitor
    ) -> None:
        # `epoch` is the number of steps in one.
        self._optimizers, self._total_steps, self._furthest = optimizers, total_steps, 0
        self._config, scheduler = ScheduleConfig.split(node)
        if any("initial_lr" in group for group in self._groups):
            raise InputError(
                "The optimizer comes with a torch scheduler, whose state a resumed run would lose. Return the "
                "optimizer alone, and name the scheduler in the config: "
                "`schedule: {_target_: torch.optim.lr_scheduler.NAME}`."
            )
        self._peaks = [group["lr"] for group in self._groups]
        self._schedulers: list[Any] = []
        self.needs_length = False
        """Whether a scheduler was told the length of the run, which then cannot change."""
        if scheduler:
            length = -(-total_steps // epoch) if self._config.interval == "epoch" else total_steps
            self._facts = dict.fromkeys(LENGTH_ARGUMENTS, length) | {"mode": "max" if monitor.maximize else "min"}
            self._epoch = epoch
            self._schedulers = [self._build(Component("schedule", scheduler), each) for each in optimizers]
            if "warmup_steps" in Component("schedule", scheduler).parameters:  # It was given that key.
                self._config = replace(self._config, warmup_steps=0)
        self._watches_metric = any(map(_watches_metric, self._schedulers))
        self._scales = self._config.warmup_steps > 1 or self._config.decay != "none"

    @property
    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    def _build(self, component: Component, optimizer: Optimizer) -> Any:
        node, rates = dict(component.node), [group["lr"] for group in optimizer.param_groups]
        facts: dict[str, Any] = {"optimizer": optimizer, "max_lr": rates, **self._facts}
        if component.key == "schedule":
            facts["warmup_steps"] = self._config.warmup_steps
        if "epochs" in node:  # OneCycleLR would put total_steps first.
            facts["steps_per_epoch"] = self._epoch
            del facts["total_steps"]
        if "patience" not in component.parameters:  # CyclicLR has another kind of mode.
            del facts["mode"]
        if isinstance(node.get("schedulers"), list):  # As in SequentialLR.
            inner = enumerate(node.pop("schedulers"))
            facts["schedulers"] = [self._build(Component(f"{component.key}.{k}", x), optimizer) for k, x in inner]
        component = Component(component.key, node).given(facts)
        self.needs_length |= any(name in component.facts for name in LENGTH_ARGUMENTS)
        scheduler = component.build()
        if not all(hasattr(scheduler, name) for name in ("step", "state_dict", "load_state_dict")):
            raise InputError(f"{component.key}._target_: {node['_target_']} does not give a torch scheduler.")
        if len(set(rates)) > 1 and isinstance(node.get("max_lr"), int | float):
            raise InputError(
                f"{component.key}.max_lr would replace each group's own rate. Leave it out, or give a list."
            )
        vars(optimizer)["_opt_called"] = True  # Or torch warns if float16 skips the first step.
        return scheduler

    def rates(self, step: int) -> list[float]:
        """Return each group's rate for the step that comes next."""
        factor = lr_factor(self._config, step, self._total_steps)
        return [group["lr"] * factor if self._scales else group["lr"] for group in self._groups]

    @contextmanager
    def applied(self, step: int, *, ends_epoch: bool) -> Iterator[dict[str, Any]]:
        """Set the rates for the block, which takes the step, and yield what is logged of them."""
        groups, rates = self._groups, self.rates(step)
        before = [group["lr"] for group in groups]
        if self._scales and not self._schedulers:
            self._refuse_other_hands(before, self._peaks)
        if self._scales:
            for group, rate in zip(groups, rates, strict=True):
                group["lr"] = rate
        logged: dict[str, Any] = {"lr": float(rates[0])}
        if any("name" in group for group in groups):
            logged["lrs"] = {str(group["name"]): float(group["lr"]) for group in groups if "name" in group}
        yield logged
        if self._scales or self._schedulers:
            self._refuse_other_hands([group["lr"] for group in groups], rates)
            for group, rate in zip(groups, before, strict=True):
                group["lr"] = rate
        # A race and a checked job may go past the end, where some schedulers raise.
        is_due = self._furthest < step < self._total_steps and (ends_epoch or self._config.interval == "step")
        self._furthest = max(step, self._furthest)
        for scheduler in self._schedulers if is_due and not self._watches_metric else ():
            scheduler.step()

    def _refuse_other_hands(self, found: list[float], expected: list[float]) -> None:
        if found != expected:
            raise InputError(
                "Your own code changes the learning rate, which the schedule would overwrite. Leave it to one of them: "
                "set schedule.warmup_steps=0, schedule.decay=none and no schedule._target_, or name a scheduler there."
            )

    def observe(self, value: float) -> None:
        """Show the monitored metric of a validation to a scheduler that watches it."""
        for scheduler in self._schedulers if self._watches_metric else ():
            scheduler.step(value)

    def state_dict(self) -> dict[int, Any]:
        return {k: scheduler.state_dict() for k, scheduler in enumerate(self._schedulers)}

    def load_state_dict(self, saved: Mapping[int, Any]) -> None:
        """Follow the optimizers' states, which hold the rates."""
        for k, scheduler in enumerate(self._schedulers):
            scheduler.load_state_dict(saved[k])
        if self._scales and not self._schedulers:  # Format 1 first held the last step's rates.
            for group, peak in zip(self._groups, self._peaks, strict=True):
                group["lr"] = peak


def _watches_metric(scheduler: Any) -> bool:
    required = [p.name for p in inspect.signature(scheduler.step).parameters.values() if p.default is p.empty]
    required = [name for name in required if name not in ("args", "kwargs")]
    if required and not required[0].startswith(("metric", "loss", "val")):
        raise InputError(f"The scheduler's step needs {required[0]}. It must take nothing, or the monitored metric.")
    return bool(required)
