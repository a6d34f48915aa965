"""pandas, Polars and Arrow tables as dicts of columns. They are known by their methods, so none is imported."""

from collections import Counter
from typing import Any

import numpy as np

KINDS = {
    "pandas": ("DataFrame", "Series"),
    "polars": ("DataFrame", "Series"),
    "pyarrow": ("Table", "RecordBatch", "Array", "ChunkedArray"),
}
LARGEST_EXACT_FLOAT = 2**53


class _Part(str):
    """A key that is no column's name. A path shows it as output[<index>]."""

    def __repr__(self) -> str:
        return str(self)


NAMES, INDEX, VALUES = _Part("<column names>"), _Part("<index>"), _Part("<values>")
INDEX_NAMES, NANS = _Part("<index names>"), _Part("<NaN that is not null>")


def library_of(value: Any) -> str | None:
    """The library of a table or of a column, and None for anything else."""
    for base in type(value).__mro__:
        if base.__name__ in KINDS.get(library := base.__module__.partition(".")[0], ()):
            return library
    return None


def as_columns(table: Any) -> Any:
    """The names in their order, the index unless it just counts the rows, and each column. A lone column is itself."""
    library = library_of(table)
    index = _index(table.index) if library == "pandas" else {}
    if not hasattr(table, "columns"):
        return {**index, VALUES: _column(table)} if index else _column(table)
    if library == "pandas":
        named = list(table.items())
    elif library == "polars":
        named = [(column.name, column) for column in table.get_columns()]
    else:
        named = list(zip(table.column_names, table.columns, strict=True))
    parts, seen = {NAMES: _objects([name for name, _ in named]), **index}, Counter[Any]()
    for name, column in named:
        seen[name] += 1
        parts[name if seen[name] == 1 else _Part(f"<{name!r}, number {seen[name]}>")] = _column(column)
    return parts


def _index(index: Any) -> dict[Any, Any]:
    if index.names == [None] and index.dtype.kind in "iu" and np.array_equal(index, np.arange(len(index))):
        return {}
    levels = [_column(index.get_level_values(k).to_series()) for k in range(index.nlevels)]
    return {INDEX: levels if index.nlevels > 1 else levels[0], INDEX_NAMES: _objects(index.names)}


def _column(column: Any) -> Any:
    """Numbers have NaN where one is missing, as in pandas. Other values are objects, with None."""
    library = library_of(column)
    missing = np.asarray(column.isna() if library == "pandas" else column.is_null(), bool)
    rest = getattr(column, {"pandas": "dropna", "polars": "drop_nulls", "pyarrow": "drop_null"}[library or ""])()
    present = np.asarray(rest)
    if present.dtype.kind not in "biuf" or present.ndim > 1 or (missing.any() and not _fit_floats(present)):
        cells = _objects([None] * len(missing))
        cells[~missing] = _objects(rest.to_pylist() if library == "pyarrow" else rest.to_list())
        return list(cells) if any(isinstance(cell, list | dict | np.ndarray) for cell in cells) else cells
    if not missing.any():
        values = present.copy()
    else:
        values = np.full(len(missing), np.nan, present.dtype if present.dtype.kind == "f" else np.float64)
        values[~missing] = present
    if present.dtype.kind == "f" and np.isnan(present).any():
        return {VALUES: values, NANS: np.isnan(values) & ~missing}
    return values


def _fit_floats(numbers: Any) -> bool:
    return bool(numbers.dtype.kind == "f" or np.abs(numbers.astype(np.float64)).max(initial=0) < LARGEST_EXACT_FLOAT)


def _objects(values: list[Any]) -> Any:
    return np.fromiter(values, object, len(values))
