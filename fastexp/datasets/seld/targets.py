"""From events to what the losses compare with."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from fastexp.metrics.seld.events import Events

Collisions = Literal["longest", "last"]
"""Which of a class's sources a single track follows: that with the most rows in its file, or that of the last row."""
FRAME, CLASS, SOURCE, SLOT, IS_LONGEST, IS_LAST = range(6)
FIRST_SLOTS = np.array([-1, 0, 1, 3])
"""By the number of sources."""


def event_table(events: Events) -> NDArray[np.int32]:
    """A row for each of one file's events, with the columns above. A fourth source of a class has the slot -1."""
    cells = events.frames * (events.classes.max(initial=0) + 1) + events.classes
    _, of_source, source_rows = np.unique(events.sources, return_inverse=True, return_counts=True)
    places, sizes = _places_in_cells(cells)
    places_by_length, _ = _places_in_cells(cells, events.sources, source_rows[of_source])
    slots = np.where(places < 3, FIRST_SLOTS[sizes.clip(max=3)] + places, -1)
    columns = (events.frames, events.classes, events.sources, slots, places_by_length == sizes - 1, places == sizes - 1)
    return np.stack(columns, 1).astype(np.int32)


def write_targets(
    table: NDArray[np.int32],
    directions: NDArray[np.float64],
    collisions: Collisions,
    tracks: NDArray[np.float32],
    single: NDArray[np.float32],
) -> None:
    """Into zeros of (frames, 6, 4, C), for ADPIT, and of (frames, 4, C). The four are active, x, y and z."""
    values = np.concatenate([np.ones((len(table), 1)), directions], 1)
    slotted, followed = table[:, SLOT] >= 0, table[:, IS_LONGEST if collisions == "longest" else IS_LAST] > 0
    tracks[table[slotted, FRAME], table[slotted, SLOT], :, table[slotted, CLASS]] = values[slotted]
    single[table[followed, FRAME], :, table[followed, CLASS]] = values[followed]


def _places_in_cells(cells: NDArray[np.int64], *keys: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Each row's place among those of its cell, by the last key first and else as they come; and how many those are."""
    order = np.lexsort((*keys, cells))
    starts, ends = (np.searchsorted(cells[order], cells, side) for side in ("left", "right"))
    return np.argsort(order) - starts, ends - starts
