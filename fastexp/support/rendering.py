"""Tables and lists of text, for the terminal and as Markdown. Users' text is never read as markup."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import rich.table
from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from fastexp.support.secrets import masked

HEADER_WIDTH, COLUMN_GAP = 10, 2


class TextTable(NamedTuple):
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    n_text_columns: int = 1
    """The others hold numbers."""

    def as_markdown(self) -> str:
        rule = ["---" if k < self.n_text_columns else "--:" for k in range(len(self.headers))]
        rows = [map(markdown_text, self.headers), rule, *(map(markdown_text, row) for row in self.rows)]
        return "\n".join(f"| {' | '.join(row)} |" for row in rows) if self.rows else ""

    def as_text(self, *, with_headers: bool = True) -> str:
        rows = [self.headers, *self.rows] if with_headers else self.rows
        widths = [max(map(len, column)) + COLUMN_GAP for column in zip(*rows, strict=True)]
        return "\n".join("".join(map(str.rjust, row, widths)) for row in rows)

    def print(self, console: Console) -> None:
        """Print it after a blank line, in several parts if it is wider than the console."""
        for columns in self._fitting(console.width) if self.rows else ():
            drawn = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
            for k, width in columns.items():
                header, is_text = Text(self.headers[k]), k < self.n_text_columns
                drawn.add_column(header, justify="left" if is_text else "right", overflow="fold", max_width=width)
            for row in self.rows:
                drawn.add_row(*(Text(masked(row[k])) for k in columns))
            console.print()
            console.print(drawn)

    def _fitting(self, width: int) -> Iterator[dict[int, int]]:
        """Yield the columns and their widths, in groups that fit side by side. Each starts with the first column."""
        widths = []
        for header, *cells in zip(self.headers, *self.rows, strict=True):
            lines = [*textwrap.wrap(header, HEADER_WIDTH, break_long_words=False), *cells]
            widths.append(min(max(map(cell_len, lines)), width // 2))
        group = {0: widths[0]}
        for k, own in enumerate(widths[1:], 1):
            if len(group) > 1 and sum(group.values()) + own + COLUMN_GAP * len(group) > width:
                yield group
                group = {0: widths[0]}
            if own:
                group[k] = own
        yield group


def markdown_list(lines: Sequence[str]) -> str:
    return "\n".join(f"- {re.sub(r'^([-+]|[0-9]+[.)])', _as_entities, markdown_text(line))}" for line in lines)


def markdown_text(text: str) -> str:
    """Escape Markdown's marks. An underscore inside a word has no meaning, so keys stay readable."""
    return re.sub(r"[\\`*\[\]<>&|~$#!]|\b_|_\b", _as_entities, " ".join(text.split()))


def _as_entities(match: re.Match[str]) -> str:
    return "".join(f"&#{ord(character)};" for character in match[0])
