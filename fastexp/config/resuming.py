"""Going on with a run: the command line for it, what may change, and finding a sweep's earlier jobs."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from fastexp.config.options import built_in_groups
from fastexp.config.schema import Config
from fastexp.run_folder import RunFolder
from fastexp.support.config_keys import COMPONENTS, MACHINE_KEYS, RECORDING_KEYS, flatten, is_data_path
from fastexp.support.errors import InputError

LIMITS = ("trainer.max_steps", "trainer.max_epochs")
FREE_KEYS = (*MACHINE_KEYS, "cache_dir", *RECORDING_KEYS)
FREE_SECTION = "compare."


def rewrite_arguments(arguments: list[str]) -> tuple[list[str], Path | None]:
    """`resume=RUN` means that run's own config, in its own folder."""
    named = [argument for argument in arguments if argument.lstrip("+").startswith("resume=")]
    if not named:
        return arguments, None
    others = [argument for argument in arguments if argument not in named]
    path = Path(named[-1].partition("=")[2].strip("'\"") or "''").expanduser().absolute()
    if not RunFolder(path).config_file.is_file():
        is_sweep = any(path.glob("*/run.yaml"))
        hint = " It is a sweep: give its command again, with hydra.sweep.dir set to it." if is_sweep else ""
        raise InputError(f"resume: {path} holds no run, as it has no run.yaml.{hint}")
    groups = (*COMPONENTS, *built_in_groups(), "hydra.run.dir")
    if extra := [word for word in others if word.startswith("-") or word.lstrip("+").partition("=")[0] in groups]:
        raise InputError(f"resume takes the whole config from the run, so leave out {extra[0]}.")
    if not any(word.startswith("trainer.threads=") for word in others):
        ranks = f"trainer.ranks={RunFolder(path).read_config()['trainer']['ranks']}"
        if any(word.startswith("trainer.ranks=") and word != ranks for word in others):
            others.append("trainer.threads=null")  # The cores are shared out anew.
    quoted = str(path).replace("'", r"\'")
    return [*others, f"hydra.run.dir='{quoted}'", "--config-dir", str(path), "--config-name", "run"], path


def changes(folder: RunFolder, config: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """The run's value and the new one, for each key in which they differ."""
    resolved: Any = OmegaConf.to_container(OmegaConf.create(dict(config)), resolve=True)
    defaults = {key: value for key, value in asdict(Config()).items() if key not in COMPONENTS}
    old, new = flatten(defaults) | flatten(folder.read_config()), flatten(resolved)
    pairs = {key: (old.get(key, "unset"), new.get(key, "unset")) for key in old | new}
    return {key: (a, b) for key, (a, b) in pairs.items() if a != b and repr(a) != repr(b)}


def forbidden_change(changed: Mapping[str, tuple[Any, Any]]) -> str | None:
    for key, (old, new) in changed.items():
        if key in LIMITS:
            if old is not None and (new or math.inf) < old:
                return f"{key} can only be raised, but it was {old}"
        elif key not in FREE_KEYS and not key.startswith(FREE_SECTION) and not is_data_path(key, new):
            return f"{key} was {old}, and cannot become {new}"
    return None


def place_in_sweep(own: Path, config: Mapping[str, Any], swept_keys: set[str], launch: str) -> tuple[Path, bool]:
    """A job's folder, and whether an earlier launch has begun the same job in it. `own` is the one Hydra chose.

    A grid that has grown numbers its jobs anew. A key that `resume` lets change sets jobs apart only if it is swept.
    """
    matches = {}
    for folder in map(RunFolder, dict.fromkeys([own, *sorted(own.parent.iterdir())])):
        with suppress(InputError, OSError):  # It holds no run, or a damaged one, which is the report's to name.
            if not folder.result_file.exists() or folder.read_result().get("launch") != launch:
                changed = changes(folder, config)
                if not changed:
                    return folder.path, True
                if not forbidden_change(changed) and not any(key in swept_keys or is_data_path(key) for key in changed):
                    matches[folder.path] = len(changed)
    if matches:
        return min(matches, key=matches.__getitem__), True
    free = (own.with_name(f"{own.name}-{k}") if k > 1 else own for k in count(1))
    return next(path for path in free if not RunFolder(path).config_file.exists()), False
