"""Reading Parquet files and torchrec's npy triplets (labels, dense, sparse)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastexp.datasets.criteo.inputs.columns import STANDARD_NAMES, roles_of
from fastexp.datasets.criteo.inputs.text import bad_row
from fastexp.datasets.criteo.rows import (
    FIRST_DENSE,
    FIRST_ID,
    LABEL,
    MAX_DENSE,
    MISSING_DENSE,
    N_DENSE,
    N_FIELDS,
    N_IDS,
    NO_LABEL,
    Leniency,
    RawRows,
    Tally,
)
from fastexp.support.errors import InputError

BLOCK_ROWS = 1 << 14
MAX_LOG = 64
DICTIONARY_BYTES = 2
"""A column that takes fewer bytes a value has few distinct ones, and is quicker to read as a dictionary."""
NUMERIC_TYPES = ("int", "uint", "halffloat", "float", "double", "decimal", "bool", "null")
PARQUET_MAGIC, NPY_MAGIC = b"PAR1", b"\x93NUMPY"

HEX_VALUES = np.full(256, np.inf)
HEX_VALUES[list(b"0123456789abcdefABCDEF")] = [*range(16), *range(10, 16)]

Table = NDArray[np.float64]
"""(N_FIELDS, rows). float64 holds every valid value exactly. NaN marks a missing value, and infinity an invalid one."""


@dataclass(frozen=True)
class ArrayLayout:
    roles: tuple[int, ...]
    names: tuple[str, ...]
    transformed: bool
    n_rows: int


def read_arrays(paths: Sequence[Path], layout: ArrayLayout, leniency: Leniency, tally: Tally) -> Iterator[RawRows]:
    """Yield validated blocks of rows from one Parquet file or one npy triplet."""
    start = 0
    for table in _parquet_tables(paths[0], layout) if len(paths) == 1 else _npy_tables(paths):
        yield from checked_rows(table, start, paths, layout, leniency, tally)
        start += table.shape[1]


def checked_rows(
    table: Table, start: int, paths: Sequence[Path], layout: ArrayLayout, leniency: Leniency, tally: Tally
) -> Iterator[RawRows]:
    """Yield the good rows, if any, of a block that has `start` rows before it."""
    if LABEL not in layout.roles or leniency.empty_label_is_zero:
        table[LABEL, np.isnan(table[LABEL]) | (LABEL not in layout.roles)] = 0
    bad = _find_bad(table, layout.transformed)
    if (bad_rows := bad.any(0)).any():
        row, role = np.argwhere(bad.T)[0]
        place = layout.roles.index(role)
        where = f"row {start + row + 1}, column {place + 1} ({layout.names[place]})"
        description = f"{where}: {_fault(role, table[role, row])}"
        if not leniency.skip_bad_rows:
            file = 0 if len(paths) == 1 else int(role >= FIRST_DENSE) + int(role >= FIRST_ID)
            raise bad_row(paths[file], description, is_typical=not start and bool(bad_rows.mean() > 0.5))
        tally.bad += int(bad_rows.sum())
        tally.first_bad = tally.first_bad or description
    if (table := table[:, ~bad_rows]).size:
        tally.rows += table.shape[1]
        if not layout.transformed:
            tally.minimum = min(tally.minimum, int(np.nan_to_num(table[FIRST_DENSE:FIRST_ID]).min()))
        yield _to_rows(table, layout)


def _find_bad(table: Table, transformed: bool) -> NDArray[np.bool_]:
    dense, ids = table[FIRST_DENSE:FIRST_ID], table[FIRST_ID:]
    bad = np.empty(table.shape, bool)
    bad[LABEL] = (table[LABEL] != 0) & (table[LABEL] != 1)
    bad[FIRST_DENSE:FIRST_ID] = np.abs(dense) > MAX_DENSE
    if not transformed:
        bad[FIRST_DENSE:FIRST_ID] |= dense > np.floor(dense)
    bad[FIRST_ID:] = (ids < -(2**31)) | (ids >= 2**32) | (ids > np.floor(ids))
    return bad


def _fault(role: int, value: float) -> str:
    if role == LABEL:
        return "the label is empty" if np.isnan(value) else f"the label must be 0 or 1, not {value:g}"
    shown = f"{value:.17g}" if np.isfinite(value) else "the value"
    return f"{shown} is not a 32-bit id" if role >= FIRST_ID else f"{shown} is not finite, or not a 32-bit integer"


def _to_rows(table: Table, layout: ArrayLayout) -> RawRows:
    labels = table[LABEL] if LABEL in layout.roles else np.full(table.shape[1], NO_LABEL)
    dense, ids = table[FIRST_DENSE:FIRST_ID].T, table[FIRST_ID:]
    if not layout.transformed:
        dense = np.nan_to_num(dense, nan=MISSING_DENSE)
    missing = (np.isnan(ids) << np.arange(N_IDS, dtype=np.uint32)[:, None]).sum(0, dtype=np.uint32)
    return RawRows(
        labels.astype(np.int8),
        dense.astype(np.float32 if layout.transformed else np.int32, order="C"),
        np.nan_to_num(ids).astype(np.int64).astype(np.uint32, order="C"),  # Negative ids wrap around to uint32.
        missing,
    )


def is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(PARQUET_MAGIC)) == PARQUET_MAGIC


def parquet_schema(path: Path) -> tuple[tuple[str, ...], list[Any], int]:
    """Return the columns' names and types, and the number of rows."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path) as file:
            return tuple(file.schema_arrow.names), file.schema_arrow.types, file.metadata.num_rows
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path}: the Parquet file is cut short or damaged ({error}).") from error


