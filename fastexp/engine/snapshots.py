"""What, beside its weights, a run needs in order to go on. No generator is among it: all are seeded by position."""

from dataclasses import asdict
from typing import Any

from fastexp.engine.draws import Position
from fastexp.engine.gradients import LossScale
from fastexp.engine.step import Stepper
from fastexp.parity.running.state import plain_state, set_plain_state


def snapshot(step: Stepper) -> dict[str, Any]:
    modules = step.parts.task.named_modules()
    return {
        "optimizers": [optimizer.state_dict() for optimizer in step.parts.optimizers],
        "loss_scale": asdict(step.loss_scale) if step.loss_scale else None,
        "attributes": step.ranks.gather(
            {name: plain_state(module) for name, module in modules if not _is_library(module)}
        ),
        "checks": step.checks.summary(),
        "total_steps": step.parts.total_steps,
    }


def restore(step: Stepper, saved: dict[str, Any]) -> Position:
    step.parts.task.load_state_dict(saved["weights"])
    for optimizer, state in zip(step.parts.optimizers, saved["optimizers"], strict=True):
        optimizer.load_state_dict(state)
    if saved.get("loss_scale"):
        step.loss_scale = LossScale(**saved["loss_scale"])
    by_rank = saved.get("attributes", [{}])
    for name, module in step.parts.task.named_modules():
        set_plain_state(module, by_rank[step.ranks.rank % len(by_rank)].get(name, {}))
    step.checks.catch_up(saved["step"])
    return Position(saved["step"], saved["epoch"], saved["offset"])


def _is_library(module: object) -> bool:
    """torch's own modules keep no state, such as a count of their calls, in plain attributes."""
    return type(module).__module__.startswith("torch.")
