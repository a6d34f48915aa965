"""The splits, what users call them, and holding one out."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from fastexp.formats.tables import column_name
from fastexp.support.errors import listing

SPLITS = ("train", "val", "test")
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
SPLIT_COLUMNS = ("split", "subset", "set", "partition", "splitname", "datasplit")
HELD_OUT_SHARE = 0.1


def split_named(name: str) -> str | None:
    """What a folder or a value such as "Test", "dev-train" or "val_set" means. DCASE's "dev" is all of its splits."""
    words = [word for word in re.split(r"[\W_]+", name.lower()) if word not in ("", "set", "data", "split", "files")]
    words = words[1:] if words[:1] == ["dev"] and words[1:] else words
    is_plain = len(words) == 1 or name.lower().startswith("dev-")
    return SPLIT_NAMES.get(words[0]) if words and is_plain else None


def unused_columns(names: Sequence[str]) -> list[str]:
    """Warnings, for a dataset that takes its splits from its files."""
    notes = [f"Columns that are not used: {listing(names, 100)}."] if names else []
    for name in names:
        if (plain := column_name(name)) in (*SPLIT_COLUMNS, "fold") or split_named(plain.removeprefix("is")):
            notes.append(
                f"The column {name} does not split the data, so rows that it holds out may be trained on. "
                "Save each split in a file of its own, named train, valid or test."
            )
    return notes


def n_held_out(n_items: int, at_least: int = 1, at_most: int | None = None) -> int:
    """How many items validate where the data has no such split."""
    return min(max(int(HELD_OUT_SHARE * n_items), at_least), at_most or n_items)


def held_out(n_items: int, at_least: int = 1, at_most: int | None = None) -> list[int]:
    """Which those are. No run's seed changes that, and with RandomState, no version of NumPy does."""
    chosen = np.random.RandomState(n_items % 2**32).permutation(n_items)[: n_held_out(n_items, at_least, at_most)]
    return sorted(chosen.tolist())


def rows_of(split: str, sizes: Mapping[str, int]) -> range:
    """In an array that holds the splits one after the other."""
    start = sum(sizes[earlier] for earlier in SPLITS[: SPLITS.index(split)])
    return range(start, start + sizes[split])
