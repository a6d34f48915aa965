"""Line-aligned text: one file per language, one sentence per line."""

from collections.abc import Iterable, Iterator
from itertools import zip_longest
from pathlib import Path

from fastexp.formats.text import CR_ALONE, read_lines
from fastexp.support.errors import InputError


def read_aligned(source: Path, target: Path, sources: Iterable[str] | None = None) -> Iterator[tuple[str, str]]:
    """Yield the sentence pairs. If the file `source` is a table, pass its source column as `sources`."""
    first, second, number = "", "", 0
    lines = zip_longest(read_lines(source) if sources is None else sources, read_lines(target))
    for number, (first, second) in enumerate(lines, 1):
        if first is None or second is None:
            longer = number + sum(1 for _ in lines)
            counts = (number - 1, longer) if first is None else (longer, number - 1)
            raise unequal_counts(source, target, *counts)
        if number == 1 and first and second.startswith(f"{first}\t"):
            raise InputError(f"{target} seems to hold both sides of each pair. To read it as a table, name it .tsv.")
        yield first, second
    if number == 1 and "\r" in first:
        raise InputError(f"{source} {CR_ALONE}")


def unequal_counts(source: Path, target: Path, n_sources: int, n_targets: int) -> InputError:
    return InputError(
        f"{source} has {n_sources:,} lines, but {target} has {n_targets:,}. "
        "Each line of one must translate the same line of the other, blank lines included."
    )
