"""Plain config trees, by dotted keys."""

from collections.abc import Mapping
from typing import Any

COMPONENTS = ("dataset", "model", "sampler", "loss", "optimizer", "task")
MACHINE_KEYS = tuple(f"trainer.{key}" for key in ("threads", "workers", "ranks", "accumulate", "device", "isolate"))
"""They change a run's speed, and at most its rounding, dropout and batch statistics."""
RECORDING_KEYS = tuple(
    f"trainer.{key}" for key in ("checkpoint_every", "checkpoint_minutes", "tensorboard", "profile_steps")
)
DATA_PATHS = tuple(
    f"dataset.{key}" for key in ("path", "store", "audio_path", "labels_path", "distilled_path", "sentencepiece_path")
)


def flatten(node: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in node.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def find_pairs(config: Mapping[str, Any]) -> dict[str, Any]:
    """The `impl` of each part that has one, by the part's key: "loss", say, or "dataset.features"."""
    flat = flatten({group: config[group] for group in COMPONENTS if group in config})
    return {key.removesuffix(".impl"): value for key, value in flat.items() if key.endswith(".impl")}
