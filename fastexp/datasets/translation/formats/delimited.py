"""Sentence pairs in TSV and CSV."""

import re
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path
from statistics import median

from fastexp.datasets.splits import unused_columns
from fastexp.datasets.translation.formats.fields import Fields
from fastexp.formats.tables import MAX_TITLE_LINES, SAMPLE_LINES, Row, read_rows, separator_of
from fastexp.support.errors import InputError


def read_delimited(
    path: Path, fields: Fields, note: Callable[[str], None], *, is_csv: bool, is_reversed: bool
) -> Iterator[tuple[str, str]]:
    """Yield the sentence pairs. Without a header the source is the first column, or the second if `is_reversed`."""
    rows = read_rows(path, separator_of(path) if is_csv else "\t")
    sample = list(islice(rows, SAMPLE_LINES))
    if not sample:
        return
    header = next((k for k, row in enumerate(sample[:MAX_TITLE_LINES]) if fields.among(row.cells)), None)
    widths = [len(row.cells) for row in sample[:MAX_TITLE_LINES]]
    first = next((k for k, width in enumerate(widths) if width > 1), 0) if header is None else header
    if first:
        note(f"{path.name}: what precedes line {sample[first].line} is taken for a title, and left out.")
    top = sample[first]
    if header is None:
        source, target = _unnamed_columns(path, sample[first:], fields, is_reversed)
        if not fields.columns:
            note(
                f"{path.name} has no header, so its {'second' if source else 'first'} column is taken for "
                f"{fields.source}, as in {top.cells[source][:40]!r}, and its {'first' if source else 'second'} for "
                f"{fields.target}. dataset.columns changes that."
            )
    else:
        source, target = fields.require(top.cells, f"{path}, line {top.line}")

    width = len(top.cells)
    others = [
        k
        for k in range(width)
        if k not in (source, target) and any("".join(r.cells[k : k + 1]).strip() for r in sample)
    ]
    for text in unused_columns([(header is not None and top.cells[k].strip()) or f"column {k + 1}" for k in others]):
        note(text)
    for line, cells in chain(sample[first + (header is not None) :], rows):
        if len(cells) != width and (len(cells) < width or any(map(str.strip, cells[width:]))):
            raise InputError(
                f"{path}, line {line}: it has {len(cells)} column(s), but line {top.line} has {width}. "
                "A sentence that contains the separator or a line break must be in double quotes."
            )
        yield cells[source].strip(), cells[target].strip()


def _unnamed_columns(path: Path, sample: list[Row], fields: Fields, is_reversed: bool) -> tuple[int, int]:
    top, *below = sample
    where, names = f"{path}, line {top.line}", [cell.strip()[:40] for cell in top.cells]
    if len(names) < 2:
        raise InputError(f"{where}: it has one column, but a table needs two, with tabs between them in TSV.")
    is_wordy = bool(below) and median(len(" ".join(row.cells).split()) for row in below) >= 2 * len(names)
    names_one = not {name.lower() for name in names}.isdisjoint((fields.source.lower(), fields.target.lower()))
    if fields.columns or names_one or (is_wordy and all(re.fullmatch(r"([\w.-]*\w)?", name) for name in names)):
        return fields.require(names, where)
    if any(all(re.fullmatch(r"[\d.\s]*", "".join(row.cells[k : k + 1])) for row in sample) for k in (0, 1)):
        raise InputError(
            f"{where}: the first two columns are not both text. Choose two, from 0: 'dataset.columns=[1,3]'."
        )
    return (1, 0) if is_reversed else (0, 1)
