"""Detecting the format of one file of a click log from its content."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fastexp.datasets.criteo.inputs.arrays import (
    NPY_MAGIC,
    PARQUET_MAGIC,
    ArrayLayout,
    parquet_schema,
    sniff_npy,
    sniff_parquet,
)
from fastexp.datasets.criteo.inputs.columns import LABEL_NAMES, OtherLayout
from fastexp.datasets.criteo.inputs.header import TableLayout, lacking, named_roles, sniff_table
from fastexp.datasets.criteo.inputs.proposal import sample_of
from fastexp.datasets.criteo.inputs.text import TextLayout, sniff_text
from fastexp.datasets.criteo.rows import IGNORED, LABEL
from fastexp.datasets.criteo.settings import Columns
from fastexp.datasets.files import refuse_archive
from fastexp.datasets.splits import unused_columns
from fastexp.formats.tables import refuse_workbook
from fastexp.formats.text import COMPRESSED
from fastexp.support.errors import InputError, listing

TRIPLET_MEMBER = re.compile(r"(.+)_(labels|dense|sparse|sparse_contig_freq)\.npy")
ENDINGS = re.compile(rf"(\.(txt|tsv|csv|parquet|pq))?{COMPRESSED}$", re.IGNORECASE)


@dataclass(frozen=True)
class Source:
    """A file, or the labels, dense and sparse files of a triplet."""

    stem: str
    paths: tuple[Path, ...]
    layout: TextLayout | ArrayLayout | TableLayout

    @property
    def path(self) -> Path:
        return self.paths[0]

    @property
    def labelled(self) -> bool:
        return LABEL in self.layout.roles

    @property
    def transformed(self) -> bool:
        return isinstance(self.layout, ArrayLayout) and self.layout.transformed

    @property
    def has_floats(self) -> bool:
        """Whether the dense values are read as float32, and not as int32."""
        return self.transformed or isinstance(self.layout, TableLayout)

    @property
    def is_empty(self) -> bool:
        return isinstance(self.layout, ArrayLayout) and not self.layout.n_rows

    @property
    def n_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.paths)


def open_source(path: Path, columns: Columns | None = None) -> Source:
    if not path.is_file():
        raise InputError(f"{path} must be a file.")
    if (source := sniff(path, columns)) is None:
        refuse_archive(path)
        refuse_workbook(path)
        raise not_a_log(path, columns)
    return source


def sniff(path: Path, columns: Columns | None) -> Source | None:
    """Return None for a file that is no click log: in Criteo's layout, or with `columns` if they are given."""
    with path.open("rb") as file:
        magic = file.read(len(NPY_MAGIC))
    layout: TextLayout | ArrayLayout | TableLayout | None
    if magic == NPY_MAGIC:
        return None if columns else _triplet(path)
    if not magic.startswith(PARQUET_MAGIC):
        layout = sniff_table(path, columns) if columns else sniff_text(path)
    elif columns:
        names, _, n_rows = parquet_schema(path)
        roles = named_roles(names, columns, path)
        layout = TableLayout(roles, names, columns, n_rows=n_rows) if roles else None
    else:
        layout = sniff_parquet(path)
    return None if layout is None else Source(ENDINGS.sub("", path.name) or path.name, (path,), layout)


def not_a_log(path: Path, columns: Columns | None) -> InputError:
    if not path.stat().st_size:
        return InputError(f"{path} is not a click log: it is empty.")
    if columns is None:
        return OtherLayout(
            path,
            f"{path} is not a click log in Criteo's layout: a label, 13 numbers and 26 hex ids, as text, Parquet or "
            "torchrec's npy files. Any other table needs a header, and is read by the names of its columns.",
        )
    if names := list(sample_of(path)):
        return lacking(path, names, columns)
    return InputError(
        f"{path} has no header with the columns {', '.join(columns.names[1:])}. It must be Parquet, or text whose "
        "cells are separated by commas, semicolons, tabs or bars."
    )


def unlabelled(path: Path, columns: Columns | None = None) -> InputError:
    start = f"{path} is unlabelled, so it can be scored with fastexp.predict but not trained on."
    if columns:
        return InputError(f"{start} {lacking(path, list(sample_of(path)), columns)}")
    return InputError(
        f"{start} In a header, the label's name is one of {', '.join(LABEL_NAMES)}. "
        "For another, set dataset.label, dataset.dense and dataset.categorical."
    )


def describe_sources(sources: Sequence[Source]) -> list[str]:
    """Warnings of what the files' layouts leave out or leave in doubt."""
    remarks = []
    for source in sources:
        layout = source.layout
        columns = zip(layout.names, layout.roles, strict=True)
        remarks += unused_columns([name for name, role in columns if role == IGNORED and name])
        text = layout.text if isinstance(layout, TableLayout) else layout
        if isinstance(text, TextLayout) and text.title_lines:
            remarks.append(f"{source.path.name}: {text.title_lines} line(s) above the header skipped.")
        if isinstance(layout, TableLayout) and layout.decimal_comma and not layout.columns.decimal:
            remarks.append("Commas in numbers are read as decimal marks. dataset.decimal=point overrides that.")
    return list(dict.fromkeys(remarks)) + _spellings(sources)


def _spellings(sources: Sequence[Source]) -> list[str]:
    """Programs that write text disagree on booleans and times, so those ids may not match Parquet's."""
    tables = [(source.path, source.layout) for source in sources if isinstance(source.layout, TableLayout)]
    parquet = [(path, layout) for path, layout in tables if not layout.text]
    if not 0 < len(parquet) < len(tables):
        return []
    path, layout = parquet[0]
    columns = zip(layout.names, layout.roles, parquet_schema(path)[1], strict=True)
    ids = {name: str(kind) for name, role, kind in columns if role > len(layout.columns.dense)}
    if not (names := [name for name, kind in ids.items() if kind.startswith(("bool", "time"))]):
        return []
    return [
        f"Parquet's ids in {listing(names)} are read like true or 2024-01-31 09:00:00. "
        "Where the text files spell them otherwise, they are other ids."
    ]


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
