"""Export a store as the npy files that torchrec's loader reads, and its vocabulary as CSV."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from fastexp.datasets.click_logs.settings import FIRST_ID, FIRST_INDEX, STANDARD_NAMES, Encoding
from fastexp.formats.tables import as_text
from fastexp.storage.reader import RowReader
from fastexp.storage.store import Store
from fastexp.support.files import atomic_write
from fastexp.support.outputs import refuse_foreign, replacing
from fastexp.support.terminal import log, progress

PARTS = ("dense", "sparse", "labels")
BLOCK_ROWS = 1 << 15
NEEDS_QUOTES = re.compile(r'[",\r\n]')
NEGATIVE_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?")


def export_store(store: Store, stems: Sequence[str], folder: Path) -> None:
    """Write each day with its original number of rows. After a shuffle, those rows come from all training days."""
    origin, settings, info = (store.manifest[key] for key in ("origin", "settings", "info"))
    # torchrec's shuffle saves the ids of training days as int32. Do the same, unless an id would overflow.
    narrows = settings["compat"] and settings["shuffle"] and max(info["table_sizes"]) <= 2**31
    if all(stem.startswith("day=") for stem in stems):  # torchrec's loader takes no dates.
        stems = [f"day_{number}" for number in range(len(stems))]
    vocabulary = folder / "vocabulary.csv"
    refuse_foreign([vocabulary, *(folder / f"{stem}_{part}.npy" for stem in stems for part in PARTS)])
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
        _write_vocabulary(vocabulary, store)
    else:
        vocabulary.unlink(missing_ok=True)  # That of an earlier export would pass for this one's.
    log.info(f"Exported three npy files for each of {len(stems)} day(s) or split(s) to {folder}")


def _write_npy(path: Path, array: RowReader, rows: range, dtype: DTypeLike) -> None:
    shape = (len(rows), *(array.shape[1:] or (1,)))
    with replacing(path), atomic_write(path) as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
        )
        for start in rows[::BLOCK_ROWS]:
            file.write(array.read(start, min(start + BLOCK_ROWS, rows.stop)).astype(dtype).ravel().data)


def _write_vocabulary(path: Path, store: Store) -> None:
    info, ids, counts = store.manifest["info"], store["vocabulary/ids"].read(), store["vocabulary/counts"]
    if columns := Encoding.from_json(info["encoding"]).columns:
        from fastexp.features.ids.strings import unpack  # Criteo's own text needs no Arrow.

        ids = unpack(ids)
    names, spell = (
        (map(_as_cell, columns.categorical), _as_cell) if columns else (STANDARD_NAMES[FIRST_ID:], "{:08x}".format)
    )
    first = 0
    with replacing(path), atomic_write(path) as file:
        file.write(b"column,raw_id,index,count\n")
        for name, size in zip(names, info["table_sizes"], strict=True):
            for start in range(first, first + size - FIRST_INDEX, BLOCK_ROWS):
                stop = min(start + BLOCK_ROWS, first + size - FIRST_INDEX)
                block = zip(map(spell, ids[start:stop].tolist()), counts.read(start, stop).tolist(), strict=True)
                numbered = enumerate(block, FIRST_INDEX + start - first)
                file.write("".join(f"{name},{raw},{index},{count}\n" for index, (raw, count) in numbered).encode())
            first += size - FIRST_INDEX


def _as_cell(text: str) -> str:
    # An apostrophe goes before a formula, and before another apostrophe, so that dropping one gives the id back.
    if not NEGATIVE_NUMBER.fullmatch(text):
        text = f"'{text}" if text.startswith("'") else str(as_text(text))
    return '"{}"'.format(text.replace('"', '""')) if NEEDS_QUOTES.search(text) else text
