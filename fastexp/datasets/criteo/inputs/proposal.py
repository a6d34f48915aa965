"""Proposing the keys `label`, `dense` and `categorical` for a table that is not in Criteo's layout."""

import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from fastexp.datasets.criteo.inputs.arrays import is_parquet, parquet_batches, parquet_schema
from fastexp.datasets.criteo.inputs.columns import LABEL_NAMES, OtherLayout
from fastexp.datasets.criteo.inputs.header import NUMBER, SAMPLE_ROWS, likely_header
from fastexp.formats.tables import column_name
from fastexp.support.errors import InputError, listing

BINARY = {"0", "1", "0.0", "1.0", "0,0", "1,0", "false", "true"}
MISSING = {"", "na", "nan", "null", "none"}
ROW_NUMBER_NAMES = ("", "id", "index", "row", "rowid", "unnamed0", "indexlevel0")
LABEL_LIKE = re.compile(r"click|label|target|conver|outcome")
DENSE_LIKE = re.compile(r"(i|int|dense|integerfeature)\d+")
ID_LIKE = re.compile(r"(c|cat|sparse|feat|categoricalfeature)\d+|.*(id|code|type|category)")
MIN_DISTINCT_COUNTS = 4
PLAIN_NAME = re.compile(r"(?!(null|true|false|inf|nan)$)[a-z_][\w.-]*", re.ASCII | re.IGNORECASE)


@contextmanager
def proposing_keys() -> Iterator[None]:
    """Add a proposal to any error that says that a table has another layout."""
    try:
        yield
    except OtherLayout as error:
        if not error.path.is_file() or not (table := sample_of(error.path)):
            raise
        raise InputError(f"{error}\n{_proposal(table)}") from None


def sample_of(path: Path) -> dict[str, list[str]]:
    """Return the first cells of each column, by its name. A file that is no table with a header has none."""
    if is_parquet(path):
        names, _, _ = parquet_schema(path)
        batch = next(parquet_batches(path, range(len(names)), SAMPLE_ROWS, in_parallel=False), {})
        return {name: list(map(str, batch[k].to_pylist())) if k in batch else [] for k, name in enumerate(names)}
    if (header := likely_header(path)) is None:
        return {}
    rows = [row for row in header.rows() if len(row) == len(header.names)]
    return {name: [row[k] for row in rows] for k, name in enumerate(header.names)}


def _proposal(table: dict[str, list[str]]) -> str:
    table = {name: [cell for cell in map(str.lower, cells) if cell not in MISSING] for name, cells in table.items()}
    binary = [name for name, cells in table.items() if cells and set(cells) <= BINARY]
    named = [name for name in table if name.lower() in LABEL_NAMES]
    label = next(iter(named + [name for name in binary if LABEL_LIKE.search(name.lower())] + binary), None)
    features = [name for name, cells in table.items() if name != label and not _numbers_rows(name, cells)]
    dense = [name for name in features if _is_amount(name, table[name])]
    keys = {
        "label": "NAME" if label is None else _quoted(label),
        "dense": _listed(dense),
        "categorical": _listed([name for name in features if name not in dense]),
    }
    line = " ".join(shlex.quote(f"dataset.{key}={value}") for key, value in keys.items())
    advice = "No column looks like a label of 0 or 1. " if label is None else ""
    return (
        f"Its columns are {listing(list(table), 200)}. {advice}To read it by name, add these keys. They are guessed "
        f"from the first rows, so check that the dense columns are amounts, and the others ids.\n  {line}"
    )


def _numbers_rows(name: str, cells: list[str]) -> bool:
    return not name or (column_name(name) in ROW_NUMBER_NAMES and name.isascii() and len(set(cells)) == len(cells))


def _is_amount(name: str, cells: list[str]) -> bool:
    """Fractions are amounts. So are integers that look like counts: many values, starting near zero."""
    if DENSE_LIKE.fullmatch(plain := column_name(name)):
        return all(map(NUMBER.fullmatch, cells))
    if not cells or not all(map(NUMBER.fullmatch, cells)):
        return False
    values = {float(cell.replace(",", ".")) for cell in cells}
    if not all(value.is_integer() for value in values):
        return True
    return not ID_LIKE.fullmatch(plain) and len(values) >= MIN_DISTINCT_COUNTS and min(values) <= 1


def _listed(names: Sequence[str]) -> str:
    return f"[{','.join(map(_quoted, names))}]"


def _quoted(name: str) -> str:
    """In Hydra's grammar of overrides."""
    return name if PLAIN_NAME.fullmatch(name) else '"{}"'.format(name.replace('"', r"\""))
