"""Where the windows of a recording lie, in label frames, and reading one."""

import numpy as np
from numpy.typing import NDArray

from fastexp.storage.shards import WindowReader


def window_starts(n_frames: int, length: int, hop: int) -> NDArray[np.int64]:
    """Return a start every `hop` frames, plus a last window aligned with the end. A short recording has one window."""
    last = max(n_frames - length, 0)
    return np.append(np.arange(0, last, hop), last)


def new_frames(start: int, length: int, n_frames: int) -> tuple[int, int]:
    """Return the range of an evaluation window's frames, counted from `start`, that no earlier window has covered."""
    return -start % length, min(length, n_frames)


def read_floats(reader: WindowReader, start: int, out: NDArray[np.float32]) -> None:
    """Fill the (channels, frames, columns) `out` from frame `start` on, whatever the stored dtype."""
    if reader.dtype == out.dtype:
        reader.read_into(start, out)
    else:
        import torch  # NumPy widens float16 several times slower.

        reader.read_into(start, stored := np.empty(out.shape, reader.dtype))
        torch.from_numpy(out).copy_(torch.from_numpy(stored))
