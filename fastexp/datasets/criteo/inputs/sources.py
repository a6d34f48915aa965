"""Finding the click logs in a folder, and detecting each one's format from its content."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from fastexp.datasets.criteo.inputs.arrays import NPY_MAGIC, PARQUET_MAGIC, ArrayLayout, sniff_npy, sniff_parquet
from fastexp.datasets.criteo.inputs.columns import LABEL_NAMES
from fastexp.datasets.criteo.inputs.text import TextLayout, sniff_text
from fastexp.datasets.criteo.rows import IGNORED, LABEL
from fastexp.datasets.files import describe_unused, entries, refuse_archive
from fastexp.datasets.splits import SPLIT_NAMES, SPLITS, unused_columns
from fastexp.formats.text import COMPRESSED
from fastexp.storage.digests import Digests
from fastexp.support.errors import InputError, listing

TRIPLET_MEMBER = re.compile(r"(.+)_(labels|dense|sparse|sparse_contig_freq)\.npy")
ENDINGS = re.compile(rf"(\.(txt|tsv|csv|parquet|pq))?{COMPRESSED}$", re.IGNORECASE)


@dataclass(frozen=True)
class Source:
    """One day: a file, or the labels, dense and sparse files of a triplet."""

    stem: str
    paths: tuple[Path, ...]
    layout: TextLayout | ArrayLayout

    @property
    def path(self) -> Path:
        return self.paths[0]

    @property
    def labelled(self) -> bool:
        return LABEL in self.layout.roles

    @property
    def named_split(self) -> int:
        """The split that the file name suggests: 1 for validation, 2 for test, and otherwise 0."""
        named = {SPLIT_NAMES[word] for word in re.findall("[a-z]+", self.stem.lower()) if word in SPLIT_NAMES}
        return 0 if "train" in named else max(map(SPLITS.index, named), default=0)

    @property
    def transformed(self) -> bool:
        return isinstance(self.layout, ArrayLayout) and self.layout.transformed

    @property
    def n_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.paths)


def open_source(path: Path) -> Source:
    if not path.is_file():
        raise InputError(f"{path} must be a file.")
    if (source := _sniff(path)) is None:
        refuse_archive(path)
        raise InputError(
            f"{path} is not a click log. It should hold rows of a label, 13 numbers and 26 hex ids: as text, "
            "perhaps with a header or compressed, as Parquet, or as torchrec's npy files."
        )
    return source


def find_sources(path: Path, *, allow_unlabelled: bool = False) -> tuple[list[Source], list[str]]:
    """Return the days in numeric order, and notes on ignored files. `allow_unlabelled` is for a single file only."""
    if not path.is_dir():
        source = open_source(path)
        if not source.labelled and not allow_unlabelled:
            raise unlabelled(path)
        return [source], _remarks([source])

    found = {file: _sniff(file) if file.is_file() else None for file in entries(path)}
    sources = sorted({source for source in found.values() if source}, key=_order)
    days = [source for source in sources if source.labelled]
    notes = describe_unused(path, [file for source in sources for file in source.paths])
    if names := [source.path.name for source in sources if not source.labelled]:
        notes.insert(0, f"Left out, as unlabelled: {listing(names)}.")
    if not days:
        raise InputError(" ".join([f"{path} holds no labelled click log.", *notes]))
    for a, b in pairwise(days):
        if a.stem.lower() == b.stem.lower():
            raise InputError(f"{a.path} and {b.path} seem to be the same day. Keep one, or set dataset.path to one.")
        if a.transformed != b.transformed:
            raise InputError(f"Of {a.path} and {b.path}, only one has its dense values already transformed.")
    return days, notes + _remarks(days) + _lookalikes(days) + _strays(days)


def split_by_names(days: Sequence[Source]) -> list[int] | None:
    """Return the number of days in each split, if several files are named for validation or test. Otherwise None."""
    counts = [sum(day.named_split == split for day in days) for split in range(3)]
    return counts if counts[0] and sum(counts[1:]) > 1 else None


def _lookalikes(days: Sequence[Source]) -> list[str]:
    first_with: dict[tuple[str, ...], Source] = {}
    pairs = [(first_with.setdefault(tuple(map(Digests.sketch, day.paths)), day), day) for day in days]
    return [f"{b.path.name} seems to be a copy of {a.path.name}; both are used." for a, b in pairs if a is not b]


def _strays(days: Sequence[Source]) -> list[str]:
    """A file such as sample.txt sorts after day_23, and would become the test split."""
    patterns = [re.sub(r"\d+", "#", day.stem.lower()) for day in days]
    usual, count = Counter(patterns).most_common(1)[0]
    names = [day.path.name for day, own in zip(days, patterns, strict=True) if own != usual and not day.named_split]
    if count < 2 or not names:
        return []
    return [f"Used as days, though named unlike the others: {listing(names)}. Move away any that is not one."]


def unlabelled(path: object) -> InputError:
    return InputError(
        f"{path} is unlabelled, so it can be scored with fastexp.predict but not trained on. "
        f"In a header, the label's name is one of {', '.join(LABEL_NAMES)}."
    )


def _order(source: Source) -> tuple[int, list[str | int]]:
    """Sort key: day_10 follows day_9, and validation and test files follow training files."""
    parts = re.split(r"(\d+)", source.stem.lower())
    return source.named_split, [int(part) if k % 2 else part for k, part in enumerate(parts)]


def _remarks(sources: Iterable[Source]) -> list[str]:
    remarks = []
    for source in sources:
        layout = source.layout
        columns = zip(layout.names, layout.roles, strict=True)
        remarks += unused_columns([name for name, role in columns if role == IGNORED and name])
        if isinstance(layout, TextLayout) and layout.title_lines:
            remarks.append(f"{source.path.name}: {layout.title_lines} line(s) above the header skipped.")
    return list(dict.fromkeys(remarks))


def _sniff(path: Path) -> Source | None:
    with path.open("rb") as file:
        magic = file.read(len(NPY_MAGIC))
    if magic == NPY_MAGIC:
        return _triplet(path)
    layout = sniff_parquet(path) if magic.startswith(PARQUET_MAGIC) else sniff_text(path)
    return None if layout is None else Source(ENDINGS.sub("", path.name) or path.name, (path,), layout)


def _triplet(member: Path) -> Source | None:
    if (match := TRIPLET_MEMBER.fullmatch(member.name)) is None:
        return None
    labels, dense, sparse, remapped = (
        member.with_name(f"{match[1]}_{part}.npy") for part in ("labels", "dense", "sparse", "sparse_contig_freq")
    )
    if member == remapped and sparse.exists():
        return None
    paths = (labels, dense, remapped if remapped.exists() and not sparse.exists() else sparse)
    if absent := [path.name for path in paths if not path.exists()]:
        raise InputError(f"{member} is one of three files, but there is no {absent[0]} beside it.")
    return Source(match[1], paths, sniff_npy(paths))
