"""Reading sentence pairs from line-aligned text, IWSLT's XML, tables and fairseq's data-bin."""

import re
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, compress, islice, pairwise, zip_longest
from pathlib import Path
from statistics import median
from typing import NamedTuple
from xml.sax.saxutils import unescape

import numpy as np
from numpy.typing import NDArray

from fastexp.datasets.parallel import batched
from fastexp.datasets.splits import SplitColumns, SplitKeys, find_split_columns
from fastexp.datasets.translation.vocabulary import OPENS_WORD, Segmentation, detect
from fastexp.formats.tables import Table, column_name, counting, open_table
from fastexp.formats.text import read_lines
from fastexp.support.errors import InputError, listing

# What fairseq-preprocess writes: a dictionary for each language, and an index and token ids for each side.

MAGIC = b"MMIDIDX\0\0"
HEADER = struct.Struct("<9sQBQ")
DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}
UNKNOWN_PIECE = "<unk>"
SPECIALS = ("", "", "", UNKNOWN_PIECE)  # <s>, <pad> and </s> are dropped.
SENTENCES_PER_BLOCK = 4096
MAX_SENTENCE_TOKENS = 1 << 16


class BinarySide(NamedTuple):
    offsets: Path
    tokens: Path
    dictionary: Path


def read_dictionary(path: Path) -> list[str]:
    pieces = []
    for number, line in enumerate(read_lines(path, strip=False), 1):
        if entry := re.fullmatch(r"(.+)[ \t]\d+( #fairseq:overwrite)?\s*", line):
            pieces.append(entry[1])
        elif line.strip():
            raise InputError(f"{path}, line {number}: a line of a dictionary must be a token and its count.")
    return pieces


def read_data_bin(source: BinarySide, target: BinarySide) -> Iterator[tuple[str, str]]:
    """Return the sentence pairs as subwords separated by spaces."""
    (source_dtype, source_sizes), (target_dtype, target_sizes) = map(_read_index, (source, target))
    if len(source_sizes) != len(target_sizes):
        raise unequal_counts(source.offsets, target.offsets, len(source_sizes), len(target_sizes))
    return zip(_decoded(source, source_dtype, source_sizes), _decoded(target, target_dtype, target_sizes), strict=True)


def unequal_counts(source: Path, target: Path, n_sources: int, n_targets: int) -> InputError:
    return InputError(
        f"{source} has {n_sources:,} lines, but {target} has {n_targets:,}. "
        "Each line of one must translate the same line of the other, blank lines included."
    )


def _read_index(side: BinarySide) -> tuple[str, NDArray[np.int32]]:
    with side.offsets.open("rb") as file:
        magic, version, code, count = HEADER.unpack(file.read(HEADER.size).ljust(HEADER.size, b"\xff"))
        if magic != MAGIC or version != 1 or code not in DTYPES:
            raise InputError(f"{side.offsets} is not a fairseq index in the format of --dataset-impl mmap.")
        if side.offsets.stat().st_size < HEADER.size + 12 * count:
            raise InputError(f"{side.offsets} is cut short: it should list {count:,} sentences.")
        sizes, starts = np.fromfile(file, "<i4", count), np.fromfile(file, "<i8", count)
    ends = sizes.cumsum(dtype=np.int64) * np.dtype(DTYPES[code]).itemsize
    if (sizes < 0).any() or (starts != np.append(0, ends)[:-1]).any() or ends[-1:].sum() != side.tokens.stat().st_size:
        raise InputError(f"{side.tokens} does not match its index, so one of them is damaged or cut short.")
    if sizes.max(initial=0) > MAX_SENTENCE_TOKENS:
        raise InputError(
            f"{side.tokens}, sentence {sizes.argmax() + 1}: over the limit of {MAX_SENTENCE_TOKENS:,} tokens."
        )
    return DTYPES[code], sizes


def _decoded(side: BinarySide, dtype: str, sizes: NDArray[np.int32]) -> Iterator[str]:
    known = np.array([*SPECIALS, *read_dictionary(side.dictionary)], object)
    with side.tokens.open("rb") as file:
        for first in range(0, len(sizes), SENTENCES_PER_BLOCK):
            ends = sizes[first : first + SENTENCES_PER_BLOCK].cumsum()
            ids = np.fromfile(file, dtype, ends[-1])
            if len(outside := np.flatnonzero((ids < 0) | (ids >= len(known)))):
                raise InputError(
                    f"{side.tokens}, sentence {first + ends.searchsorted(outside[0], 'right') + 1}: the id "
                    f"{ids[outside[0]]} is not among the {len(known):,} of {side.dictionary}."
                )
            pieces = known[ids].tolist()
            yield from (" ".join(pieces[start:end]).strip() for start, end in pairwise([0, *ends.tolist()]))


