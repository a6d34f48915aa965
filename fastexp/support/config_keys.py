"""Plain config trees, by dotted keys."""

import re
from collections.abc import Mapping
from functools import reduce
from operator import getitem
from typing import Any

from fastexp.support.trees import map_leaves

FOLLOWS_IMPL = "${impl}"
COMPONENTS = ("dataset", "model", "sampler", "loss", "optimizer", "task")
MACHINE_KEYS = tuple(f"trainer.{key}" for key in ("threads", "workers", "ranks", "accumulate", "device", "isolate"))
"""They change a run's speed, and at most its rounding, dropout and batch statistics."""
RECORDING_KEYS = tuple(
    f"trainer.{key}" for key in ("checkpoint_every", "checkpoint_minutes", "mirror", "save_frozen", "profile_steps")
)
PLACE_KEYS = ("cache_dir", "cache_gb", "cluster", "overwrite")
"""They say where data is kept and prepared, and do not change it."""
COMPILE_KEY, COMPILED_MODEL = "trainer.compile", "model.compile"
"""A config key that is swept like `impl`, and the name of its pair in reports: the eager and the compiled model."""
SHARD_KEY, SHARDING = "trainer.shard", "sharding"
"""The same for the unsharded and the sharded run."""
SWITCHES = {COMPILED_MODEL: COMPILE_KEY, SHARDING: SHARD_KEY}


def is_data_path(key: str, value: object = None) -> bool:
    """Return whether it is `dataset.path`, `dataset.store` or any `dataset.*_path` that is no switch or rate."""
    is_named_so = key in ("dataset.path", "dataset.store") or (key.startswith("dataset.") and key.endswith("_path"))
    return is_named_so and not isinstance(value, bool | float)


def flatten(node: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in node.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def named_targets(config: Mapping[str, Any]) -> list[str]:
    """Return the classes and functions that the config names. A `_target_` of null names none."""
    return [value for key, value in flatten(config).items() if key.endswith("._target_") and isinstance(value, str)]


def has_key(config: Mapping[str, Any], key: str) -> bool:
    return any(f"{other}.".startswith(f"{key}.") for other in flatten(config))


def get_key(config: Mapping[str, Any], key: str) -> Any:
    """Return the value or the node at a dotted key, or None."""
    node: Any = config
    for name in key.split("."):
        node = node.get(name) if isinstance(node, Mapping) else None
    return node


def set_key(config: dict[str, Any], key: str, value: Any) -> None:
    *parents, name = key.split(".")
    reduce(getitem, parents, config)[name] = value


def find_pairs(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `impl` of each part that has one, by the part's key: "loss", say, or "dataset.features"."""
    flat = flatten({group: config[group] for group in COMPONENTS if group in config})
    return {key.removesuffix(".impl"): value for key, value in flat.items() if key.endswith(".impl")}


def differing(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Return both values of each key in which two flat configs differ. A key that one lacks counts as null."""
    keys = (
        key for key in {**first, **second} if (a := first.get(key)) != (b := second.get(key)) and repr(a) != repr(b)
    )
    return {key: (first.get(key, "unset"), second.get(key, "unset")) for key in keys}


def comparable_text(flat: Mapping[str, Any]) -> str:
    """Return a key that is equal for two flat configs in which `differing` finds nothing."""
    plain = map_leaves(int, lambda n: float(n) if abs(n) < 2**53 else n, dict(flat))
    return repr(sorted((key, value) for key, value in plain.items() if value is not None))


def quoted(value: object) -> str:
    """Quote it as the value of a Hydra override, whatever characters it has."""
    return "'" + str(value).replace("'", r"\'") + "'"


def escaped(tree: Any) -> Any:
    """Keep OmegaConf from resolving, a second time, a value that holds "${"."""
    return map_leaves(str, lambda text: re.sub(r"(\\*)\$\{", r"\1\1\\${", text), tree)


def resolved(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Return a saved config's values. Only `${impl}` is resolved, since `${oc.env:KEY}` could leak a secret."""

    def resolve(text: str) -> Any:
        if text == FOLLOWS_IMPL:
            return saved.get("impl")
        return re.sub(r"(\\*)\$\{", lambda found: found[1][: len(found[1]) // 2] + "${", text)

    return {key: map_leaves(str, resolve, value) for key, value in saved.items()}


def with_links(values: Any, written: Any) -> Any:
    """Undo `resolved`: return the values, escaped, with `${impl}` wherever `written` has it."""
    if isinstance(values, Mapping):
        written = written if isinstance(written, Mapping) else {}
        return {key: with_links(value, written.get(key)) for key, value in values.items()}
    return FOLLOWS_IMPL if written == FOLLOWS_IMPL else escaped(values)
