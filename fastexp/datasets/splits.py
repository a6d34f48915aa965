"""The splits, what users call them, and holding one out."""

import re

import numpy as np

SPLITS = ("train", "val", "test")
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
HELD_OUT_SHARE = 0.1


def split_named(name: str) -> str | None:
    """What a folder or a value such as "Test", "dev-train" or "val_set" means. DCASE's "dev" is all of its splits."""
    words = [word for word in re.split(r"[\W_]+", name.lower()) if word not in ("", "set", "data", "split", "files")]
    words = words[1:] if words[:1] == ["dev"] and words[1:] else words
    is_plain = len(words) == 1 or name.lower().startswith("dev-")
    return SPLIT_NAMES.get(words[0]) if words and is_plain else None


def held_out(n_items: int, at_least: int) -> list[int]:
    """Which items validate where the data has no such split. No run's seed changes that."""
    chosen = np.random.default_rng(n_items).permutation(n_items)[: max(round(HELD_OUT_SHARE * n_items), at_least)]
    return sorted(chosen.tolist())
