"""Reading the rows of a `Table` as Arrow's arrays, in blocks that threads can cut one each.

Arrow forgives a stray quote, which can swallow rows, and does not count lines. So its result stands only where every
line is plainly one row. Any other text is cut by Python's strict parser, which can name the line.
"""

import codecs
import csv
import json
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
from numpy.typing import NDArray

from fastexp.formats.tables import NO_VALUE, SAMPLE_ROWS, Row, Table, read_records
from fastexp.formats.text import CACHED_BYTES, CR, MAX_LINE_BYTES, NEWLINE, Chunk, Observer, Text, count, read_chunks
from fastexp.support.errors import InputError
from fastexp.support.urls import for_library, is_url

QUOTE = ord('"')
BLOCK_CELLS, BLOCK_BYTES, BLOCK_RECORDS = 1_200_000, 1 << 25, 4096
ROWS_WITH_LISTS = 1 << 14
DICTIONARY_BYTES = 4
"""A column that takes fewer bytes a value has few distinct ones, and is quicker to read as a dictionary."""
NUMERIC_TYPES = ("int", "uint", "halffloat", "float", "double", "decimal", "bool", "null")
NUMBER = r"^[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?$"
BITS_OF_BYTES = np.arange(256)[:, None] >> np.arange(8) & 1 > 0
WORDS = {"true": "1", "false": "0", **dict.fromkeys(NO_VALUE, "nan")}
# A quoted cell of a TSV file may hold tabs or line breaks. One with both has swallowed rows.
QUOTED_CELL = re.compile(r'(?<![^\t\n])(?:"(?:[^"\t]|"")*+"|"(?:[^"\n]|"")*+")(?=[\t\r\n])')


class Block(NamedTuple):
    columns: list[Any]
    """An array for each place that was asked for."""
    numbers: Sequence[int]
    """Each row's line, or its number in a Parquet file."""
    n_blank: int = 0
    misfits: Sequence[tuple[int, int]] = ()
    """The line, and the number of cells, of each row of another width."""


@dataclass(frozen=True)
class Reader:
    """Reads the columns at `places`. Those at `numeric` come as floats where that is quick, and otherwise as text.

    With `keeps_empty`, a row of empty cells is a row like any other. JSON Lines may hold lists at `lists`.
    """

    table: Table
    places: Sequence[int]
    numeric: Collection[int] = ()
    decimal_comma: bool = False
    keeps_empty: bool = False
    lists: Collection[int] = ()

    def blocks(self, observe: Observer = len) -> Iterator[Callable[[], Block]]:
        """Yield a function for each block, which does most of the work and may run on any thread."""
        if self.table.format == "text":
            return (partial(self._cut, *chunk) for chunk in _whole_rows(self.table, observe))
        if self.table.format == "parquet":
            blocks = _parquet_blocks(self.table, self.places, ROWS_WITH_LISTS if self.lists else None)
        else:
            blocks = _json_blocks(self.table, self.places, lists=self.lists)
        return (partial(Block, *block) for block in blocks)

    def _cut(self, chunk: Chunk, is_quoted: bool) -> Block:
        if _is_plain(chunk.text, ord(self.table.separator), is_quoted):
            for numeric in (self.numeric, ()) if self.numeric else [()]:
                if block := self._cut_with_arrow(chunk, is_quoted, numeric):
                    return block
        return self._cut_with_python(chunk, is_quoted)

    def _cut_with_arrow(self, chunk: Chunk, is_quoted: bool, numeric: Collection[int]) -> Block | None:
        table, types = self.table, {str(k): pa.float64() if k in numeric else pa.string() for k in self.places}
        names, mark = list(map(str, range(len(table.names)))), "," if self.decimal_comma else "."
        try:
            read = pyarrow.csv.read_csv(
                pa.BufferReader(pa.py_buffer(chunk.text)),
                pyarrow.csv.ReadOptions(use_threads=False, block_size=CACHED_BYTES, column_names=names),
                pyarrow.csv.ParseOptions(
                    delimiter=table.separator,
                    quote_char=is_quoted and '"',
                    newlines_in_values=is_quoted,
                    ignore_empty_lines=False,
                ),
                pyarrow.csv.ConvertOptions(
                    check_utf8=False, column_types=types, null_values=[""], decimal_point=mark, include_columns=[*types]
                ),
            ).combine_chunks()
        except pa.ArrowInvalid:
            return None
        columns = [column.chunk(0) for column in read.columns]
        if len(read) != chunk.n_lines or _has_empty_row(columns):
            return None
        if table.header and columns[0].type == pa.string():  # A repeated header would have failed as a number.
            place = self.places[0] - (len(table.names) > len(table.header) and table.has_index)
            if pc.index(pc.utf8_trim_whitespace(columns[0]), table.header[place]).as_py() >= 0:
                return None
        return Block(columns, range(chunk.first_line, chunk.first_line + chunk.n_lines))

    def _cut_with_python(self, chunk: Chunk, is_quoted: bool) -> Block:
        rows, numbers, misfits, n_blank = [], [], [], 0
        for number, cells in _split(self.table, chunk, is_quoted):
            fits, has_values = len(cells) == len(self.table.names), any(map(str.strip, cells))
            if self.table.is_header(cells):
                continue
            if fits and (has_values or self.keeps_empty):
                rows.append(cells)
                numbers.append(number)
            elif has_values:
                misfits.append((number, len(cells)))
            else:
                n_blank += 1
        return Block([pa.array([row[k] for row in rows], pa.string()) for k in self.places], numbers, n_blank, misfits)


