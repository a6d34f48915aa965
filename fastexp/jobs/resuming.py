"""Going on with a run: the command line for it, what may change, and finding a sweep's earlier jobs."""

import argparse
import math
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore

from fastexp.config.options import built_in_groups
from fastexp.runs.folder import RunFolder, load_config
from fastexp.runs.mirror import fetch_run
from fastexp.runs.upgrade import upgrade_config
from fastexp.support.config_keys import (
    COMPONENTS,
    MACHINE_KEYS,
    PLACE_KEYS,
    RECORDING_KEYS,
    comparable_text,
    differing,
    flatten,
    is_data_path,
    quoted,
    resolved,
)
from fastexp.support.errors import InputError
from fastexp.support.outputs import refuse_url
from fastexp.support.secrets import PLACEHOLDER, hide
from fastexp.support.terminal import log
from fastexp.support.urls import as_path, is_url

LIMITS = ("trainer.max_steps", "trainer.max_epochs", "trainer.patience")
FREE_KEYS = (*MACHINE_KEYS, *PLACE_KEYS, *RECORDING_KEYS, "compare", "logger")
RESUMED, UPGRADED = "resumed", "upgraded"


def rewrite_arguments(arguments: list[str]) -> tuple[list[str], Path | None]:
    """Turn `resume=RUN` into that run's own config, in its own folder."""
    named = [argument for argument in arguments if argument.lstrip("+").startswith("resume=")]
    if not named:
        return arguments, None
    others = [argument for argument in arguments if argument not in named]
    run = _value_of(named[-1])
    if is_url(as_path(run)):
        path, others = _fetched(run, others)
    else:
        path = as_path(run or "''").absolute()
    if not RunFolder(path).config_file.is_file():
        is_sweep = any(path.glob("*/run.yaml"))
        hint = " It is a sweep: give its command again, with hydra.sweep.dir set to it." if is_sweep else ""
        raise InputError(f"resume: {path} holds no run, as it has no run.yaml.{hint}")
    groups = (*COMPONENTS, *built_in_groups(), "hydra.run.dir")
    if extra := [word for word in others if word.startswith("-") or word.lstrip("+").partition("=")[0] in groups]:
        raise InputError(f"resume takes the whole config from the run, so leave out {extra[0]}.")
    saved = RunFolder(path).read_saved_config()
    if not any(word.startswith("trainer.threads=") for word in others):
        ranks = f"trainer.ranks={saved['trainer']['ranks']}"
        if any(word.startswith("trainer.ranks=") and word != ranks for word in others):
            others.append("trainer.threads=null")  # The cores are shared out anew.
    # Hydra gets the job's own keys, and not the folder, whose files could name callbacks or a launcher.
    ConfigStore.instance().store(name=RESUMED, node={"defaults": ["base", "_self_"], **saved})
    return [*others, f"hydra.run.dir={quoted(path)}", "--config-name", RESUMED], path


def _value_of(override: str) -> str:
    return override.partition("=")[2].strip("'\"")


def _fetched(url: str, overrides: list[str]) -> tuple[Path, list[str]]:
    """Fetch a mirrored run into `hydra.run.dir`, or into a new folder. Return it, and the overrides for it."""
    name = as_path(url).name
    free = (path for path in (Path("outputs", f"{name}-{k}" if k > 1 else name) for k in count(1)) if not path.exists())
    chosen = [word for word in overrides if word.startswith("hydra.run.dir=")]
    path = (Path(_value_of(chosen[-1])).expanduser() if chosen else next(free)).absolute()
    refuse_url("hydra.run.dir", chosen and _value_of(chosen[-1]))
    fetch_run(url, path)
    overrides = [word for word in overrides if word not in chosen]
    has_mirror = any(word.startswith("trainer.mirror=") for word in overrides)
    return path, overrides if has_mirror else [*overrides, f"trainer.mirror={quoted(url)}"]