USUAL_NAMES = (("source", "target"), ("src", "tgt"), ("src", "trg"))
TALK_MARKUP = re.compile(r"</?(url|keywords|speaker|talkid|title|description|reviewer|translator|doc)\b")
SEGMENT = re.compile(r"<seg\b[^>]*>(.*?)</seg>")
PAIRS_TO_DETECT, ROWS_AT_ONCE = 1000, 4096

SentencePair = tuple[str, str]
Note = Callable[[str], None]


@dataclass(frozen=True)
class Fields(SplitKeys):
    """The config keys that say which columns of a table are what."""

    source: str = "de"
    target: str = "en"
    columns: Sequence[int | str] | None = None
    """Two names, or two numbers from 0."""

    def among(self, names: Sequence[str]) -> tuple[int, int] | None:
        """Return the places of the source and the target in a header. Hugging Face nests them under `translation`."""
        plain = [column_name(name).removeprefix("translation") or name for name in names]
        chosen = [self.columns] if self.columns and isinstance(self.columns[0], str) else []
        for pair in chosen or [(self.source, self.target), *USUAL_NAMES]:
            first, second = (column_name(str(name)).removeprefix("translation") or str(name) for name in pair)
            if plain.count(first) == plain.count(second) == 1:
                return plain.index(first), plain.index(second)
        return None


@dataclass(frozen=True)
class Lines:
    """A file for each language, with a sentence on each line or in each <seg>."""

    files: tuple[Path, ...]

    def read(self, note: Note) -> Iterator[SentencePair]:
        sources, targets = self.files
        pairs = aligned(_sentences(sources), _sentences(targets), sources, targets)
        first = next(pairs, None)
        if first is None or not all(re.match(r"<(url>|doc )", side) for side in first):
            yield from chain([first] if first else [], pairs)
            return
        n_skipped = 1
        for source, target in pairs:
            is_markup = bool(TALK_MARKUP.match(source) and TALK_MARKUP.match(target))
            n_skipped += is_markup
            if not is_markup:
                yield source, target
        note(f"{self.files[0].name}: {n_skipped:,} line(s) of IWSLT's markup, such as <title>, are left out.")


@dataclass(frozen=True)
class Binary:
    """The index, the tokens and the dictionary of the source, and then those of the target."""

    files: tuple[Path, ...]

    def read(self, note: Note) -> Iterator[SentencePair]:
        return read_data_bin(BinarySide(*self.files[:3]), BinarySide(*self.files[3:]))


@dataclass(frozen=True)
class SentenceColumns:
    """Two columns of a table. With `split_columns`, only the rows of `split`."""

    table: Table
    places: tuple[int, int]
    notes: Sequence[str]
    split_columns: SplitColumns | None
    split: str

    @property
    def files(self) -> tuple[Path, ...]:
        return (self.table.path,)

    def read(self, note: Note) -> Iterator[SentencePair]:
        for text in self.notes:
            note(text)
        found = self.split_columns
        for rows in batched(self.table.rows([*self.places, *(found.places if found else ())]), ROWS_AT_ONCE):
            splits = found.splits([cells[2:] for _, cells in rows], [line for line, _ in rows]) if found else None
            own = compress(rows, (split == self.split for split in splits)) if splits else rows
            yield from ((cells[0], cells[1]) for _, cells in own)


@dataclass(frozen=True)
class Taught:
    """A teacher's translations, one on each line, of the sources of other text."""

    files: tuple[Path, ...]
    real: "Text"

    def read(self, note: Note) -> Iterator[SentencePair]:
        (path,), sources = self.files, (source for source, _ in self.real.read(note))
        for number, (source, target) in enumerate(aligned(sources, read_lines(path), self.real.files[0], path)):
            if not number and source and target.startswith(f"{source}\t"):
                raise InputError(f"{path} seems to hold both sides of each pair. To read it as a table, name it .tsv.")
            yield source, target


Part = Lines | Binary | SentenceColumns | Taught


@dataclass(frozen=True)
class Text:
    """The sentence pairs of one split, empty ones included."""

    parts: tuple[Part, ...]
    is_distilled: bool = False

    def __str__(self) -> str:
        return " and ".join(map(str, self.files[:: 3 if self.dictionaries else 1][:2]))

    @property
    def files(self) -> list[Path]:
        return [file for part in self.parts for file in part.files]

    @property
    def dictionaries(self) -> tuple[Path, ...]:
        return self.parts[0].files[2::3] if isinstance(self.parts[0], Binary) else ()

    @property
    def is_by_column(self) -> bool:
        """Whether all of it is the rows of tables that declare their splits."""
        return all(isinstance(part, SentenceColumns) and part.split_columns for part in self.parts)

    def read(self, note: Note) -> Iterator[SentencePair]:
        return chain.from_iterable(part.read(note) for part in self.parts)

    def segmentations(self, pairs: Iterable[SentencePair]) -> list[Segmentation]:
        """Return how each side seems to be segmented, by its dictionary or else by the first of these `pairs`."""
        if self.dictionaries:  # A dictionary of whole words is subword_nmt with no @@.
            opens = [any(piece[0] == OPENS_WORD for piece in read_dictionary(path)) for path in self.dictionaries]
            return ["sentencepiece" if any_opens else "subword_nmt" for any_opens in opens]
        first = self.parts[0]
        if isinstance(first, Taught) and first.real.dictionaries:  # A teacher's output has the pieces of its data.
            return first.real.segmentations([])
        return [detect(side) for side in zip(*islice(pairs, PAIRS_TO_DETECT), strict=True)]