def read_rows(table: Table, places: Sequence[int], keeps_empty: bool) -> Iterator[Row]:
    for cut in Reader(table, places, keeps_empty=keeps_empty).blocks():
        block = cut()
        if block.misfits:
            raise InputError(f"{table.path}, {describe_misfit(table, *block.misfits[0])}.")
        columns = (as_texts(column, table, place) for column, place in zip(block.columns, places, strict=True))
        yield from zip(block.numbers, zip(*columns, strict=True), strict=True)


def read_sample(table: Table, places: Sequence[int]) -> list[list[str]]:
    """Return the first cells of Parquet or JSON Lines. A column of lists or bytes has none."""
    read = _parquet_blocks if table.format == "parquet" else _json_blocks
    sample: list[list[str]] = [[] for _ in places]
    for k, column in enumerate(next(read(table, places, SAMPLE_ROWS), Block([], ())).columns):
        with suppress(InputError):
            sample[k] = as_texts(column, table, places[k])
    return sample


def describe_misfit(table: Table, line: int, n_cells: int) -> str:
    advice = ". Put quotes around a value that holds the separator" if n_cells > len(table.names) else ""
    return f"line {line}: it has {n_cells} fields instead of {len(table.names)}{advice}"


def as_texts(column: Any, table: Table, place: int) -> list[str]:
    try:
        return [cell.strip() if cell else "" for cell in column.cast(pa.large_string()).to_pylist()]
    except (pa.ArrowException, UnicodeDecodeError) as error:
        problem = f"must hold UTF-8 text or numbers, but its type is {column.type}"
        raise InputError(f"{table.path}: {table.shown(place)} {problem}.") from error


def as_numbers(column: Any, decimal_comma: bool, where: str = "") -> NDArray[np.float64]:
    """Convert an array, or a list of text. NaN marks a missing value, and infinity one that is no number."""
    if isinstance(column, list | tuple):
        column = pa.array(column, pa.string())
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if not str(column.type).startswith(("string", "large_string")):
        if not str(column.type).startswith(NUMERIC_TYPES):
            raise InputError(f"{where}: its type is {column.type}, but it must hold plain numbers.")
        column = column if pa.types.is_integer(column.type) else column.cast(pa.float64(), safe=False)
        if not column.null_count:
            return np.asarray(column, np.float64)
        values = by_presence(column, np.nan, 0.0)
        values += _values_of(column)
        return values
    column = column.cast(pa.string())
    if decimal_comma:
        column = pc.replace_substring(pc.replace_substring(column, ".", "?"), ",", ".")
    with suppress(pa.ArrowInvalid):
        return np.asarray(pc.if_else(pc.equal(column, ""), None, column).cast(pa.float64()))
    text = pc.replace_substring(pc.utf8_lower(pc.utf8_trim_whitespace(pc.fill_null(column, ""))), "−", "-")
    words = pc.fill_null(pa.array(WORDS.values()).take(pc.index_in(text, pa.array(WORDS))), "inf")
    return np.asarray(pc.if_else(pc.match_substring_regex(text, NUMBER), pc.ascii_ltrim(text, "+"), words).cast("f8"))


