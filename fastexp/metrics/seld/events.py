"""Sound events with directions, and DCASE's CSV files of them."""

import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from fastexp.formats.tables import NUMBER, Table, column_name, has_decimal_commas, open_table
from fastexp.support.errors import InputError, check_choice, listing
from fastexp.support.files import atomic_write
from fastexp.support.terminal import log

FRAMES_PER_S = 10
POLAR, CARTESIAN = ("azimuth", "elevation"), ("x", "y", "z")
LAYOUTS = {
    4: ("frame", "class", *POLAR),
    5: ("frame", "class", "source", *POLAR),
    6: ("frame", "class", "source", *POLAR, "distance"),
    7: ("frame", "class", "source", *CARTESIAN, "distance"),
}
STEREO = ("frame", "class", "source", "azimuth", "distance", "onscreen")
"""DCASE 2025's columns, which its files name in a header."""
Coordinates = Literal["auto", "polar", "cartesian"]
DistanceUnit = Literal["m", "cm", "mm"]
METRES = {"m": 1.0, "cm": 0.01, "mm": 0.001}
LIKELY_DISTANCES_M = (0.2, 10)
MAX_FRAME, MAX_CLASSES = 24 * 3600 * FRAMES_PER_S, 1000
MOST_SOURCES = 9
"""A larger number in the third of five columns could be an azimuth."""
DCASE_NAME = re.compile(r"fold(\d+)_", re.IGNORECASE)
WITHOUT_SOURCE = ("frame", "class", *POLAR, "distance")
NAMES = {name: name for name in (*LAYOUTS[7], *POLAR, "onscreen")}
NAMES |= {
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
        """Return them as stereo hears them: in the horizontal plane, and with those behind mirrored to the front."""
        x, y, _ = self.directions.T
        return self._replace(directions=to_vectors(np.degrees(np.arctan2(y, np.abs(x))), 0 * x))

    def angles(self) -> NDArray[np.float64]:
        """Return (rows, 2) degrees of azimuth and elevation."""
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
    n_classes: int | None,
    coordinates: Coordinates = "auto",
    key_prefix: str = "",
    *,
    stereo: bool = False,
    distance_unit: DistanceUnit | None = None,
    checks_distances: bool = False,
    note: Callable[[str], object] = log.warning,
) -> Events:
    """Read a label file, stably sorted by frame. `key_prefix` goes before the config keys that errors name.

    With `stereo`, it is DCASE 2025's. With `checks_distances`, distances that suggest another unit are refused.
    `note` gets the warnings of a title or of unused columns.
    """
    check_choice("coordinates", coordinates, get_args(Coordinates))
    check_choice("distance_unit", distance_unit or "m", get_args(DistanceUnit))
    table = open_table(path, lambda cells: sum(map(bool, map(_meaning, cells))))
    table.check_size()
    places = _named_places(table, key_prefix, stereo=stereo) if any(table.names) else {}
    lines, values = _numbers(table, list(places.values()))
    for text in table.notes(places.values() or range(len(table.names))):
        note(text)
    if not lines:
        return Events.of([], [], [])
    if stereo and not places:  # Six bare columns are 2024's, with other meanings.
        raise InputError(f"{path} has no header, but stereo labels need one: {','.join(STEREO)}.")
    if distance_unit and len(values) == 6 and coordinates == "auto":
        coordinates = "polar"
    columns = dict(zip(places or _layout(table, values, coordinates, key_prefix), values, strict=True))

    def refuse(name: str, bad: Any, rule: str) -> None:
        if bad.any():
            row = bad.argmax()
            raise InputError(f"{path}, line {lines[row]}: the {name} is {columns[name][row]:g}, but {rule}.")

    for name in filter(columns.__contains__, ("frame", "class", "source")):
        column = columns[name]
        refuse(name, (column % 1 != 0) | (column < 0) | (column >= 2**31), "it must be a whole number from 0")
    refuse("frame", columns["frame"] > MAX_FRAME, f"the limit is {MAX_FRAME:,} frames of 100 ms")
    rule = f"there are {n_classes} classes, numbered from 0. Fix it, or set {key_prefix}n_classes"
    refuse(
        "class",
        columns["class"] >= (n_classes or MAX_CLASSES),
        rule if n_classes else f"the limit is {MAX_CLASSES - 1}",
    )
    if "x" in columns:
        directions = np.stack([columns[axis] for axis in CARTESIAN], 1)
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
        directions = to_vectors(columns["azimuth"], columns["elevation"])
    if "distance" in columns:
        refuse("distance", columns["distance"] < 0, "it cannot be negative")
        named = _unit_in(table.names[places["distance"]]) if places else None
        columns["distance"] *= METRES[named or distance_unit or ("m" if "x" in columns else "cm")]
        if checks_distances and not (named or distance_unit):
            _check_distances(path, columns["distance"], key_prefix)
    if "onscreen" in columns:
        refuse("onscreen", ~np.isin(columns["onscreen"], (0, 1)), "it must be 0 or 1")
    extras = columns.get("source", 0), columns.get("distance", math.nan), columns.get("onscreen", math.nan)
    events = Events.of(columns["frame"], columns["class"], directions, *extras)
    return events.take(np.argsort(events.frames, kind="stable"))


