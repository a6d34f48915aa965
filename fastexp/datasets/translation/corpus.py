"""Finding each split's files, and the reader for their format."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

from fastexp.datasets.files import ARCHIVE, describe_unused, entries, refuse_archive
from fastexp.datasets.splits import SPLIT_NAMES, SPLITS
from fastexp.datasets.translation.formats.data_bin import BinarySide, read_data_bin, read_dictionary
from fastexp.datasets.translation.formats.delimited import read_delimited
from fastexp.datasets.translation.formats.fields import Fields
from fastexp.datasets.translation.formats.lines import read_aligned
from fastexp.datasets.translation.formats.records import read_json_lines, read_parquet
from fastexp.datasets.translation.segmentation import OPENS_WORD, Segmentation, detect
from fastexp.formats.tables import refuse_workbook
from fastexp.formats.text import COMPRESSED
from fastexp.support.errors import InputError, listing

TABLE_FORMATS = {"tsv": "tsv", "csv": "csv", "jsonl": "jsonl", "ndjson": "jsonl", "json": "jsonl", "parquet": "parquet"}
TABLE_ENDING = rf"\.(?P<ending>{'|'.join(TABLE_FORMATS)}){COMPRESSED}"
SHARD = r"(-\d+-of-(?P<shards>\d+)(-\w+)?)?"
PAIRS_TO_DETECT = 1000
Pair = tuple[str, str]


@dataclass(frozen=True)
class Text:
    format: str
    files: tuple[Path, ...]
    is_reversed: bool = False
    """Whether the file name puts the target language first, as train.en-de.tsv does for German to English."""
    table: "Text | None" = None
    """For distilled targets that come without sources: the training table that supplies the sources."""
    is_distilled: bool = False

    def __str__(self) -> str:
        return " and ".join(map(str, self.files[:: 3 if self.format == "data-bin" else 1][:2]))

    @property
    def dictionaries(self) -> tuple[Path, ...]:
        return self.files[2::3] if self.format == "data-bin" else ()

    def segmentations(self, pairs: Iterable[Pair]) -> list[Segmentation]:
        """How each side seems to be segmented, by its dictionary or else by the first of these `pairs`."""
        if self.dictionaries:  # A dictionary of whole words is subword_nmt with no @@.
            opens = [any(piece[0] == OPENS_WORD for piece in read_dictionary(path)) for path in self.dictionaries]
            return ["sentencepiece" if any_opens else "subword_nmt" for any_opens in opens]
        if self.table and self.table.dictionaries:  # A teacher's output has the pieces of its data.
            return self.table.segmentations([])
        return [detect(side) for side in zip(*islice(pairs, PAIRS_TO_DETECT), strict=True)]

    def read(self, fields: Fields, note: Callable[[str], None]) -> Iterator[Pair]:
        if self.format == "lines":
            sources = (source for source, _ in self.table.read(fields, note)) if self.table else None
            yield from read_aligned(self.files[0], self.files[1], sources)
        elif self.format == "data-bin":
            yield from read_data_bin(BinarySide(*self.files[:3]), BinarySide(*self.files[3:]))
        elif self.format in ("jsonl", "parquet"):
            for file in self.files:
                yield from (read_json_lines if self.format == "jsonl" else read_parquet)(file, fields, note)
        else:
            for file in self.files:
                yield from read_delimited(file, fields, note, is_csv=self.format == "csv", is_reversed=self.is_reversed)


@dataclass
class Corpus:
    texts: dict[str, Text]
    """By split. With "distilled", "train" is used only for the vocabulary and any held-out validation pairs."""
    notes: list[str] = field(default_factory=list)


def find_corpus(path: Path, source: str, target: str, distilled: Path | None, others: Sequence[Path] = ()) -> Corpus:
    """`others` are files that the dataset uses besides."""
    finder = _Finder(path, source, target)
    if path.is_dir():
        found = {split: finder.text(split, is_needed=split == "train" and not distilled) for split in SPLITS}
        texts = {split: text for split, text in found.items() if text}
    else:
        texts = {"train": finder.lone_table("dataset.path")}
    if distilled:
        text = _find_distilled(_Finder(distilled, source, target), texts.get("train"))
        texts["distilled"] = replace(text, is_distilled=True)
    used = [file for text in texts.values() for file in text.files] + [distilled or path, *others]
    return Corpus(
        texts, [note for folder in dict.fromkeys([path, distilled or path]) for note in describe_unused(folder, used)]
    )


def _find_distilled(finder: "_Finder", real: Text | None) -> Text:
    path = finder.path
    if not path.exists():
        raise InputError(f"dataset.distilled_path does not exist: {path}")
    if path.is_dir():
        outputs, has_sources = finder.lines("train", finder.target), finder.lines("train", finder.source)
        if len(outputs) != 1 or has_sources or not real:
            text = finder.text("train", is_needed=True)
            assert text
            return text
        (path,) = outputs
    elif not real or re.search(f"{TABLE_ENDING}$", path.name, re.IGNORECASE):
        return finder.lone_table("dataset.distilled_path")
    return Text("lines", (real.files[0], path), table=None if real.format == "lines" else real)


class _Finder:
    def __init__(self, path: Path, source: str, target: str) -> None:
        self.path, self.source, self.target = path, source, target
        self._files = [file for file in entries(path) if not file.is_dir()] if path.is_dir() else []
        self._reversed = re.escape(f"{target}-{source}")
        self._direction = rf"([._-]({re.escape(f'{source}-{target}')}|{self._reversed}))?"

    def text(self, split: str, *, is_needed: bool) -> Text | None:
        """Find a split's files. Line-aligned files are preferred to tables, and tables to fairseq's data-bin."""
        stem = "|".join(name for name, meant in SPLIT_NAMES.items() if meant == split)
        shown, languages = "valid" if split == "val" else split, (self.source, self.target)
        sides = {f"{shown}.{language}": self.lines(stem, language) for language in languages}
        tables = self._named(rf"({stem}){self._direction}{SHARD}{TABLE_ENDING}")
        binary: dict[str, list[Path]] = {}
        for language in languages:
            for ending in ("idx", "bin"):
                found = self._named(rf"({stem}){self._direction}\.{re.escape(language)}\.{ending}")
                binary[f"{shown}.{self.source}-{self.target}.{language}.{ending}"] = list(found)
            binary[f"dict.{language}.txt"] = list(self._named(rf"dict\.{re.escape(language)}\.txt"))
        has_binary = any(files for name, files in binary.items() if not name.startswith("dict."))
        if not all(sides.values()) and tables:
            return self._table(shown, tables)
        if not all(sides.values()) and has_binary:
            return Text("data-bin", self._one_each(binary))
        return Text("lines", self._one_each(sides)) if is_needed or any(sides.values()) else None

    def lone_table(self, key: str) -> Text:
        refuse_workbook(self.path)
        refuse_archive(self.path)
        if found := re.search(rf"{TABLE_ENDING}$|\.(txt|tab){COMPRESSED}$", self.path.name, re.IGNORECASE):
            return Text(TABLE_FORMATS[(found["ending"] or "tsv").lower()], (self.path,), self._is_reversed(self.path))
        raise InputError(
            f"{key} must be a folder, such as one with train.{self.source} and train.{self.target}, or a table "
            f"(.tsv, .csv, .jsonl or .parquet); not the file {self.path}."
        )

    def lines(self, stem: str, language: str) -> list[Path]:
        return list(self._named(rf"({stem}){self._direction}\.{re.escape(language)}(\.txt)?{COMPRESSED}"))

    def _named(self, pattern: str) -> dict[Path, re.Match[str]]:
        return {file: found for file in self._files if (found := re.fullmatch(pattern, file.name, re.IGNORECASE))}

    def _one_each(self, candidates: dict[str, list[Path]]) -> tuple[Path, ...]:
        for name, found in candidates.items():
            if not found:
                problem = (
                    f"{self.path} has no {name}; it holds {_listing(self._files)}. Each split needs a file for "
                    f"dataset.source ({self.source}) and one for dataset.target ({self.target}), or a table such as "
                    "train.tsv, train.jsonl or train.parquet."
                )
                plain = [file for file in self._files if not ARCHIVE.fullmatch(file.name)]
                raise InputError(" ".join([problem, *describe_unused(self.path, plain)]))
            if len(found) > 1:
                raise InputError(f"{self.path} has several files for {name}: {_listing(found)}. Keep one.")
        return tuple(found[0] for found in candidates.values())

    def _table(self, split: str, found: dict[Path, re.Match[str]]) -> Text:
        files, first = tuple(found), next(iter(found.values()))
        n_shards = int(first["shards"] or 1)
        if len({(match["ending"], match["shards"]) for match in found.values()}) > 1 or len(files) > n_shards:
            raise InputError(f"{self.path} has several tables for {split}: {_listing(files)}. Keep one.")
        if len(files) < n_shards:
            raise InputError(
                f"{self.path} has only {len(files)} of the {n_shards} parts of {split}: {_listing(files)}."
            )
        return Text(TABLE_FORMATS[first["ending"].lower()], files, self._is_reversed(files[0]))

    def _is_reversed(self, file: Path) -> bool:
        return bool(re.search(rf"(^|[._-]){self._reversed}[._-]", file.name, re.IGNORECASE))


def _listing(files: Sequence[Path]) -> str:
    return listing([path.name for path in files]) or "no files"