def are_transformed(dense: NDArray[Any]) -> bool:
    """Guess from the first block: logarithms and normalised values have fractions, and are small."""
    return bool((dense > np.floor(dense)).any() and not (dense > MAX_LOG).any())


def sniff_parquet(path: Path) -> ArrayLayout | None:
    import pyarrow as pa

    names, kinds, n_rows = parquet_schema(path)
    if (roles := roles_of(names, path)) is None:
        return None
    layout = ArrayLayout(roles, names, False, n_rows)
    if all(
        pa.types.is_integer(kind) for kind, role in zip(kinds, roles, strict=True) if FIRST_DENSE <= role < FIRST_ID
    ):
        return layout
    dense = next(_parquet_tables(path, layout), np.empty((N_FIELDS, 0)))[FIRST_DENSE:FIRST_ID]
    return ArrayLayout(roles, names, are_transformed(dense), n_rows)


def parquet_batches(path: Path, roles: Sequence[int], n_rows: int, *, in_parallel: bool) -> Iterator[dict[int, Any]]:
    """Yield Arrow's arrays, by their roles."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        metadata = pq.read_metadata(path)
        chunks = map(metadata.row_group(0).column, range(metadata.num_columns)) if metadata.num_row_groups else ()
        few = [c.path_in_schema for c in chunks if c.total_uncompressed_size < DICTIONARY_BYTES * c.num_values]
        with pq.ParquetFile(
            path, metadata=metadata, read_dictionary=few, buffer_size=1 << 18, pre_buffer=False
        ) as file:
            wanted = {name: role for name, role in zip(file.schema_arrow.names, roles, strict=True) if role >= LABEL}
            for batch in file.iter_batches(n_rows, columns=list(wanted), use_threads=in_parallel):
                yield {role: batch[name] for name, role in wanted.items()}
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path}: the Parquet file is cut short or damaged ({error}).") from error


def table_of(columns: dict[int, Any], path: Path, layout: ArrayLayout) -> Table:
    import pyarrow as pa

    table = np.full((N_FIELDS, len(columns[FIRST_DENSE])), np.nan)
    for role, column in columns.items():
        where = f"{path}, column {layout.names[layout.roles.index(role)]}"
        try:
            table[role] = _as_floats(column, is_id=role >= FIRST_ID, where=where)
        except pa.ArrowException as error:
            raise InputError(f"{where}: it cannot be read ({error}).") from error
    return table


def _parquet_tables(path: Path, layout: ArrayLayout) -> Iterator[Table]:
    batches = parquet_batches(path, layout.roles, BLOCK_ROWS, in_parallel=False)
    return (table_of(columns, path, layout) for columns in batches)


def _as_floats(column: Any, *, is_id: bool, where: str) -> NDArray[np.float64]:
    import pyarrow as pa
    import pyarrow.compute as pc

    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    kind = str(column.type)
    if not kind.startswith(("string", "large_string", "binary", "large_binary")):
        if not kind.startswith(NUMERIC_TYPES):
            raise InputError(f"{where}: its type is {kind}, but it must hold plain numbers or text.")
        if is_id and column.type in (pa.float16(), pa.float32()):
            raise InputError(f"{where}: the ids are {column.type}, which has rounded them. Write them as integers.")
        return np.asarray(column.cast(pa.float64(), safe=False))

    text = pc.fill_null(column.cast(pa.large_string()), "")
    lengths = np.asarray(pc.binary_length(text))
    if is_id:
        fitting = pc.ascii_lpad(pc.if_else(pa.array(lengths <= 8), text, "?"), 8, "0").cast(pa.binary(8))
        digits = np.frombuffer(fitting.buffers()[1], np.uint8, 8 * len(fitting), 8 * fitting.offset).reshape(-1, 8)
        values = HEX_VALUES[digits] @ 16.0 ** np.arange(7, -1, -1)
    else:
        is_number = pc.match_substring_regex(text, r"^-?[0-9]+(\.[0-9]+)?$")
        values = np.asarray(pc.if_else(is_number, text, "inf").cast(pa.float64()))
    return np.where(lengths == 0, np.nan, values)


def sniff_npy(paths: Sequence[Path]) -> ArrayLayout:
    arrays = [_open_npy(path) for path in paths]
    labels = arrays[0]
    n_rows = len(labels) if labels.ndim else -1
    expected: list[tuple[list[tuple[int, ...]], str]] = [
        ([(n_rows, 1), (n_rows,)], "iuf"),
        ([(n_rows, N_DENSE)], "f"),
        ([(n_rows, N_IDS)], "iu"),
    ]
    for path, array, (shapes, kinds) in zip(paths, arrays, expected, strict=True):
        if array.shape not in shapes or array.dtype.kind not in kinds:
            raise InputError(
                f"{path} holds {array.dtype} {array.shape}, but it must hold "
                f"{'floats' if kinds == 'f' else 'integers'} of shape {shapes[0]}."
            )
    first = int(bool((labels[:BLOCK_ROWS] == NO_LABEL).all()))
    return ArrayLayout(tuple(range(first, N_FIELDS)), STANDARD_NAMES[first:], True, n_rows)


def _open_npy(path: Path) -> NDArray[Any]:
    try:
        array: NDArray[Any] = np.load(path, mmap_mode="r")
    except (ValueError, EOFError) as error:
        raise InputError(f"{path}: the npy file is cut short or damaged ({error}).") from error
    return array


def _npy_tables(paths: Sequence[Path]) -> Iterator[Table]:
    for start in range(0, len(_open_npy(paths[0])), BLOCK_ROWS):
        # Map the files again for each block, since pages that stay mapped count towards the process's memory.
        blocks = [_open_npy(path)[start : start + BLOCK_ROWS] for path in paths]
        table = np.concatenate([block.reshape(len(block), -1).T for block in blocks], dtype=np.float64)
        yield np.nan_to_num(table, copy=False, nan=np.inf, posinf=np.inf, neginf=np.inf)
