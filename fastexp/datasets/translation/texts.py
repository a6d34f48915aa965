"""Reading sentence pairs from line-aligned text, IWSLT's XML, tables and fairseq's data-bin."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, compress, islice, zip_longest
from pathlib import Path
from statistics import median
from xml.sax.saxutils import unescape

from fastexp.datasets.parallel import batched
from fastexp.datasets.splits import SplitColumns, SplitKeys, find_split_columns
from fastexp.datasets.translation.data_bin import BinarySide, read_data_bin, read_dictionary, unequal_counts
from fastexp.datasets.translation.segmentation import OPENS_WORD, Segmentation, detect
from fastexp.formats.tables import Table, column_name, counting, open_table
from fastexp.formats.text import read_lines
from fastexp.support.errors import InputError, listing

USUAL_NAMES = (("source", "target"), ("src", "tgt"), ("src", "trg"))
TALK_MARKUP = re.compile(r"</?(url|keywords|speaker|talkid|title|description|reviewer|translator|doc)\b")
SEGMENT = re.compile(r"<seg\b[^>]*>(.*?)</seg>")
PAIRS_TO_DETECT, ROWS_AT_ONCE = 1000, 4096

Pair = tuple[str, str]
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

    def read(self, note: Note) -> Iterator[Pair]:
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

    def read(self, note: Note) -> Iterator[Pair]:
        return read_data_bin(BinarySide(*self.files[:3]), BinarySide(*self.files[3:]))


@dataclass(frozen=True)
class Columns:
    """Two columns of a table. With `split_columns`, only the rows of `split`."""

    table: Table
    places: tuple[int, int]
    notes: Sequence[str]
    split_columns: SplitColumns | None
    split: str

    @property
    def files(self) -> tuple[Path, ...]:
        return (self.table.path,)

    def read(self, note: Note) -> Iterator[Pair]:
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

    def read(self, note: Note) -> Iterator[Pair]:
        (path,), sources = self.files, (source for source, _ in self.real.read(note))
        for number, (source, target) in enumerate(aligned(sources, read_lines(path), self.real.files[0], path)):
            if not number and source and target.startswith(f"{source}\t"):
                raise InputError(f"{path} seems to hold both sides of each pair. To read it as a table, name it .tsv.")
            yield source, target


Part = Lines | Binary | Columns | Taught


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
        return all(isinstance(part, Columns) and part.split_columns for part in self.parts)

    def read(self, note: Note) -> Iterator[Pair]:
        return chain.from_iterable(part.read(note) for part in self.parts)

    def segmentations(self, pairs: Iterable[Pair]) -> list[Segmentation]:
        """Return how each side seems to be segmented, by its dictionary or else by the first of these `pairs`."""
        if self.dictionaries:  # A dictionary of whole words is subword_nmt with no @@.
            opens = [any(piece[0] == OPENS_WORD for piece in read_dictionary(path)) for path in self.dictionaries]
            return ["sentencepiece" if any_opens else "subword_nmt" for any_opens in opens]
        first = self.parts[0]
        if isinstance(first, Taught) and first.real.dictionaries:  # A teacher's output has the pieces of its data.
            return first.real.segmentations([])
        return [detect(side) for side in zip(*islice(pairs, PAIRS_TO_DETECT), strict=True)]


def open_columns(path: Path, fields: Fields, own_split: str | None) -> list[Columns]:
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
    return [Columns(table, places, notes, found, split) for split in splits]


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


def aligned(sources: Iterable[str], targets: Iterable[str], source_file: Path, target_file: Path) -> Iterator[Pair]:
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
