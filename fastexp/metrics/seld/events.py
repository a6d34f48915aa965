"""Sound events with directions, and DCASE's CSV files of them."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from fastexp.formats.tables import Row, Table, column_name, read_table
from fastexp.support.errors import InputError, check_choice, listing
from fastexp.support.files import atomic_write
from fastexp.support.terminal import log

Coordinates = Literal["auto", "polar", "cartesian"]
FRAMES_PER_S = 10
MAX_FRAME = 24 * 3600 * FRAMES_PER_S
POLAR, CARTESIAN = ("azimuth", "elevation"), ("x", "y", "z")
LAYOUTS = {
    4: ("frame", "class", *POLAR),
    5: ("frame", "class", "source", *POLAR),
    6: ("frame", "class", "source", *POLAR, "distance"),
    7: ("frame", "class", "source", *CARTESIAN, "distance"),
}
WITHOUT_SOURCE = ("frame", "class", *POLAR, "distance")
STEREO = ("frame", "class", "source", "azimuth", "distance", "onscreen")
"""DCASE 2025's columns, which its files name in a header."""
ALIASES = {
    "az": "azimuth",
    "azi": "azimuth",
    "el": "elevation",
    "ele": "elevation",
    "dist": "distance",
    "track": "source",
}


class Events(NamedTuple):
    """A row for each source that is active in a frame of 100 ms."""

    frames: NDArray[np.int64]
    classes: NDArray[np.int64]
    sources: NDArray[np.int64]
    directions: NDArray[np.float64]
    """(rows, 3) unit vectors: x to the front, y to the left, z up."""
    distances: NDArray[np.float64]
    """In metres, or NaN."""
    onscreen: NDArray[np.float64]
    """1 for a source in the camera's view, 0 for one outside it, or NaN."""

    @classmethod
    def of(
        cls,
        frames: Any,
        classes: Any,
        directions: Any,
        sources: Any = 0,
        distances: Any = math.nan,
        onscreen: Any = math.nan,
    ) -> "Events":
        frames, classes, sources = (
            np.broadcast_to(x, len(frames)).astype(np.int64) for x in (frames, classes, sources)
        )
        vectors = np.asarray(directions, np.float64).reshape(-1, 3)
        units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-30)
        distances, onscreen = (np.broadcast_to(x, len(frames)).astype(np.float64) for x in (distances, onscreen))
        return cls(frames, classes, sources, units, distances, onscreen)

    @classmethod
    def joined(cls, parts: "list[Events]") -> "Events":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def take(self, rows: Any) -> "Events":
        return Events(*(column[rows] for column in self))

    def folded(self) -> "Events":
        """As stereo hears them: in the horizontal plane, and with those behind mirrored to the front."""
        x, y, _ = self.directions.T
        return self._replace(directions=to_vectors(np.degrees(np.arctan2(y, np.abs(x))), 0 * x))

    def angles(self) -> NDArray[np.float64]:
        """(rows, 2) degrees of azimuth and elevation."""
        x, y, z = self.directions.T
        return np.stack([np.degrees(np.arctan2(y, x)), np.degrees(np.arctan2(z, np.hypot(x, y)))], 1)


def to_vectors(azimuths: Any, elevations: Any) -> NDArray[np.float64]:
    """Convert angles in degrees to (..., 3) unit vectors."""
    azimuths, elevations = np.radians(azimuths), np.radians(elevations)
    return np.stack(
        [np.cos(azimuths) * np.cos(elevations), np.sin(azimuths) * np.cos(elevations), np.sin(elevations)], -1
    )


def write_events(path: Path, events: Events, layout: Sequence[str] = LAYOUTS[5]) -> None:
    """Write DCASE's CSV with those columns: in whole degrees and cm if it is polar, and in metres if it is Cartesian.

    Azimuths run from -180 to 179. A distance or an on-screen flag that is not known is written as 0.
    """
    is_stereo, is_polar = tuple(layout) == STEREO, "azimuth" in layout
    azimuths, elevations = (events.folded() if is_stereo else events).angles().round().T
    distances, onscreen = np.nan_to_num([events.distances, events.onscreen])
    columns = {"frame": events.frames, "class": events.classes, "source": events.sources, "onscreen": onscreen}
    columns |= {"azimuth": (azimuths + 180) % 360 - 180, "elevation": elevations}
    columns |= dict(zip(CARTESIAN, events.directions.T, strict=True))
    columns["distance"] = (100 * distances).round() if is_polar else distances
    formats = ["%d" if is_polar or name in LAYOUTS[5] else "%.6f" for name in layout]
    rows, header = np.stack([columns[name] for name in layout], 1), ",".join(layout) if is_stereo else ""
    with atomic_write(path) as file:
        np.savetxt(file, rows, formats, ",", header=header, comments="")


