"""All that depends on Hydra's and OmegaConf's private parts, or on their versions."""

import argparse
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import hydra
import hydra.utils
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from fastexp.config.options import CONF_DIR, demo_presets
from fastexp.support.trees import map_leaves

__all__ = ["Callback", "as_override_value", "planned_overrides", "root_of", "run_hydra", "swept_values"]


def run_hydra(task: Callable[[DictConfig], Any], arguments: list[str]) -> None:
    """Run `task` for each job of the arguments, and raise Hydra's errors instead of printing them.

    Only `hydra.main` knows launchers and sweepers, and it reads nothing but `sys.argv`.
    """
    options: dict[str, Any] = {"version_base": "1.3"}
    if hasattr(hydra.utils, "UNSAFE_DISABLE_EXECUTION_CHECKS"):
        # Hydra 1.4 asks which classes a config may name. Any, since users bring their own components and callbacks.
        options = {"execution_whitelist": hydra.utils.UNSAFE_DISABLE_EXECUTION_CHECKS}
    is_renamed = "replace" in inspect.signature(OmegaConf.register_resolver).parameters  # From OmegaConf 2.4.
    register: Any = OmegaConf.register_resolver if is_renamed else OmegaConf.register_new_resolver
    register("fastexp.groups", _list_groups, replace=True)
    with ExitStack() as stack:
        stack.callback(setattr, sys, "argv", sys.argv)
        sys.argv = [sys.argv[0], *arguments]
        if "HYDRA_FULL_ERROR" not in os.environ:
            stack.callback(os.environ.pop, "HYDRA_FULL_ERROR")
        os.environ["HYDRA_FULL_ERROR"] = "1"
        if check_help := getattr(argparse.ArgumentParser, "_check_help", None):  # It rejects a help text of Hydra 1.3.
            stack.callback(setattr, argparse.ArgumentParser, "_check_help", check_help)
            argparse.ArgumentParser._check_help = lambda *_: None  # type: ignore[attr-defined]
        hydra.main(config_path=str(CONF_DIR), config_name="config", **options)(task)()


def _list_groups() -> str:
    """List each group's options for --help, as Hydra would, but with the demos apart from the recipes."""
    loader, demos = GlobalHydra.instance().config_loader(), demo_presets()
    lines = []
    for group in sorted(set(loader.list_groups("")) - {"hydra"}):
        options = [name for name in loader.get_group_options(group) if group != "experiment" or name not in demos]
        lines += [f"{group}: {', '.join(sorted(options))}"] if options else []
    return "\n".join([*lines, "", f"Demos on synthetic data (experiment=NAME): {', '.join(demos)}"])


def planned_overrides(sweeper: DictConfig, overrides: list[str]) -> list[list[str]]:
    """Return the overrides of each job of a grid, in order. Other sweepers choose their jobs as they go."""
    if not sweeper._target_.endswith(".BasicSweeper"):
        return []
    words = [*(f"{key}={value}" for key, value in (sweeper.params or {}).items()), *overrides]
    parser = OverridesParser.create(config_loader=GlobalHydra.instance().config_loader())
    return BasicSweeper.split_arguments(parser.parse_overrides(words), None)[0]


def as_override_value(value: Any) -> str:
    """Return the text of a parsed value."""
    return Override._get_value_element_as_str(map_leaves(str, _quoted_if_need_be, value))


def _quoted_if_need_be(text: str) -> Any:
    return text if re.fullmatch(r"[%A-Za-z][\w%:/@.+?-]*", text, re.ASCII) else QuotedString(text, Quote.single)


def swept_values(override: Override) -> Iterator[Any]:
    return map(override._convert_value, override.sweep_iterator())


def root_of(node: DictConfig) -> Any:
    """Return the whole config that a node belongs to, as plain values."""
    return OmegaConf.to_container(node._get_root())
