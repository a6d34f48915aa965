"""A report in the terminal. Users' text is never read as markup."""

import rich.table
from rich import box
from rich.console import Console
from rich.text import Text

from fastexp.report import tables
from fastexp.report.report import Report

COLOURS = {"identical": "green", "equivalent": "green", "different": "red", "unsettled": "yellow"}
PIPE_WIDTH = 200


def show(report: Report) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = PIPE_WIDTH
    for table in (tables.costs(report), *tables.metrics(report)):
        _print_table(console, table)
    _print_lines(console, tables.remarks(report))
    for table in (tables.parts(report), tables.verdicts(report)):
        _print_table(console, table)
    _print_lines(console, tables.reasons(report))


def _print_table(console: Console, table: tables.Table) -> None:
    drawn = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for k, header in enumerate(table.headers):
        drawn.add_column(Text(header), justify="left" if k < table.n_text_columns else "right", overflow="fold")
    for row in table.rows:
        styles = (
            f"bold {COLOURS.get(cell, 'magenta')}" * (header == "verdict")
            for header, cell in zip(table.headers, row, strict=True)
        )
        drawn.add_row(*map(Text, row, styles))
    if table.rows:
        console.print()
        console.print(drawn)


def _print_lines(console: Console, lines: list[str]) -> None:
    if text := "\n".join(lines):
        console.print(f"\n{text}", soft_wrap=True)
