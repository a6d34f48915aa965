"""Export a store as the npy files that torchrec's loader reads, and its vocabulary as CSV."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from fastexp.datasets.criteo.inputs.columns import STANDARD_NAMES
from fastexp.datasets.criteo.rows import FIRST_ID, FIRST_INDEX
from fastexp.storage.reader import RowReader
from fastexp.storage.store import Store
from fastexp.support.files import atomic_write
from fastexp.support.terminal import log, progress

BLOCK_ROWS = 1 << 15


def export_store(store: Store, stems: Sequence[str], folder: Path) -> None:
    """Write each day with its original number of rows. After a shuffle, those rows come from all training days."""
    origin, settings, info = (store.manifest[key] for key in ("origin", "settings", "info"))
    # torchrec's shuffle saves the ids of training days as int32. Do the same, unless an id would overflow.
    narrows = settings["compat"] and settings["shuffle"] and max(info["table_sizes"]) <= 2**31
    start = 0
    with progress("Exporting rows", sum(origin["rows"])) as advance:
        for stem, n_rows in zip(stems, origin["rows"], strict=True):
            rows = range(start, start + n_rows)
            id_type = np.int32 if narrows and rows.stop <= origin["train_rows"] else np.int64
            _write_npy(folder / f"{stem}_dense.npy", store["dense"], rows, np.float32)
            _write_npy(folder / f"{stem}_sparse.npy", store["ids"], rows, id_type)
            _write_npy(folder / f"{stem}_labels.npy", store["labels"], rows, np.int32)
            advance(n_rows, stem)
            start = rows.stop
    if info["encoding"]["remap"]:
        _write_vocabulary(folder / "vocabulary.csv", store)
    elif (folder / "vocabulary.csv").exists():
        log.warning(f"{folder / 'vocabulary.csv'} is left over from an earlier export, and does not apply to this one.")
    log.info(f"Exported {len(stems)} file(s) to {folder}")


def _write_npy(path: Path, array: RowReader, rows: range, dtype: DTypeLike) -> None:
    shape = (len(rows), *(array.shape[1:] or (1,)))
    with atomic_write(path) as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
        )
        for start in rows[::BLOCK_ROWS]:
            file.write(array.read(start, min(start + BLOCK_ROWS, rows.stop)).astype(dtype).data)


def _write_vocabulary(path: Path, store: Store) -> None:
    ids, counts = store["vocabulary/ids"], store["vocabulary/counts"]
    first = 0
    with atomic_write(path) as file:
        file.write(b"column,raw_id,index,count\n")
        for name, size in zip(STANDARD_NAMES[FIRST_ID:], store.manifest["info"]["table_sizes"], strict=True):
            stop = first + size - FIRST_INDEX
            for start in range(first, stop, BLOCK_ROWS):
                block = zip(
                    *(a.read(start, min(start + BLOCK_ROWS, stop)).tolist() for a in (ids, counts)), strict=True
                )
                numbered = enumerate(block, FIRST_INDEX + start - first)
                file.write("".join(f"{name},{raw:08x},{index},{count}\n" for index, (raw, count) in numbered).encode())
            first = stop
