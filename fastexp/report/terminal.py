"""A report in the terminal, in at most 100 columns. Users' text is never read as markup."""

import textwrap

from rich.console import Console

from fastexp.report import story, tables
from fastexp.runs.comparison import Report, RunComparison
from fastexp.support.secrets import masked
from fastexp.support.terminal import PlainConsole

COLOURS = {"identical": "green", "equivalent": "green", "different": "red", "unsettled": "yellow"}
WIDTH = 100


def show(report: Report, closing: str = "") -> None:
    """Print the tables, the remarks and `closing`, and last the verdicts."""
    console = PlainConsole()
    console.width = min(console.width, WIDTH) if console.is_terminal else WIDTH
    for table in (tables.costs(report), *tables.metrics(report), tables.parts(report), *tables.rankings(report)):
        table.print(console)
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


def _print_verdict(console: Console, report: Report, pair: RunComparison) -> None:
    console.print()
    _print_prose(console, f"Run {report.names[pair.candidate]} against run {report.names[pair.baseline]}", hanging="  ")
    verdict = pair.verdict
    _print_prose(console, verdict.reason.removesuffix(verdict.command), "  ", "  ", "dim")
    if verdict.command:  # In one piece, so that it can be pasted.
        console.print(f"    {verdict.command}", soft_wrap=True)
    if pair.flags:
        _print_prose(console, " ".join(pair.flags), "  ", "  ", "dim")
    _print_prose(console, pair.in_full(), "  ", "  ", f"bold {COLOURS.get(verdict.name, 'magenta')}")


def _print_prose(console: Console, text: str, indent: str = "", hanging: str = "", style: str | None = None) -> None:
    # A path is never broken.
    wrapper = textwrap.TextWrapper(console.width, indent, hanging, break_long_words=False, break_on_hyphens=False)
    console.print("\n".join(map(wrapper.fill, masked(text).splitlines())), style=style, soft_wrap=True)
