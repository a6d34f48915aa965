"""`init_from`: starting from another run's weights."""

from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from fastexp.engine import checkpoints
from fastexp.engine.parts import Parts, build_seeded
from fastexp.run_folder import RunFolder
from fastexp.support.errors import InputError, listing
from fastexp.support.terminal import log


def read_start(path: Path) -> dict[str, Any]:
    """A run's best checkpoint, or a checkpoint file."""
    file = path if path.is_file() else RunFolder(path).checkpoint_file("best")
    if not file.is_file():
        raise InputError(
            f"init_from: there is no {file}. Name one run's folder, such as a sweep's job, or a checkpoint."
        )
    if "weights" not in (saved := checkpoints.load(file)):
        raise InputError(f"init_from: {file} is not a checkpoint.")
    return saved | {"file": file}


def warm_start(parts: Parts, saved: dict[str, Any], seed: int) -> None:
    """The models may differ in their head, whose own weights then start fresh, but in nothing else."""
    model, file = parts.task.get_submodule("model"), saved["file"]
    for fact in getattr(parts.task, "warm_start_facts", ()):
        if not np.array_equal(saved["info"].get(fact, ()), parts.dataset.info[fact]):
            raise InputError(
                f"init_from: {file} was trained with another {fact}, so its weights mean other things. "
                f"Use the data and the dataset keys of that run, or its {fact}."
            )
    trained = {name.removeprefix("model."): w for name, w in saved["weights"].items() if name.startswith("model.")}
    theirs, ours = {name: tuple(weight.shape) for name, weight in trained.items()}, _shapes(model)
    expected = ours
    if saved["head"] != parts.head and saved["head"] in getattr(model, "heads", ()):
        expected = _shapes(build_seeded(parts.components["model"].given({"head": saved["head"]}), seed))
    for name in sorted(theirs | expected):
        if theirs.get(name) != expected.get(name):
            raise InputError(
                f"init_from: {file} is of another model: its {name} is {theirs.get(name, 'absent')}, "
                f"and here {expected.get(name, 'absent')}. Use the model keys of that run."
            )
    fresh = [name for name, shape in ours.items() if theirs.get(name) != shape]
    model.load_state_dict(model.state_dict() | {name: trained[name] for name in ours if name not in fresh})
    but = f", but for {listing(fresh)}, which belong to another head" if fresh else ""
    log.info(f"Starting from the weights of step {saved['step']:,} in {file}{but}")


def _shapes(model: nn.Module) -> dict[str, tuple[int, ...]]:
    return {name: tuple(weight.shape) for name, weight in model.state_dict().items()}
