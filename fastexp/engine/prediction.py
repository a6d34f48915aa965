"""Predicting from a checkpoint alone."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from omegaconf import OmegaConf
from yaml import YAMLError

from fastexp.config.checks import unknown_key
from fastexp.config.component import Component
from fastexp.engine import checkpoints
from fastexp.engine.build import TaskModule
from fastexp.engine.device import Device, explaining_lack_of_memory
from fastexp.support.errors import InputError


@explaining_lack_of_memory("Use a smaller --batch-size, or --device cpu.")
def predict(
    checkpoint: Path, source: Path, output: Path, overrides: Sequence[str], device: str, batch_size: int | None
) -> None:
    task = load_task(checkpoint, Device.named(device), overrides)
    with torch.no_grad():
        task.predict(source, output, batch_size)


def load_task(checkpoint: Path, device: Device, overrides: Sequence[str] = ()) -> TaskModule:
    """The task with its trained model and without its loss. `overrides` are like "task.merge_repeats=true"."""
    saved = checkpoints.load(checkpoint)
    if "weights" not in saved:
        raise InputError(f"{checkpoint} is not a checkpoint.")
    if wrong := [override for override in overrides if not override.startswith("task.") or "=" not in override]:
        raise InputError(f"Only the task's keys can change after training, as task.KEY=VALUE; not {wrong[0]}.")
    try:
        changes: Any = OmegaConf.to_container(OmegaConf.from_dotlist(list(overrides)))
    except (YAMLError, ValueError) as error:
        raise InputError(f"Cannot read the values of {' '.join(overrides)}.") from error
    config = saved["config"]
    facts = {**saved["info"], "head": saved["head"], "seed": config["seed"]}
    component = Component("task", config["task"] | changes.get("task", {}))
    # The constructor may have gained keys since the checkpoint was saved.
    settable = {*config["task"], *component.parameters.keys() - {*facts, "model", "loss", "total_steps"}}
    for key in changes.get("task", {}).keys() - settable:
        raise unknown_key(f"task.{key}", sorted(settable))
    component.check([])
    model = Component("model", config["model"]).given(facts).build()
    task: TaskModule = component.given({**facts, "model": model, "loss": None}).build()
    task.load_state_dict({name: value for name, value in saved["weights"].items() if not name.startswith("loss.")})
    return task.to(device.where).eval()
