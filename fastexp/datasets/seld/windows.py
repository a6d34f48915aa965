"""Where the windows of a recording lie, in label frames."""

import numpy as np
from numpy.typing import NDArray


def window_starts(n_frames: int, length: int, hop: int) -> NDArray[np.int64]:
    """Every `hop` frames, and one more that ends with the recording. A short recording has one, which is padded."""
    last = max(n_frames - length, 0)
    return np.append(np.arange(0, last, hop), last)


def new_frames(start: int, length: int, n_frames: int) -> tuple[int, int]:
    """For windows laid end to end: the range of this one's own frames that none before it has covered."""
    return -start % length, min(length, n_frames)