def places_of(column: Any) -> NDArray[np.int32]:
    """Return each element's place in the dictionary of its array, counted from 1, and 0 for a null."""
    indices = column.indices.cast(pa.int32())
    places: NDArray[np.int32] = _values_of(indices) + 1
    return places & by_presence(indices, np.int32(0), np.int32(-1)) if indices.null_count else places


def _values_of(column: Any) -> NDArray[Any]:
    """Return an array's numbers, which under a null are anything. Arrow's own ways of filling those are far slower."""
    return np.frombuffer(column.buffers()[1], str(column.type))[column.offset :][: len(column)]


def by_presence(column: Any, absent: Any, present: Any) -> NDArray[Any]:
    """Return one of two values for each element of an array that has nulls, eight at a time."""
    of_each_byte = np.where(BITS_OF_BYTES, present, absent)
    bitmap = np.frombuffer(column.buffers()[0], np.uint8)
    values: NDArray[Any] = of_each_byte.take(bitmap, axis=0).ravel()[column.offset :][: len(column)]
    return values


def open_parquet(path: Path) -> Table:
    with _noticing_damage(path), for_library(path) as source:
        schema = pq.read_schema(source).empty_table().flatten().schema
    return Table(path, "parquet", tuple(schema.names), types=tuple(map(str, schema.types)))


def _parquet_blocks(table: Table, places: Sequence[int], n_rows: int | None = None) -> Iterator[Block]:
    names, start = [table.names[place] for place in places], 1
    with _noticing_damage(table.path), for_library(table.path) as source:
        metadata = pq.read_metadata(source)
        chunks = map(metadata.row_group(0).column, range(metadata.num_columns)) if metadata.num_row_groups else ()
        sizes = {chunk.path_in_schema: chunk.total_uncompressed_size / max(chunk.num_values, 1) for chunk in chunks}
        few = [name for name in names if sizes.get(name, DICTIONARY_BYTES) < DICTIONARY_BYTES and "." not in name]
        row_bytes = sum(sizes.get(name, 0) for name in names) + 1
        size = min(n_rows or BLOCK_CELLS // len(names), int(BLOCK_BYTES / row_bytes)) + 1
        buffer_size = 1 << (21 if is_url(table.path) and n_rows != SAMPLE_ROWS else 18)  # For each column.
        options = {"metadata": metadata, "read_dictionary": few, "buffer_size": buffer_size, "pre_buffer": False}
        with pq.ParquetFile(source, **options) as file:
            for batch in file.iter_batches(size, columns=names):
                flat = pa.Table.from_batches([batch]).flatten()
                yield Block([flat[name].chunk(0) for name in names], range(start, start + len(batch)))
                start += len(batch)


@contextmanager
def _noticing_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path}: the Parquet file is cut short or damaged ({error}).") from error


def _json_blocks(
    table: Table, places: Sequence[int], n_rows: int | None = None, lists: Collection[int] = ()
) -> Iterator[Block]:
    # Values become text, so that a column has one type whatever each line holds. A sample passes over faults.

    def cell(number: int, name: str, value: Any) -> str | None:
        if value is None or (isinstance(value, str) and (value.isascii() or not re.search("[\ud800-\udfff]", value))):
            return value
        if isinstance(value, bool | int | float):
            return json.dumps(value)
        if n_rows:
            return None
        raise InputError(f"{table.path}, line {number}: {name} must be valid text or a number, not {value!a:.40}.")

    def column(place: int, block: list[tuple[int, Any]]) -> Any:
        name = table.names[place]
        values = [(number, record.get(name)) for number, record in block]
        if place in lists and all(value is None or isinstance(value, list) for _, value in values):
            cells = [[cell(number, name, item) for item in value or ()] for number, value in values]
            return pa.array(cells, pa.large_list(pa.large_string()))
        return pa.array([cell(number, name, value) for number, value in values], pa.large_string())

    records = read_records(table.path)
    while block := list(islice(records, n_rows or BLOCK_RECORDS)):
        yield Block([column(place, block) for place in places], [number for number, _ in block])


