"""Id remapping, for `dataset=criteo` and for a program of your own."""

import json
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import DTypeLike, NDArray

from fastexp.features.ids.counting import Counts, Words, index_table, look_up, transpose
from fastexp.features.ids.interning import ABSENT, Interner
from fastexp.features.ids.strings import Strings, as_strings
from fastexp.support.errors import ArgumentError, InputError
from fastexp.support.files import atomic_write, check_format

FORMAT, METADATA_KEY = 1, b"fastexp.IdVocabulary"
UNKNOWN_INDEX, FIRST_INDEX = 1, 2


class IdVocabulary:
    """Maps raw categorical ids to the rows of embedding tables. Get one from `fit` or `load`.

    In each column, the kept ids have the indices 2, 3, … in order of first appearance. Rare and unseen ids have index
    1, and 0 is left free for padding. Ids are strings or integers of up to 64 bits, and 17 is the same id as "17".
    So are "17.0" and " 17", and "True" is "true". Text is compared in Unicode's form NFC. None, NaN and "" are one id,
    the missing one. An id that a spreadsheet has rounded, such as "1.0E+18", is refused.

    Args:
        ids: Each column's kept ids, in the order of their indices.
        names: The columns' names, if they have any.

    Attributes:
        names: As given, or None.
    """

    def __init__(self, ids: Sequence[Any], names: Sequence[str] | None = None) -> None:
        self.names = None if names is None else list(names)
        self._ids = [column if _is_uint32(column) else _strings(column, k) for k, column in enumerate(ids)]

    @classmethod
    def fit(cls, ids: Any, threshold: int | Sequence[int] = 1) -> Self:
        """Count the ids, in memory that grows only with the number of distinct ones.

        Args:
            ids: One batch, or an iterable of batches. A batch is an array, tensor or list of shape (N,) or
                (N, columns), a data frame, an Arrow table, or a dict of columns.
            threshold: How often an id must occur to be kept. One number, or one for each column.
        """
        names: list[str] | None = None
        interners: list[Interner] = []
        counts: list[Counts] = []
        for batch in [ids] if _is_batch(ids) else ids:
            if not interners:
                names, columns = _columns(batch)
                thresholds = _thresholds(threshold, len(columns))
                interners, counts = [Interner() for _ in columns], [Counts() for _ in columns]
            for k, (name, column) in enumerate(_matching(batch, names, len(interners)).items()):
                counts[k].add(interners[k].add_ids(_strings(column, name), f"Column {name}"))
        if not any(own.n_distinct for own in counts):
            raise InputError("There are no ids to fit on.")
        kept = [own.take_frequent(least)[0] for own, least in zip(counts, thresholds, strict=True)]
        return cls([interner.strings(codes) for interner, codes in zip(interners, kept, strict=True)], names)

    @property
    def table_sizes(self) -> list[int]:
        """The number of rows that each column's embedding table needs."""
        return [FIRST_INDEX + len(ids) for ids in self._ids]

    def transform(self, ids: Any, dtype: DTypeLike = np.int64) -> NDArray[Any]:
        """Return the indices of one batch, of shape (N,) or (N, columns) as the batch is.

        Args:
            ids: A batch, as for `fit`. If both it and the vocabulary have names, the columns are taken by name.
            dtype: That of the indices.
        """
        columns = _matching(ids, self.names, len(self._ids))
        by_column = np.empty((len(columns), len(next(iter(columns.values())))), np.uint32)
        for k, (name, column) in enumerate(columns.items()):
            self._look_up(k, column, name, by_column[k])
        indices = np.empty(by_column.shape[::-1], np.uint32)
        transpose(by_column, indices)
        is_vector = _names_of(ids) is None and _as_array(ids).ndim == 1
        return (indices[:, 0] if is_vector else indices).astype(dtype, copy=False)

    def _look_up(self, k: int, ids: Any, name: object = "", indices: Words | None = None) -> Words:
        """Return the indices of any number of column k's ids."""
        indices = np.empty(len(ids), np.uint32) if indices is None else indices
        if _is_uint32(ids) and _is_uint32(self._ids[k]):
            look_up(self._tables[k], ids, UNKNOWN_INDEX, indices)
        else:
            codes = self._interners[k].find_ids(_strings(ids, name), f"Column {name}")
            indices[:] = np.where(codes == ABSENT, UNKNOWN_INDEX, codes + FIRST_INDEX)
        return indices

    def save(self, path: str | Path) -> None:
        """Write a Parquet file to `path`, with the columns `column` (from 0), `raw_id` and `index`."""
        sizes = [len(ids) for ids in self._ids]
        columns = {
            "column": np.repeat(np.arange(len(sizes), dtype=np.int32), sizes),
            "raw_id": pa.chunked_array([_strings(ids, k).cast(pa.large_string()) for k, ids in enumerate(self._ids)]),
            "index": np.concatenate([FIRST_INDEX + np.arange(size) for size in sizes]),
        }
        about = json.dumps({"format": FORMAT, "names": self.names, "sizes": sizes})
        with atomic_write(Path(path)) as file:
            pq.write_table(pa.table(columns, metadata={METADATA_KEY: about}), file, write_page_checksum=True)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read the file that `save` wrote to `path`."""
        with Path(path).open("rb") as file:
            try:
                table = pq.ParquetFile(file, page_checksum_verification=True).read(["raw_id"])
                about = json.loads(table.schema.metadata[METADATA_KEY])
            except (pa.ArrowException, OSError, KeyError, TypeError, ValueError) as error:
                raise InputError(f"{path} is damaged, or was not written by IdVocabulary.save.") from error
        check_format(Path(path), about.get("format"), FORMAT)
        if len(table) != sum(about["sizes"]):
            raise InputError(f"{path} has been edited: it holds {len(table):,} ids, not {sum(about['sizes']):,}.")
        ends = np.cumsum(about["sizes"]).tolist()
        return cls([table["raw_id"][a:b] for a, b in zip([0, *ends], ends, strict=False)], about["names"])

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._ids, self.names)

    @cached_property
    def _tables(self) -> dict[int, Words]:
        """Columns of uint32, as Criteo's are, are looked up without becoming text."""
        return {k: index_table(ids, FIRST_INDEX) for k, ids in enumerate(self._ids) if _is_uint32(ids)}

    @cached_property
    def _interners(self) -> list[Interner]:
        interners = [Interner(_strings(ids, k)) for k, ids in enumerate(self._ids)]
        for k, (interner, ids) in enumerate(zip(interners, self._ids, strict=True)):
            if len(interner) < len(ids):
                raise InputError(f"Column {k} of the vocabulary holds an id twice.")
        return interners