def read_events(
    path: Path,
    n_classes: int,
    coordinates: Coordinates = "auto",
    key_prefix: str = "",
    *,
    stereo: bool = False,
    on_ambiguous: Callable[[Path], object] | None = None,
) -> Events:
    """Read a label file, stably sorted by frame. `key_prefix` goes before the config keys that errors name.

    With `stereo`, it is DCASE 2025's. Five columns that could be either layout go to `on_ambiguous`, or are warned of.
    """
    check_choice("coordinates", coordinates, get_args(Coordinates))
    table = read_table(path)
    names, rows = _header(path, table, key_prefix, stereo=stereo)
    if not rows:
        return Events.of([], [], [])
    values = _numbers(path, table, rows, len(names or rows[0].cells))
    if not names and values.shape[1] == 6 and _is_cartesian(path, values[:, 3:], coordinates, key_prefix):
        names = LAYOUTS[7][:6]
    columns = dict(zip(names or LAYOUTS[values.shape[1]], values.T, strict=True))

    def refuse(name: str, bad: Any, rule: str) -> None:
        if bad.any():
            row = bad.argmax()
            raise InputError(f"{path}, line {rows[row].line}: the {name} is {columns[name][row]:g}, but {rule}.")

    if not names and values.shape[1] == 5:
        _check_five_columns(path, values, coordinates, key_prefix, on_ambiguous)
    for name in filter(columns.__contains__, ("frame", "class", "source")):
        column = columns[name]
        refuse(name, (column % 1 != 0) | (column < 0) | (column >= 2**31), "it must be a whole number from 0")
    refuse("frame", columns["frame"] > MAX_FRAME, f"the limit is {MAX_FRAME:,} frames of 100 ms")
    rule = f"there are {n_classes} classes, numbered from 0. Fix it, or set {key_prefix}n_classes"
    refuse("class", columns["class"] >= n_classes, rule)
    if "x" in columns:
        directions, unit_m = np.stack([columns[axis] for axis in CARTESIAN], 1), 1.0
        refuse("x", ~directions.any(1), "so are y and z, which is no direction")
    else:
        refuse("azimuth", np.abs(columns["azimuth"]) > 360, "it must be degrees from -180 to 180, or from 0 to 360")
        columns.setdefault("elevation", 0 * columns["azimuth"])
        refuse("elevation", np.abs(columns["elevation"]) > 90, "it must be degrees from -90 to 90")
        angles = np.abs([columns[name] for name in POLAR])
        in_radian_range = (angles.max(1) <= (2 * np.pi + 0.01, np.pi / 2 + 0.01)).all()
        if in_radian_range and (angles % 1).any() and coordinates != "polar":
            raise InputError(
                f"{path}: its angles look like radians. If they are degrees, set {key_prefix}coordinates=polar."
            )
        directions, unit_m = to_vectors(columns["azimuth"], columns["elevation"]), 0.01
    if "distance" in columns:
        refuse("distance", columns["distance"] < 0, "it cannot be negative")
    if "onscreen" in columns:
        refuse("onscreen", ~np.isin(columns["onscreen"], (0, 1)), "it must be 0 or 1")
    extras = columns.get("source", 0), columns.get("distance", math.nan) * unit_m, columns.get("onscreen", math.nan)
    events = Events.of(columns["frame"], columns["class"], directions, *extras)
    return events.take(np.argsort(events.frames, kind="stable"))


def describe_ambiguous(names: Sequence[str], key_prefix: str) -> str:
    return (
        f"Five columns are ambiguous in {listing(names)}. They are read as {','.join(LAYOUTS[5])}, but could be "
        f"{','.join(WITHOUT_SOURCE)}. A header says which; {key_prefix}coordinates=polar confirms the first."
    )


def _check_five_columns(
    path: Path,
    values: NDArray[np.float64],
    coordinates: Coordinates,
    key_prefix: str,
    on_ambiguous: Callable[[Path], object] | None,
) -> None:
    third, fourth, fifth = values[:, 2:].T
    could_lack_source = (np.abs(third) <= 360).all() and (np.abs(fourth) <= 90).all() and (fifth > 0).all()
    if third.min() < 0 or (could_lack_source and fifth.max() > 90):
        problem = "its third column cannot be a source"
        if third.min() >= 0:
            problem = f"in row {fifth.argmax() + 1}, the elevation is {fifth.max():g}, but it cannot exceed 90 degrees"
        raise InputError(f"{path}: {problem}. For other columns, give a header, such as {','.join(WITHOUT_SOURCE)}.")
    if could_lack_source and coordinates == "auto":
        if on_ambiguous:
            on_ambiguous(path)
        else:
            log.warning(describe_ambiguous([str(path)], key_prefix))


