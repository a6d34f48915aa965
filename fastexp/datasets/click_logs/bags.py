"""Reading columns that hold several ids: lists, separated cells, and MLPerf's multi-hot files."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fastexp.datasets.click_logs.settings import MAX_BAG, N_IDS, PADDING
from fastexp.features.ids.strings import as_strings
from fastexp.support.errors import InputError
from fastexp.support.urls import for_library

Bags = Any
"""An Arrow `large_list` of `large_string`, without nulls or empty strings."""
PRINTED_LIST = r"(?s)^\s*\[([^\[\]]*)\]\s*$"
QUOTED = r"""(?s)^(?:'(.*)'|"(.*)")$"""


def as_bags(column: Any, separator: str | None, where: str) -> Bags:
    """Return each cell's ids. An empty cell has none. `where` starts a message."""
    is_printed = np.zeros(len(column), bool)
    if pa.types.is_null(column.type):
        column = column.cast(pa.list_(pa.string()))
    elif "list<" not in str(column.type):
        if separator is None:
            raise InputError(f"{where} holds {column.type}, and no lists. Give its separator in dataset.multi_hot.")
        cells = as_strings(column, where).cast(pa.large_string())
        is_printed = np.asarray(pc.match_substring_regex(cells, PRINTED_LIST))  # As pandas and JSON write a list.
        cells = pc.replace_substring_regex(cells, PRINTED_LIST, r"\1") if is_printed.any() else cells
        column = pc.utf8_split_whitespace(cells) if separator == " " else pc.split_pattern(cells, separator)
    rows = np.repeat(np.arange(len(column)), pc.fill_null(pc.list_value_length(column), 0))
    ids = pc.utf8_trim_whitespace(as_strings(pc.list_flatten(column), where).cast(pa.large_string()))
    if is_printed.any():
        ids = _unquoted(ids, is_printed[rows], where)
    is_id = np.asarray(pc.binary_length(ids)) > 0
    lengths = np.bincount(rows[is_id], minlength=len(column))
    if lengths.max(initial=0) > MAX_BAG:
        raise InputError(f"{where} has {lengths.max():,} ids in one cell. The limit is {MAX_BAG:,}, so shorten it.")
    return pa.LargeListArray.from_arrays(np.append(0, lengths.cumsum()), ids.filter(is_id))


def _unquoted(ids: Any, is_printed: NDArray[np.bool_], where: str) -> Any:
    bare = pc.replace_substring_regex(ids, QUOTED, r"\1\2")
    is_broken = is_printed & np.asarray(pc.match_substring_regex(bare, r"""^['"]|['"]$|['"][, ]+['"]|^\.\.\.$"""))
    if is_broken.any():
        raise InputError(
            f"{where} holds printed lists, with the id {ids[is_broken.argmax()].as_py()[:40]}. The separator is "
            "another, an id holds it, or the list was shortened. Check dataset.multi_hot, or save the table as Parquet."
        )
    return pc.if_else(is_printed, bare, ids)


def bag_size(column: Any) -> int:
    """Return the slots that a block's column of ids needs."""
    if isinstance(column, np.ndarray):
        return column.shape[1] if column.ndim > 1 else 1
    return pc.max(column.value_lengths()).as_py() or 1 if isinstance(column, pa.LargeListArray) else 1


def padded(bags: Bags, values: NDArray[Any]) -> NDArray[np.uint32]:
    """Return (rows, slots), given a number for each of the flattened bags' ids."""
    is_filled = np.arange(bag_size(bags)) < np.asarray(bags.value_lengths())[:, None]
    slots = np.full(is_filled.shape, PADDING, np.uint32)
    slots[is_filled] = values
    return slots


def read_npz(path: Path, n_rows: int, block_rows: int) -> Iterator[list[Any]]:
    """Yield blocks of MLPerf's file, whose member k holds the bags of column k as an array of (rows, bag size)."""
    with _noticing_damage(path), for_library(path) as source, zipfile.ZipFile(source) as archive, ExitStack() as stack:
        names = [f"{k}.npy" for k in range(N_IDS)]
        if set(archive.namelist()) != set(names):
            raise InputError(f"{path} must hold the arrays 0 to {N_IDS - 1}, as MLPerf's multi-hot files do.")
        members = [stack.enter_context(archive.open(name)) for name in names]
        types = [_row_type(member, n_rows, path) for member in members]
        for start in range(0, n_rows, block_rows):
            n = min(block_rows, n_rows - start)
            arrays = (np.frombuffer(x.read(n * row.itemsize), row, n) for x, row in zip(members, types, strict=True))
            yield [pa.FixedSizeListArray.from_arrays(x.ravel().astype(np.int64), x.shape[1]) for x in arrays]


def _row_type(member: IO[bytes], n_rows: int, path: Path) -> np.dtype[Any]:
    np.lib.format.read_magic(member)
    shape, is_by_column, dtype = np.lib.format.read_array_header_1_0(member)
    if len(shape) != 2 or shape[0] != n_rows or not 0 < shape[1] <= MAX_BAG or dtype.kind not in "iu" or is_by_column:
        raise InputError(
            f"{path}: {member.name} holds {dtype} {shape}, but it must hold integers in C order: {n_rows:,} rows, "
            f"as the labels have, of up to {MAX_BAG:,} ids."
        )
    return np.dtype((dtype, shape[1:]))


@contextmanager
def _noticing_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(f"{path}: the npz file is cut short or damaged ({error}).") from error
