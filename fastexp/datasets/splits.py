"""The splits, what users call them, and holding one out."""

import numpy as np

SPLITS = ("train", "val", "test")
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
HELD_OUT_SHARE = 0.1


def held_out(n_items: int, at_least: int) -> list[int]:
    """Which items validate where the data has no such split. No run's seed changes that."""
    chosen = np.random.default_rng(n_items).permutation(n_items)[: max(round(HELD_OUT_SHARE * n_items), at_least)]
    return sorted(chosen.tolist())