def _whole_rows(table: Table, observe: Observer) -> Iterator[tuple[Chunk, bool]]:
    """Yield chunks that split no quoted cell, and whether they have quotes that are not part of the text."""
    uses_quotes = None if table.separator == "\t" else True  # In TSV, the first chunk with a quote decides.
    rest = Chunk(np.empty(0, np.uint8), 0, 0)
    for chunk in read_chunks(table.path, table.skip_lines, observe):
        if rest.n_lines:
            chunk = Chunk(np.concatenate([rest.text, chunk.text]), rest.first_line, rest.n_lines + chunk.n_lines)
        n_quotes = 0 if uses_quotes is False else count(chunk.text, QUOTE)
        end = _last_open_row(chunk.text) if n_quotes % 2 else len(chunk.text)
        n_open = count(chunk.text[end:], NEWLINE)
        rest = Chunk(chunk.text[end:], chunk.first_line + chunk.n_lines - n_open, n_open)
        whole = Chunk(chunk.text[:end], chunk.first_line, chunk.n_lines - n_open)
        if uses_quotes is None and n_quotes and QUOTE in whole.text:
            uses_quotes = _is_quoted_tsv(whole.text)
        if whole.n_lines:
            yield whole, bool(uses_quotes and n_quotes)
    if rest.n_lines:
        yield rest, bool(uses_quotes)


def _last_open_row(text: Text) -> int:
    """Return the start of the row whose quoted cell goes on in the next chunk. A lone inch mark opens none."""
    start = max(len(text) - MAX_LINE_BYTES, 0)
    is_closed = np.cumsum(text[start:][::-1] == QUOTE)[::-1] % 2 == 1  # An odd number after leaves an even one before.
    ends = np.flatnonzero((text[start:] == NEWLINE) & is_closed)
    return start + int(ends[-1]) + 1 if len(ends) else len(text) if start else 0


def _is_quoted_tsv(chunk: Text) -> bool:
    """Return whether every quote is where a program would put one, and they cannot all be the text's own."""
    text = str(chunk.data, "utf-8", "replace")
    cells, bare = QUOTED_CELL.findall(text), QUOTED_CELL.sub("\0", text)
    is_needed = any(cell == '""' or re.search(r'["\t\n]', cell[1:-1]) for cell in cells)
    quotes_every_row = all("\0" in line for line in bare.split("\n") if line.strip())  # As R does.
    quotes_commas = all("," in cell for cell in cells) and "," not in bare  # As Excel does.
    return '"' not in bare and (is_needed or quotes_every_row or quotes_commas)


def _is_plain(text: Text, separator: int, is_quoted: bool) -> bool:
    """Return whether it is UTF-8 without a NUL or a BOM, and each quote opens a cell or closes one."""
    if text.view(np.int8).min() <= 0:
        try:
            if not text.min() or codecs.BOM_UTF8.decode() in str(text.data, "utf-8"):
                return False
        except UnicodeDecodeError:
            return False
    if not is_quoted:
        return True
    quotes = np.flatnonzero(text == QUOTE)
    is_edge = np.isin(np.arange(256), [separator, NEWLINE, CR, QUOTE])  # A doubled quote closes and opens.
    return len(quotes) % 2 == 0 and bool(is_edge[text[quotes[::2] - 1]].all() and is_edge[text[quotes[1::2] + 1]].all())


def _has_empty_row(columns: Sequence[Any]) -> bool:
    is_empty = True
    for column in columns:
        is_own_empty = pc.is_null(column) if column.type != pa.string() else pc.less(pc.binary_length(column), 1)
        is_empty = pc.and_(is_empty, is_own_empty)
        if not pc.any(is_empty).as_py():
            return False
    return True


def _split(table: Table, chunk: Chunk, is_quoted: bool) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's first line and its cells, and refuse quotes that do not match."""
    lines, separator, start = chunk.lines(table.path), table.separator, chunk.first_line
    lines = [line.strip() for line in lines] if separator == " " else lines
    if not is_quoted:
        rows = (line.rstrip("\r").split(None if separator == " " else separator) for line in lines)
        yield from enumerate(rows, start)
        return
    skips_spaces = separator == " " or any(f'{separator} "' in line for line in lines)
    reader = csv.reader(
        (f"{line}\n" for line in lines), delimiter=separator, skipinitialspace=skips_spaces, strict=True
    )
    try:
        for cells in reader:
            last = chunk.first_line + reader.line_num - 1
            # Two commas in two lines could be chance.
            counts = [part.count(separator) for part in separator.join(cells).split("\n")] if last > start else []
            if set(counts) == {len(cells) - 1} and sum(counts) > 2:
                raise csv.Error(f"a quote opens here, and takes in the rows up to line {last}")
            yield start, cells or [""]
            start = last + 1
    except csv.Error as error:
        raise InputError(f"{table.path}, line {start}: its quotes do not match, or hold too much ({error}).") from error