def _is_uint32(column: Any) -> bool:
    return isinstance(column, np.ndarray) and column.dtype == np.uint32 and column.ndim == 1


def _thresholds(given: int | Sequence[int], n_columns: int) -> list[int]:
    values = list(given) if isinstance(given, Iterable) else [given] * n_columns
    if len(values) != n_columns or not all(isinstance(value, Integral) and value >= 0 for value in values):
        raise ArgumentError(f"threshold must be a whole number from 0, or {n_columns} of them; not {given}.")
    return values


def _is_batch(ids: Any) -> bool:
    # A list of arrays is several batches, and a list of anything else is one.
    if isinstance(ids, list | tuple):
        return not ids or not _has_rows(ids[0])
    return _has_rows(ids) or isinstance(ids, str | bytes | range)


def _has_rows(value: Any) -> bool:
    return isinstance(value, Mapping | pa.Array | pa.ChunkedArray) or bool(getattr(value, "shape", ()))


def _names_of(batch: Any) -> list[Any] | None:
    if isinstance(batch, Mapping):
        return list(batch)
    names = getattr(batch, "column_names", getattr(batch, "columns", None))  # Arrow's, then pandas' and Polars'.
    return None if names is None else list(names)


def _columns(batch: Any) -> tuple[list[str] | None, list[Any]]:
    if (names := _names_of(batch)) is not None:
        if len(set(map(str, names))) < len(names):
            raise InputError(f"The batch's columns must have distinct names, not {', '.join(map(str, names))}.")
        return list(map(str, names)), [batch[name] for name in names]
    array = _as_array(batch)
    if array.ndim not in (1, 2):
        raise InputError(f"A batch of ids must have the shape (N,) or (N, columns), not {array.shape}.")
    return None, [batch] if array.ndim == 1 else list(array.T)


def _matching(batch: Any, names: list[str] | None, n_columns: int) -> dict[str, Any]:
    """Return the batch's columns in the vocabulary's order, by their names or numbers, as uint32 or as strings."""
    own_names, columns = _columns(batch)
    found = dict(zip(own_names or map(str, range(len(columns))), columns, strict=True))
    if names is not None and own_names is not None:
        if absent := [name for name in names if name not in found]:
            raise InputError(f"The batch has no column {absent[0]}. It has {', '.join(own_names)}.")
        found = {name: found[name] for name in names}
    if len(found) != n_columns:
        raise InputError(f"The batch has {len(found)} column(s), but the vocabulary has {n_columns}.")
    found = {name: column if _is_uint32(column) else _strings(column, name) for name, column in found.items()}
    if len(set(map(len, found.values()))) > 1:
        raise InputError(f"The batch's columns differ in length: {list(map(len, found.values()))}.")
    return found


def _as_array(values: Any) -> NDArray[Any]:
    # A list stays Python's objects, since NumPy would round large integers to floats, or turn NaN into "nan".
    if hasattr(values, "cpu"):
        values = values.cpu()
    return np.asarray(values, object if isinstance(values, list | tuple) else None)


def _strings(column: Any, name: object) -> Strings:
    """Never a dictionary array, whose order is not that of first appearance."""
    if hasattr(column, "to_arrow"):  # Polars
        column = column.to_arrow()
    if not isinstance(column, pa.Array | pa.ChunkedArray):
        values = column if hasattr(column, "iloc") else _as_array(column)  # pandas' nullable integers stay exact.
        if values.ndim != 1:
            raise InputError(f"Column {name} must have the shape (N,), not {values.shape}. One id needs a list too.")
        try:
            column = pa.array(values, from_pandas=True)
        except (pa.ArrowException, OverflowError):  # Integers beyond int64, or among strings.
            column = _from_objects(values, name)
    strings = as_strings(column, f"Column {name}")
    return strings.dictionary_decode() if pa.types.is_dictionary(strings.type) else strings


def _from_objects(values: Iterable[Any], name: object) -> Any:
    try:
        return pa.array([str(x) if isinstance(x, Integral) else x for x in values], pa.string(), from_pandas=True)
    except pa.ArrowException as error:
        raise InputError(f"Column {name}: ids must be strings or integers ({error}).") from error
