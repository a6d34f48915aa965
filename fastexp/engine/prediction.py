"""Predicting from a checkpoint alone."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from fastexp.config.component import Component
from fastexp.config.schema import unknown_key
from fastexp.engine import checkpoints
from fastexp.engine.build import TaskModule
from fastexp.engine.device import Device, explaining_lack_of_memory
from fastexp.support.errors import InputError


@explaining_lack_of_memory("Use a smaller --batch-size, or --device cpu.")
def predict(
    checkpoint: Path, source: Path, output: Path, overrides: Sequence[str], device: str, batch_size: int | None
) -> None:
    saved = _load(checkpoint)
    task = _build_task(saved, Device.named(device), overrides)
    with torch.no_grad():
        if dataset := saved["config"].get("dataset"):
            split = Component("dataset", dataset).build().open_input(_described(source))
            task.predict_split(split, output, batch_size)  # type: ignore[operator]
        else:
            task.predict(source, output, batch_size)


def load_task(checkpoint: Path, device: Device, overrides: Sequence[str] = ()) -> TaskModule:
    """Return the task with its trained model and without its loss. `overrides` are like "task.merge_repeats=true"."""
    return _build_task(_load(checkpoint), device, overrides)


def _load(checkpoint: Path) -> dict[str, Any]:
    if "weights" not in (saved := checkpoints.load(checkpoint)):
        raise InputError(f"{checkpoint} is not a checkpoint.")
    return saved


def _described(source: Path) -> Any:
    """Return a function that builds what a YAML file describes. Any other file stays a path."""
    if source.suffix not in (".yaml", ".yml"):
        return source
    try:
        node: Any = OmegaConf.to_container(OmegaConf.load(source), resolve=True)
    except (yaml.YAMLError, OmegaConfBaseException, UnicodeError) as error:
        raise InputError(f"Cannot read {source}: {' '.join(str(error).split())}") from error
    if not isinstance(node, dict) or not isinstance(node.get("_target_"), str):
        raise InputError(f"{source} must name a Dataset, as in `{{_target_: my_data.Images, split: test}}`.")
    (component := Component(source.name, node)).check([])
    return component.build


def _build_task(saved: dict[str, Any], device: Device, overrides: Sequence[str]) -> TaskModule:
    if wrong := [override for override in overrides if not override.startswith("task.") or "=" not in override]:
        raise InputError(f"Only the task's keys can change after training, as task.KEY=VALUE; not {wrong[0]}.")
    try:
        changes: Any = OmegaConf.to_container(OmegaConf.from_dotlist(list(overrides)))
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"Cannot read the values of {' '.join(overrides)}.") from error
    config = saved["config"]
    facts = {**saved["info"], "seed": config["seed"]}
    if saved["head"]:
        facts["head"] = saved["head"]
    component = Component("task", config["task"] | changes.get("task", {}))
    # The constructor may have gained keys since the checkpoint was saved.
    settable = {*config["task"], *component.parameters.keys() - {*facts, "model", "loss", "total_steps"}}
    unknown = changes.get("task", {}).keys() - settable
    if unknown:
        raise unknown_key(f"task.{min(unknown)}", sorted(settable))
    component.check([])
    model = Component("model", config["model"]).given(facts).build()
    task: TaskModule = component.given({**facts, "model": model, "loss": None}).build()
    task.load_state_dict({name: value for name, value in saved["weights"].items() if not name.startswith("loss.")})
    return task.to(device.where).eval()