def _header(path: Path, table: Table, key_prefix: str, *, stereo: bool) -> tuple[tuple[str, ...], list[Row]]:
    """Return the column names, if the file has a header, and the data rows. Title rows are skipped."""

    def is_text(row: Row) -> bool:
        return not any(cell.lstrip("+-.−")[:1].isdigit() and not cell[-1].isalpha() for cell in row.cells[:4])

    first = table.rows[0] if table.rows else None
    if first is not None and first.line == 1 and first.cells == list(map(str, range(len(first.cells)))):
        raise InputError(f"{path}, line 1 numbers the columns, as pandas does. Save it with header=False, index=False.")
    start = next((k for k, row in enumerate(table.rows) if not is_text(row)), len(table.rows))
    if not (headers := [row for row in table.rows[:start] if len(row.cells) >= 4]):
        if table.rows and start == len(table.rows):
            raise InputError(f"{path} holds text, but no row of numbers such as frame,class,source,azimuth,elevation.")
        if stereo and table.rows:  # Six bare columns are 2024's, with other meanings.
            raise InputError(f"{path} has no header, but stereo labels need one: {','.join(STEREO)}.")
        return (), table.rows[start:]
    plain = [column_name(cell) for cell in headers[-1].cells]
    for suffix in ("degrees", "deg", "index", "idx", "id"):
        plain = [name.removesuffix(suffix) for name in plain]
    names = tuple(ALIASES.get(name, name) for name in plain)
    is_stereo = set(names) - {"source", "onscreen"} == {"frame", "class", "azimuth", "distance"}
    is_spatial = set(names) - {"source", "distance"} in [{"frame", "class", *axes} for axes in (POLAR, CARTESIAN)]
    where = f"{path}, line {headers[-1].line}: the columns {listing(headers[-1].cells)}"
    if is_stereo and not stereo:
        raise InputError(
            f"{where} are of another format, DCASE 2025's. Set {key_prefix + 'year' if key_prefix else 'version'}=2025."
        )
    if not (is_stereo if stereo else is_spatial) or len(set(names)) < len(names):
        raise InputError(
            f"{where} are not known, or of another format, such as DCASE 2019's. Labels need a row per 100 ms frame: "
            f"{', '.join(STEREO if stereo else (*LAYOUTS[5], 'and perhaps distance'))}."
        )
    return names, [row for row in table.rows[start:] if row.cells != headers[-1].cells]


def _numbers(path: Path, table: Table, rows: list[Row], width: int) -> NDArray[np.float64]:
    if width not in LAYOUTS:
        raise InputError(f"{path}, line {rows[0].line} has {width} column(s), but labels have 4 to 7.")
    values = []
    for row in rows:
        if len(row.cells) != width:
            raise InputError(f"{path}, line {row.line} has {len(row.cells)} columns, but those above it have {width}.")
        for column, cell in enumerate(row.cells, 1):
            try:
                values.append(table.number(cell))
            except ValueError:
                values.append(math.nan)
            if not math.isfinite(values[-1]):
                raise InputError(f"{path}, line {row.line}, column {column}: {cell[:40]!r} is not a number.")
    return np.array(values).reshape(-1, width)


def _is_cartesian(path: Path, values: NDArray[np.float64], coordinates: Coordinates, key_prefix: str) -> bool:
    """Decide whether the last three of six columns are x, y and z, or azimuth, elevation and distance."""
    if coordinates != "auto":
        return coordinates == "cartesian"
    largest = np.abs(values).max()
    negatives = set(values[values[:, 2] < 0, 2].tolist())
    if negatives and not (negatives == {-1} and largest > 10):  # No distance is negative, but -1 may mean unknown.
        return True
    if not negatives and (largest > 10 or not values.any(1).all()):
        return False
    has_fractions = (values[:, :2] % 1 != 0).any()
    if largest <= 1.001 and has_fractions:
        return True
    raise InputError(
        f"{path}: its last three columns could be azimuth, elevation and distance, or x, y and z. "
        f"Set {key_prefix}coordinates to polar or cartesian."
    )
