"""JSON Lines and Parquet, with the languages as keys: flat, or nested under `translation` as Hugging Face has them."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from fastexp.datasets.splits import unused_columns
from fastexp.datasets.translation.formats.fields import NESTED_UNDER, Fields
from fastexp.formats.text import MAX_LINE_BYTES, read_lines
from fastexp.support.errors import InputError

ROWS_PER_BATCH = MAX_KEYS = 1024


def read_json_lines(path: Path, fields: Fields, note: Callable[[str], None]) -> Iterator[tuple[str, str]]:
    keys: list[str] = []
    seen: dict[str, None] = {}
    for number, line in enumerate(read_lines(path), 1):
        if not line:
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            column = f", column {error.colno}" if isinstance(error, json.JSONDecodeError) else ""
            hint = ", and end with LF, not with CR alone" if "}\r" in line else ""
            raise InputError(
                f"{path}, line {number}{column}: not JSON. Each line must hold one object{hint}."
            ) from error
        if not isinstance(record, dict):
            raise InputError(f"{path}, line {number}: not a JSON object. Each line must hold one.")
        if isinstance(nested := record.get(NESTED_UNDER), dict):
            seen |= dict.fromkeys(record.keys() - {NESTED_UNDER})
            record = nested
        if len(record) > 2 and len(seen) < MAX_KEYS:
            seen |= dict.fromkeys(record)
        if not keys or keys[0] not in record or keys[1] not in record:
            keys = [list(record)[k] for k in fields.require(list(record), f"{path}, line {number}")]
        yield _text(record[keys[0]], path, "line", number), _text(record[keys[1]], path, "line", number)
    for text in unused_columns(sorted(seen.keys() - {*keys})):
        note(text)


def read_parquet(path: Path, fields: Fields, note: Callable[[str], None]) -> Iterator[tuple[str, str]]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    number = 0
    try:
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            names = every = file.schema_arrow.empty_table().flatten().column_names
            if nested := [name for name in names if name.startswith(f"{NESTED_UNDER}.")]:
                names = nested
            columns = [names[k] for k in fields.require(names, str(path))]
            for text in unused_columns([name for name in every if name not in columns]):
                note(text)
            for batch in file.iter_batches(ROWS_PER_BATCH, columns=columns, use_threads=False):
                table = pa.Table.from_batches([batch]).flatten()
                for source, target in zip(*(table[name].to_pylist() for name in columns), strict=True):
                    number += 1
                    yield _text(source, path, "row", number), _text(target, path, "row", number)
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is damaged after row {number:,}, or is not Parquet: {error}") from error


def _text(value: Any, path: Path, unit: str, number: int) -> str:
    if value is None:
        return ""
    if not isinstance(value, str):
        raise InputError(f"{path}, {unit} {number}: a sentence must be text, not {value!r:.40}.")
    try:
        size = len(value) if value.isascii() else len(value.encode())
    except UnicodeEncodeError as error:
        raise InputError(f"{path}, {unit} {number}: the text contains an unpaired UTF-16 surrogate.") from error
    if size > MAX_LINE_BYTES:
        raise InputError(f"{path}, {unit} {number}: longer than the limit of {MAX_LINE_BYTES >> 20} MiB.")
    return value.strip()