def rerun_arguments(arguments: list[str]) -> tuple[list[str], Path | None]:
    """Have Hydra read a saved config as upgraded. Also return the run whose own run.yaml that is, if any."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config-dir", "-cd", "--config-path", "-cp", dest="folder", nargs="?")
    parser.add_argument("--config-name", "-cn", dest="name", nargs="?")
    flags, _ = parser.parse_known_args(arguments)
    if not flags.folder or not flags.name:
        return arguments, None
    run = RunFolder(Path(flags.folder).absolute())
    file = run.path / f"{flags.name.removesuffix('.yaml')}.yaml"
    with suppress(InputError, OSError):  # It is a config of the user's own, or a mistake for Hydra to name.
        saved = load_config(file)
        upgraded = upgrade_config(saved)
        if upgraded != saved:
            ConfigStore.instance().store(name=UPGRADED, node=upgraded)
            arguments = [*arguments, "--config-name", UPGRADED]
    return arguments, run.path if file == run.config_file and run.result_file.is_file() else None


def changes(folder: RunFolder, config: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Return the run's value and the new one, for each key in which they differ."""
    return differing(_settings(folder), flatten(resolved(config)))


def _settings(folder: RunFolder) -> dict[str, Any]:
    return flatten(hide(folder.read_config()))  # Format 1 may hold secrets.


def forbidden_change(changed: Mapping[str, tuple[Any, Any]]) -> str | None:
    for key, (old, new) in changed.items():
        if key in LIMITS:
            if old is not None and (new or math.inf) < old:
                return f"{key} can only be raised, but it was {old}"
        elif not _may_change(key, new) and not _is_other_secret(old, new):
            return f"{key} was {old}, and cannot become {new}"
    return None


def _is_other_secret(old: Any, new: Any) -> bool:
    # A secret may come from another variable, or from the command line.
    return isinstance(old, str) and isinstance(new, str) and PLACEHOLDER.sub("", old) == PLACEHOLDER.sub("", new)


def place_in_sweep(
    own: Path, config: Mapping[str, Any], swept_keys: set[str], launch: str, number: int | None = None
) -> tuple[Path, bool]:
    """Return a job's folder, and whether an earlier launch has begun the same job in it. `own` is the one Hydra chose.

    A grid that has grown numbers its jobs anew. A key that `resume` lets change sets jobs apart only if it is swept.
    A job that has been requeued finds its own folder, by its launch and its `number`.
    """
    settings, matches = flatten(resolved(config)), {}
    alike = _earlier_jobs(own.parent, launch).get(_fixed_part(settings), {})
    for folder in sorted(alike, key=lambda folder: folder.path != own):
        changed = differing(alike[folder], settings)
        if forbidden_change(changed) or any(key in swept_keys or is_data_path(key) for key in changed):
            continue
        with suppress(InputError, FileNotFoundError):  # With a damaged record, the job runs again in its folder.
            if (result := folder.read_result()).get("launch") == launch:
                if number is not None and result.get("job_number") == number:
                    return folder.path, True
                continue
        matches[folder.path] = len(changed)
    if matches:
        return min(matches, key=matches.__getitem__), True
    if problem := _spoiled(RunFolder(own)):
        log.info(f"{own} {problem}, so this job takes its place. It is kept as {RunFolder(own).set_aside()}")
    free = (own.with_name(f"{own.name}-{k}") if k > 1 else own for k in count(1))
    return next(path for path in free if not path.is_symlink() and not RunFolder(path).config_file.exists()), False


def _spoiled(folder: RunFolder) -> str | None:
    """Say why no job can be recognised in it. A report would name it for as long as it stayed."""
    if folder.path.is_symlink():
        return "is a symbolic link"
    if not folder.was_claimed:
        return None
    try:
        folder.read_config()
    except InputError:
        return "has a damaged run.yaml"
    except FileNotFoundError:
        return "has lost its run.yaml" if folder.result_file.exists() else None
    return None


@lru_cache(maxsize=1)
def _earlier_jobs(sweep: Path, launch: str) -> dict[str, dict[RunFolder, dict[str, Any]]]:
    """Return each job's settings, grouped by those that cannot change. They are read once in a launch."""
    jobs: dict[str, dict[RunFolder, dict[str, Any]]] = defaultdict(dict)
    for folder in (RunFolder(path) for path in sorted(sweep.iterdir()) if not path.is_symlink()):
        with suppress(InputError, OSError):  # It holds no run, or a damaged one, which is the report's to name.
            settings = _settings(folder)
            jobs[_fixed_part(settings)][folder] = settings
    return jobs


def _fixed_part(settings: Mapping[str, Any]) -> str:
    return comparable_text({key: value for key, value in settings.items() if not _may_change(key, value)})


def _may_change(key: str, value: Any) -> bool:
    return key in (*LIMITS, *FREE_KEYS) or key.partition(".")[0] in FREE_KEYS or is_data_path(key, value)
