"""The built-in options of each group."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from fastexp.support.errors import InputError

_PACKAGE = Path(__file__).resolve().parents[1]
CONF_DIR = _PACKAGE / "conf" if (_PACKAGE / "conf" / "config.yaml").exists() else _PACKAGE.parent / "conf"
"""Inside the package in a wheel, and beside it in a checkout."""


def built_in_groups() -> list[str]:
    return [path.name for path in CONF_DIR.iterdir() if path.is_dir()]


def built_in_options(group: str) -> dict[str, Any]:
    """Return the unresolved content of each of the group's files."""
    return {
        path.stem: OmegaConf.to_container(OmegaConf.load(path)) for path in sorted(CONF_DIR.glob(f"{group}/*.yaml"))
    }


def demo_presets() -> list[str]:
    """Return the experiments whose description starts with "Demo:". The others are recipes for real data."""
    return [path.stem for path in sorted(CONF_DIR.glob("experiment/*.yaml")) if b"\n# Demo:" in path.read_bytes()]


def refuse_shadowed(choices: Mapping[str, Any], search_path: Iterable[str]) -> None:
    """Hydra takes a built-in option before a user's file of the same name, and says nothing."""
    for folder in search_path:
        for group, option in choices.items():
            own, built_in = (Path(root, group, f"{option}.yaml") for root in (folder, CONF_DIR))
            if own.is_file() and built_in.is_file() and not own.samefile(built_in):
                raise InputError(
                    f"{own} would be ignored, since fastexp has its own {group}={option}. Rename your file."
                )
