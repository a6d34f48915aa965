"""Plain config trees, by dotted keys."""

from collections.abc import Mapping
from typing import Any

COMPONENTS = ("dataset", "model", "sampler", "loss", "optimizer", "task")
MACHINE_KEYS = tuple(f"trainer.{key}" for key in ("threads", "workers", "ranks", "accumulate", "device", "isolate"))
"""They change a run's speed, and at most its rounding, dropout and batch statistics."""
RECORDING_KEYS = tuple(
    f"trainer.{key}" for key in ("checkpoint_every", "checkpoint_minutes", "tensorboard", "profile_steps")
)


def is_data_path(key: str, value: object = None) -> bool:
    """`dataset.path`, `dataset.store` and any `dataset.*_path` that holds no switch or rate, as `drop_path` may."""
    is_named_so = key in ("dataset.path", "dataset.store") or (key.startswith("dataset.") and key.endswith("_path"))
    return is_named_so and not isinstance(value, bool | float)


def flatten(node: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in node.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def find_pairs(config: Mapping[str, Any]) -> dict[str, Any]:
    """The `impl` of each part that has one, by the part's key: "loss", say, or "dataset.features"."""
    flat = flatten({group: config[group] for group in COMPONENTS if group in config})
    return {key.removesuffix(".impl"): value for key, value in flat.items() if key.endswith(".impl")}
