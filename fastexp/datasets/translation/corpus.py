"""A folder of line-aligned files, such as train.de and train.en."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from fastexp.datasets.stored import RawFiles
from fastexp.support.errors import InputError, listing
from fastexp.support.text import read_lines

SPLIT_NAMES = {"train": ("train",), "val": ("valid", "val", "dev", "validation"), "test": ("test",)}


def find_corpus(folder: Path, source: str, target: str) -> RawFiles:
    """Files named SPLIT.LANG or SPLIT.LANG-LANG.LANG, perhaps ending in .txt or .gz, in the roles "SPLIT/SIDE"."""
    if not folder.is_dir():
        raise InputError(
            f"dataset.path must be a folder with train.{source} and train.{target}, not the file {folder}."
        )
    files = sorted(path for path in folder.iterdir() if not path.is_dir() and not path.name.startswith("."))
    pair = "|".join(re.escape(f".{a}-{b}") for a, b in [(source, target), (target, source)])

    def named(stem: str, language: str) -> list[Path]:
        pattern = re.compile(rf"({stem})({pair})?\.{re.escape(language)}(\.txt)?(\.gz)?", re.IGNORECASE)
        return [path for path in files if pattern.fullmatch(path.name)]

    by_role: dict[str, Path] = {}
    for split, names in SPLIT_NAMES.items():
        sides = {language: named("|".join(names), language) for language in (source, target)}
        if split != "train" and not any(sides.values()):
            continue
        for side, (language, found) in zip(("source", "target"), sides.items(), strict=True):
            if not found:
                raise InputError(
                    f"{folder} has no {names[0]}.{language}; it holds {_listing(files)}. Each split needs a file "
                    f"for dataset.source ({source}) and one for dataset.target ({target})."
                )
            if len(found) > 1:
                raise InputError(f"{folder} has several files for {names[0]}.{language}: {_listing(found)}. Keep one.")
            by_role[f"{split}/{side}"] = found[0]

    unused = sorted({*named(".*", source), *named(".*", target)} - {*by_role.values()})
    notes = [f"Left out, as not named train, valid or test: {_listing(unused)}."] if unused else []
    return RawFiles(by_role, notes)


def _listing(files: list[Path]) -> str:
    return listing([path.name for path in files]) or "no files"


@dataclass(frozen=True)
class ParallelText:
    """Two files that are known to be valid and equally long. Iterating gives the pairs with text on both sides."""

    source: Path
    target: Path
    n_lines: int
    n_pairs: int

    @classmethod
    def check(cls, source: Path, target: Path, limit: int | None = None) -> "ParallelText":
        n_sources, n_targets = (sum(1 for _ in read_lines(path)) for path in (source, target))
        if n_sources != n_targets:
            raise InputError(
                f"{source} has {n_sources:,} lines, but {target} has {n_targets:,}. "
                "Each line of one must translate the same line of the other, blank lines included."
            )
        if n_sources == 1 and "\r" in next(read_lines(source)):
            raise InputError(f"{source} seems to end its lines with CR alone. Save it with LF or CRLF.")
        n_lines = min(n_sources, limit or n_sources)
        return cls(source, target, n_lines, sum(1 for _ in cls(source, target, n_lines, 0)))

    def __iter__(self) -> Iterator[tuple[str, str]]:
        lines = islice(zip(read_lines(self.source), read_lines(self.target), strict=True), self.n_lines)
        return (pair for pair in lines if all(pair))
