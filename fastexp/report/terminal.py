"""A report in the terminal, in at most 100 columns. Users' text is never read as markup."""

import textwrap
from collections.abc import Iterator

import rich.table
from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from fastexp.report import story, tables
from fastexp.report.report import Pair, Report
from fastexp.support.secrets import masked
from fastexp.support.terminal import PlainConsole

COLOURS = {"identical": "green", "equivalent": "green", "different": "red", "unsettled": "yellow"}
WIDTH, HEADER_WIDTH, COLUMN_GAP = 100, 10, 2


def show(report: Report, closing: str = "") -> None:
    """The tables, the remarks and `closing`, and last the verdicts."""
    console = PlainConsole()
    console.width = min(console.width, WIDTH) if console.is_terminal else WIDTH
    for table in (tables.costs(report), *tables.metrics(report), tables.parts(report), *tables.rankings(report)):
        for columns in _fitting(table, console.width) if table.rows else ():
            _print_table(console, table, columns)
    if remarks := [*story.remarks(report), *story.caveats(report.pairs)]:
        console.print()
    for remark in remarks:
        _print_prose(console, remark, hanging="  ")
    if closing:
        console.print(f"\n{closing}", soft_wrap=True)
    for winner in story.winners(report):
        console.print()
        _print_prose(console, winner, style="bold")
    for pair in report.pairs:
        _print_verdict(console, report, pair)


def _print_verdict(console: Console, report: Report, pair: Pair) -> None:
    console.print()
    _print_prose(console, f"Run {report.names[pair.candidate]} against run {report.names[pair.baseline]}", hanging="  ")
    verdict = pair.verdict
    _print_prose(console, verdict.reason.removesuffix(verdict.command), "  ", "  ", "dim")
    if verdict.command:  # In one piece, so that it can be pasted.
        console.print(f"    {verdict.command}", soft_wrap=True)
    if pair.flags:
        _print_prose(console, " ".join(pair.flags), "  ", "  ", "dim")
    _print_prose(console, story.in_full(pair), "  ", "  ", f"bold {COLOURS.get(verdict.name, 'magenta')}")


def _print_prose(console: Console, text: str, indent: str = "", hanging: str = "", style: str | None = None) -> None:
    """A path is never broken."""
    wrapper = textwrap.TextWrapper(console.width, indent, hanging, break_long_words=False, break_on_hyphens=False)
    console.print("\n".join(map(wrapper.fill, masked(text).splitlines())), style=style, soft_wrap=True)


def _fitting(table: tables.Table, width: int) -> Iterator[dict[int, int]]:
    """The columns and their widths, in groups that fit side by side. Each group starts with the first column."""
    first, *others = (
        min(max(map(cell_len, [*textwrap.wrap(header, HEADER_WIDTH, break_long_words=False), *cells])), width // 2)
        for header, *cells in zip(table.headers, *table.rows, strict=True)
    )
    group = {0: first}
    for k, own in enumerate(others, 1):
        if len(group) > 1 and sum(group.values()) + own + COLUMN_GAP * len(group) > width:
            yield group
            group = {0: first}
        if own:
            group[k] = own
    yield group


def _print_table(console: Console, table: tables.Table, columns: dict[int, int]) -> None:
    drawn = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for k, width in columns.items():
        header, is_text = Text(table.headers[k]), k < table.n_text_columns
        drawn.add_column(header, justify="left" if is_text else "right", overflow="fold", max_width=width)
    for row in table.rows:
        drawn.add_row(*(Text(masked(row[k])) for k in columns))
    console.print()
    console.print(drawn)
