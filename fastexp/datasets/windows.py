"""Where the windows of a recording lie, in label frames."""

import numpy as np
from numpy.typing import NDArray


def window_starts(n_frames: int, length: int, hop: int) -> NDArray[np.int64]:
    """A start every `hop` frames, plus a last window aligned with the end. A short recording has one window."""
    last = max(n_frames - length, 0)
    return np.append(np.arange(0, last, hop), last)


def new_frames(start: int, length: int, n_frames: int) -> tuple[int, int]:
    """The range of an evaluation window's frames, counted from `start`, that no earlier window has covered."""
    return -start % length, min(length, n_frames)