def _meaning(cell: str) -> str | None:
    """Return the name under which a header's cell is known."""
    name = re.sub(r"(degrees|deg|index|idx|id)$", "", column_name(cell))
    return "distance" if _unit_in(cell) else NAMES.get(name)


def _unit_in(cell: str) -> str | None:
    match = re.fullmatch(r"(?:distance|dist)(?:in)?(m|cm|mm)", column_name(cell))
    return match[1] if match else None


def _named_places(table: Table, key_prefix: str, *, stereo: bool) -> dict[str, int]:
    found = [(name, place) for place, name in enumerate(map(_meaning, table.names)) if name]
    places, where = dict(found), f"{table.path}: the columns {listing(table.names)}"
    is_stereo = places.keys() - {"source", "onscreen"} == {"frame", "class", "azimuth", "distance"}
    is_spatial = places.keys() - {"source", "distance"} in [{"frame", "class", *axes} for axes in (POLAR, CARTESIAN)]
    if is_stereo and not stereo:
        key = f"{key_prefix}year" if key_prefix else "version"
        raise InputError(f"{where} are of another format, DCASE 2025's. Set {key}=2025.")
    if not (is_stereo if stereo else is_spatial) or len(places) < len(found):
        raise InputError(
            f"{where} are not known, or of another format, such as DCASE 2019's. Labels need a row per 100 ms frame: "
            f"{', '.join(STEREO if stereo else (*LAYOUTS[5], 'and perhaps distance'))}."
        )
    return places


def _numbers(table: Table, places: list[int]) -> tuple[list[int], NDArray[np.float64]]:
    """Return each row's line, and the (columns, rows) values. Without `places`, read up to the last column in use."""
    from fastexp.formats.cells import as_numbers  # Importing the metrics should not load Arrow.

    wanted = places or list(range(table.has_index, len(table.names)))
    rows = list(table.rows(wanted)) if wanted else []
    if not rows:
        return [], np.zeros((0, 0))
    lines, columns = [line for line, _ in rows], list(zip(*(cells for _, cells in rows), strict=True))
    if not places and not any(map(NUMBER.fullmatch, rows[0][1])):
        raise InputError(
            f"{table.path}, line {lines[0]} is neither numbers nor a header such as {','.join(LAYOUTS[5])}."
        )
    while not places and len(columns) > 5 and not any(columns[-1]):  # Four that are left could be five.
        columns.pop()
    cells = [cell for column in columns for cell in column]
    values = as_numbers(cells, has_decimal_commas(table, cells[::-1][:100_000])).reshape(len(columns), -1)
    if not np.isfinite(values).all():
        row, k = np.argwhere(~np.isfinite(values.T))[0]
        raise InputError(
            f"{table.path}, line {lines[row]}, column {wanted[k] + 1}: {columns[k][row][:40]!r} is not a number."
        )
    return lines, values.copy()


def _layout(table: Table, values: NDArray[np.float64], coordinates: Coordinates, key_prefix: str) -> tuple[str, ...]:
    """Return the names of columns that have none. Refuse values that fit two layouts."""
    path, n_rows = table.path, values.shape[1]
    if table.header[:1] == ("0",):
        raise InputError(f"{path}, line 1 may be a row, or pandas' numbers for columns. Save it with header=False.")
    is_counting = any((values[0] == np.arange(first, first + n_rows)).all() for first in (0, 1))
    if len(values) > 4 and is_counting and (np.diff(values[1]) >= 0).all() and len(set(values[1])) > max(n_rows / 4, 4):
        raise InputError(
            f"{path}: its first column seems to number the rows. Save it with index=False, or add a header."
        )
    if len(values) not in LAYOUTS:
        raise InputError(f"{path} has {len(values)} column(s), but labels have 4 to 7.")
    if len(values) == 6 and _is_cartesian(path, values[3:].T, coordinates, key_prefix):
        return LAYOUTS[7][:6]
    if len(values) == 5:
        third, fourth, fifth = values[2:]
        may_lack_source = (np.abs(third) <= 360).all() and (np.abs(fourth) <= 90).all() and (fifth > 0).all()
        is_confirmed = coordinates == "polar" or third.max() <= MOST_SOURCES or DCASE_NAME.match(path.name)
        if third.min() < 0 or (may_lack_source and not is_confirmed):
            raise InputError(
                f"{path}: its five columns could be {','.join(WITHOUT_SOURCE)}. If so, give a header. If they "
                f"are {','.join(LAYOUTS[5])}, set {key_prefix}coordinates=polar."
            )
    return LAYOUTS[len(values)]


def _check_distances(path: Path, distances: NDArray[np.float64], key_prefix: str) -> None:
    nearest, farthest = LIKELY_DISTANCES_M
    if distances.any() and (distances.max() < nearest or np.median(distances) > farthest):
        raise InputError(
            f"{path}: its distances would be {distances.min():g} to {distances.max():g} m, read as cm beside an "
            f"azimuth or as metres beside x, y and z. Set {key_prefix}distance_unit to m, cm or mm."
        )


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
