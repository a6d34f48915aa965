"""`impl=checked`: beside each step, both sides of a pair get the step's inputs. Training itself is not touched."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from fastexp.config.component import Component
from fastexp.config.schema import Config
from fastexp.engine import checkpoints
from fastexp.engine.comparisons import COMPARISONS, Comparison
from fastexp.engine.device import Device
from fastexp.engine.draws import Draw
from fastexp.engine.parts import Parts
from fastexp.engine.stopwatch import Stopwatch
from fastexp.parity import Tolerance, generators
from fastexp.parity.calls import Outcome
from fastexp.parity.state import plain_state
from fastexp.support.errors import InputError

TIE_SHARE = 0.05
"""More ties than this are a mismatch, or a fault that shows only in float32 would hide among them."""
TIES_BY_CHANCE = 4


class Mismatch(InputError):
    """The two sides of a pair disagreed."""


class Checks:
    """With no checked part, this does nothing."""

    def __init__(
        self,
        parts: Parts,
        config: Config,
        device: Device,
        watch: Stopwatch,
        n_steps: int,
        replay_file: Path,
        *,
        checks_shared_parts: bool,
    ) -> None:
        """The sampler, dataset and optimizer are alike on all ranks, so one checks them."""
        self._parts, self._config, self._device, self._watch = parts, config, device, watch
        self._replay_file = replay_file
        self._tolerance = Tolerance(config.check.rtol, config.check.atol)
        self._comparisons: dict[str, Comparison] = {
            group: COMPARISONS[group](component, config.seed, self._tolerance)
            for group, component in parts.components.items()
            if component.is_checked and (checks_shared_parts or group in ("loss", "model"))
        }
        n_checks = -(-n_steps // config.check.every)
        self._max_ties = max(TIE_SHARE * n_checks, min(TIES_BY_CHANCE, n_checks / 2))
        self._counts: dict[str, Counter[str]] = {group: Counter() for group in self._comparisons}
        self._spans: list[list[int]] = []
        self._mismatch: dict[str, Any] | None = None
        self._step = 0
        self._due = self._watching = False
        self._behind: set[str] = set()
        for group in self._comparisons.keys() & {"loss", "model"}:
            live = self._comparisons[group].candidate = getattr(parts.task, group)  # type: ignore[attr-defined]
            live.register_forward_pre_hook(partial(self._check_call, group), with_kwargs=True)

    def check_data(self, draw: Draw) -> None:
        """Called first in each step."""
        every = self._config.check.every
        self._step, self._due = draw.step, bool(self._comparisons) and (draw.step - 1) % every == 0
        if self._due:
            if not self._spans or draw.step != self._spans[-1][1] + every:
                self._spans.append([draw.step, draw.step])
            self._spans[-1][1] = draw.step
        position = (draw.step - 1, draw.epoch, draw.offset)
        self._check("sampler", n_items=len(self._parts.train), position=position)
        self._check("dataset", draw=tuple(draw))

    @contextmanager
    def checking_calls(self) -> Iterator[None]:
        """Calls to the loss and the model are checked inside this block only, which leaves evaluation out."""
        self._watching = self._due
        try:
            yield
        finally:
            self._watching = False

    def check_updates(self) -> None:
        """Called just before the optimizers' step."""
        for optimizer in self._parts.optimizers if self._due and "optimizer" in self._comparisons else []:
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            weights, gradients = [p.detach() for p in parameters], [p.grad for p in parameters]
            inputs = {"weights": weights, "gradients": gradients, "state": optimizer.state_dict()}
            self._check("optimizer", **inputs, device=str(self._device.where))

    def summary(self) -> dict[str, Any] | None:
        """For result.json. `steps` holds the first and last of each stretch in which every `every`-th was checked."""
        if not self._comparisons:
            return None
        pairs = {
            group: {
                "checks": counts["checks"],
                "ties": counts["ties"],
                "reference_backend": getattr(self._comparisons[group].reference, "backend_used", None),
            }
            for group, counts in self._counts.items()
        }
        return {"pairs": pairs, "every": self._config.check.every, "steps": self._spans, "mismatch": self._mismatch}

    def catch_up(self) -> None:
        """After a checkpoint has been loaded into the optimized side."""
        self._behind = set(self._comparisons)

    def restore(self, summary: dict[str, Any] | None) -> None:
        if summary:
            self._spans = summary["steps"]
            for group, counts in self._counts.items():
                counts.update({key: summary["pairs"][group][key] for key in ("checks", "ties")})

    def refuse_unchecked(self) -> None:
        if idle := [group for group, counts in self._counts.items() if not counts["checks"]]:
            raise InputError(f"{idle[0]}.impl=checked checked nothing: the task never called the {idle[0]} itself.")

    def _check_call(self, group: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self._watching:
            return
        self._watching = False  # The comparison calls the module too.
        device: dict[str, Any] = {"device": str(self._device.where), "precision": self._device.precision}
        device["tf32"] = self._device.numerics["tf32"]
        # The reference keeps its own attributes for as long as it sees every call, so that a wrong update shows.
        has_missed_calls = self._config.check.every > 1 or group in self._behind
        self._behind.discard(group)
        state = {"weights": None, "attributes": plain_state(module) if has_missed_calls else None}
        self._check(group, args=args, kwargs=kwargs, generator_state=generators.get_state(), **state, **device)
        self._watching = True

    def _check(self, group: str, **inputs: Any) -> None:
        if not self._due or group not in self._comparisons:
            return
        with self._watch.phase("check"), generators.forked():
            difference, is_tie = self._comparisons[group](**inputs)
        counts = self._counts[group]
        counts.update(checks=1, ties=is_tie)
        if is_tie and counts["ties"] > self._max_ties:
            difference = (
                f"{difference}. That goes away in float64, but has happened in {counts['ties']} of "
                f"{counts['checks']} checks, which is too often for ties"
            )
        elif is_tie or difference is None:
            return
        if group in ("loss", "model"):
            live = getattr(self._parts.task, group)
            inputs |= {"weights": live.state_dict(), "attributes": plain_state(live)}
        component = self._parts.components[group]
        checkpoints.save(
            self._replay_file,
            {
                "component": {"key": group, "node": component.node, "facts": component.facts},
                "seed": self._config.seed,
                "tolerance": asdict(self._tolerance),
                "step": self._step,
                "inputs": inputs,
            },
        )
        self._mismatch = {"component": group, "step": self._step, "difference": difference}
        raise Mismatch(
            f"The two sides of the {group} differ at step {self._step}: {difference}. "
            f"To see it again: fastexp.replay({str(self._replay_file)!r})"
        )


def replay(path: str | Path) -> str | None:
    """Build both sides of a pair from today's code, and give them the inputs that were saved at a mismatch.

    Returns the difference, or None if they now agree. The file names classes to import, so trust it as you would code.
    """
    saved = checkpoints.load(Path(path))
    component = Component(**saved["component"])
    with generators.forked():
        comparison = COMPARISONS[component.key](component, saved["seed"], Tolerance(**saved["tolerance"]))
        outcome: Outcome = comparison(**saved["inputs"])
    return outcome.difference
