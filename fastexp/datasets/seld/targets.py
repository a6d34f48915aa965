"""Converting events into the target arrays of the losses."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from fastexp.metrics.seld.events import Events

Collisions = Literal["longest", "last"]
"""Which overlapping source of a class is the single target: the one with the most rows in its file, or the last."""
FRAME, CLASS, SOURCE, SLOT, IS_LONGEST, IS_LAST = range(6)
FIRST_SLOTS = np.array([-1, 0, 1, 3])
"""The first ADPIT slot of a class in a frame, indexed by its number of active sources."""


def event_table(events: Events) -> NDArray[np.int32]:
    """Return a row for each event, with the columns FRAME to IS_LAST. A fourth source of a class gets slot -1."""
    cells = events.frames * (events.classes.max(initial=0) + 1) + events.classes
    _, of_source, source_rows = np.unique(events.sources, return_inverse=True, return_counts=True)
    places, sizes = _places_in_cells(cells)
    places_by_length, _ = _places_in_cells(cells, events.sources, source_rows[of_source])
    slots = np.where(places < 3, FIRST_SLOTS[sizes.clip(max=3)] + places, -1)
    columns = (events.frames, events.classes, events.sources, slots, places_by_length == sizes - 1, places == sizes - 1)
    return np.stack(columns, 1).astype(np.int32)


def write_targets(
    table: NDArray[np.int32],
    positions: NDArray[np.float64],
    collisions: Collisions,
    tracks: NDArray[np.float32],
    single: NDArray[np.float32],
) -> None:
    """Fill the zeroed `tracks` (frames, 6, 1 + A, C) and `single` (frames, 1 + A, C) with 1 and the A positions."""
    values = np.concatenate([np.ones((len(table), 1)), positions], 1)
    slotted, followed = table[:, SLOT] >= 0, table[:, IS_LONGEST if collisions == "longest" else IS_LAST] > 0
    tracks[table[slotted, FRAME], table[slotted, SLOT], :, table[slotted, CLASS]] = values[slotted]
    single[table[followed, FRAME], :, table[followed, CLASS]] = values[followed]


def _places_in_cells(cells: NDArray[np.int64], *keys: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return each row's rank in its cell, by the last key first and then by row order; and its cell's size."""
    order = np.lexsort((*keys, cells))
    starts, ends = (np.searchsorted(cells[order], cells, side) for side in ("left", "right"))
    return np.argsort(order) - starts, ends - starts