def open_columns(path: Path, fields: Fields, own_split: str | None) -> list[SentenceColumns]:
    """Return the table's pairs for each split that it may hold. `own_split` is the one that it is named for."""
    count_languages = counting([] if fields.columns else [fields.source, fields.target])
    table = open_table(path, lambda cells: 2 if fields.among(cells) else min(count_languages(cells), 1))
    places, notes = fields.among(table.names), list[str]()
    numbers = [column for column in fields.columns or () if isinstance(column, int)]
    if numbers and max(numbers) < len(table.names):
        places = numbers[0], numbers[1]
    elif not fields.columns and not any(table.names):
        places = _unnamed_columns(table, fields, notes)
    if places is None or (numbers and max(numbers) >= len(table.names)):
        names = table.names if any(table.names) else next(iter(table.first_rows()), ())
        raise InputError(
            f"{path} must have {' and '.join(map(str, fields.columns or (fields.source, fields.target)))}, once each, "
            f"but has: {listing([name[:40] for name in names]) or 'nothing'}. "
            "Set dataset.source and dataset.target, or 'dataset.columns=[SOURCE,TARGET]'."
        )
    found = find_split_columns(table, places, fields, own_split)
    notes += table.notes({*places, *(found.places if found else ()), *fields.ignored(table)})
    splits = ("train", "val", "test") if found else (own_split or "train",)
    return [SentenceColumns(table, places, notes, found, split) for split in splits]


def _unnamed_columns(table: Table, fields: Fields, notes: list[str]) -> tuple[int, int] | None:
    """Return the first two columns, in the order that the file's name gives. Return None if line 1 may be a header."""
    rows = [row[table.has_index :] for row in table.first_rows() if len(row) == len(table.names)]
    if not rows or len(rows[0]) < 2 or table.separator not in ("\t,;|" if ".csv" in table.path.name.lower() else "\t"):
        raise InputError(f"{table.path} must have two columns of sentences, with tabs between them in TSV.")
    sides = [{row[k] for row in rows} for k in (0, 1)]
    are_codes = len(rows) > 2 and any(
        all(re.fullmatch(r"[a-z]{2,3}([-_]\w+)?", x) for x in side) and len(side) < 3 for side in sides
    )
    if any(all(re.fullmatch(r"[\d.\s]*", cell) for cell in side) for side in sides) or (are_codes and len(rows[0]) > 2):
        raise InputError(
            f"{table.path}: the first two columns are not both sentences, as in {rows[0][0][:20]!r} and "
            f"{rows[0][1][:20]!r}. Choose two, from 0, as in 'dataset.columns=[2,3]'."
        )
    is_wordy = len(rows) > 1 and median(len(" ".join(row).split()) for row in rows[1:]) >= 2 * len(rows[0])
    if is_wordy and all(re.fullmatch(r"([\w.-]*\w)?", cell) for cell in rows[0]):
        return None
    reverse = rf"(^|[._-]){re.escape(f'{fields.target}-{fields.source}')}[._-]"
    source, target = (1, 0) if re.search(reverse, table.path.name, re.IGNORECASE) else (0, 1)
    notes.append(
        f"{table.path.name} has no header, so its {'second' if source else 'first'} column is taken for "
        f"{fields.source}, as in {rows[0][source][:40]!r}, and the other for {fields.target}. "
        "dataset.columns changes that."
    )
    return source + table.has_index, target + table.has_index


def aligned(
    sources: Iterable[str], targets: Iterable[str], source_file: Path, target_file: Path
) -> Iterator[SentencePair]:
    lines = zip_longest(sources, targets)
    for number, (source, target) in enumerate(lines, 1):
        if source is None or target is None:
            longer = number + sum(1 for _ in lines)
            raise unequal_counts(source_file, target_file, *((number - 1, longer)[:: 1 if source is None else -1]))
        yield source, target


def _sentences(path: Path) -> Iterator[str]:
    if ".xml" not in path.suffixes:
        return read_lines(path)
    # Many of IWSLT's files are not well formed, so an XML parser would refuse them.
    segments = (segment for line in read_lines(path) for segment in SEGMENT.findall(line))
    return (unescape(segment, {"&quot;": '"', "&apos;": "'"}).strip() for segment in segments)
