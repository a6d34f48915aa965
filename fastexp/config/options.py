"""The built-in options of each group."""

from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

_PACKAGE = Path(__file__).resolve().parents[1]
CONF_DIR = _PACKAGE / "conf" if (_PACKAGE / "conf" / "config.yaml").exists() else _PACKAGE.parent / "conf"
"""Inside the package in a wheel, and beside it in a checkout."""


def built_in_options(group: str) -> dict[str, Any]:
    """The unresolved content of each of the group's files."""
    return {
        path.stem: OmegaConf.to_container(OmegaConf.load(path)) for path in sorted(CONF_DIR.glob(f"{group}/*.yaml"))
    }
