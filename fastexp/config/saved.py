"""Turning a composed config into one that gives the same run at any later time, from any folder."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from fastexp.config.options import built_in_options
from fastexp.config.schema import ScheduleConfig, check_something_is_checked, describe_omegaconf_error, parse_config
from fastexp.support.config_keys import get_key, is_data_path, with_links
from fastexp.support.errors import InputError
from fastexp.support.machine import default_cache_dir, torchrun_size, usable_cores
from fastexp.support.outputs import refuse_url
from fastexp.support.secrets import hidden
from fastexp.support.urls import as_path, is_url

PATH_KEYS = ("cache_dir", "export", "init_from", "check.settles", "check.against")


def freeze(composed: DictConfig) -> dict[str, Any]:
    """Check the config, and resolve its clock, environment, paths and threads, and hide its secrets.

    `${impl}` stays, or a later `impl=` would reach no component.
    """
    tree = resolve(composed)
    parse_config(tree)
    check_something_is_checked(tree)
    tree["cache_dir"] = tree["cache_dir"] or default_cache_dir()
    trainer = tree["trainer"]
    n_local_ranks = int(os.environ["LOCAL_WORLD_SIZE"]) if torchrun_size() else trainer["ranks"]
    trainer["threads"] = trainer["threads"] or usable_cores(n_local_ranks)
    if trainer["ranks"] not in (1, n_ranks := torchrun_size() or trainer["ranks"]):
        raise InputError(
            f"torchrun has started {n_ranks} rank(s), so set trainer.ranks={n_ranks}, not {trainer['ranks']}."
        )
    trainer["ranks"] = n_ranks
    for key in ("cache_dir", "export"):
        refuse_url(key, tree[key])
    for key in ("publish", "trainer.mirror"):
        url = get_key(tree, key)
        if url is not None and not is_url(as_path(url)):
            raise InputError(f"{key} must be a URL, such as s3://bucket/name; not {url!r}.")
    written = OmegaConf.to_container(composed)
    frozen: dict[str, Any] = with_links(hidden(_with_absolute_paths(tree), written), written)
    return frozen


def resolve(composed: DictConfig) -> dict[str, Any]:
    """Return the config as plain values, without Hydra's own node."""
    try:
        values = {str(key): composed[key] for key in composed if key != "hydra"}
        tree = {
            key: OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
            if OmegaConf.is_config(value)
            else value
            for key, value in values.items()
        }
    except OmegaConfBaseException as error:
        raise InputError(describe_omegaconf_error(error)) from error
    _drop_default_schedule(tree)
    return tree


def _drop_default_schedule(tree: dict[str, Any]) -> None:
    """Let a scheduler replace the warm-up and the decay that a built-in dataset comes with."""
    if not isinstance(tree.get("schedule"), dict) or not tree["schedule"].get("_target_"):
        return
    for option in built_in_options("dataset").values():
        if option["dataset"]["_target_"] == get_key(tree, "dataset._target_"):
            defaults = [key for key, value in option.get("schedule", {}).items() if tree["schedule"].get(key) == value]
            tree["schedule"] |= {key: getattr(ScheduleConfig(), key) for key in defaults}


def _with_absolute_paths(node: Any, key: str = "") -> Any:
    if isinstance(node, Mapping):
        return {name: _with_absolute_paths(value, f"{key}.{name}" if key else name) for name, value in node.items()}
    if key not in PATH_KEYS and not is_data_path(key, node):
        return node
    if isinstance(node, list):
        return [_with_absolute_paths(value, key) for value in node]
    if node == "":  # Most likely an unset shell variable, which must not mean the current folder.
        raise InputError(f"{key} is empty. Give a path, or null.")
    if not isinstance(node, str | int | Path) or "://" in str(node):
        return node
    path = Path(str(node)).expanduser()
    # A link to a file keeps its own name, which says what its exports and its siblings are called.
    return str(path.parent.resolve() / path.name if path.is_file() else path.resolve())
