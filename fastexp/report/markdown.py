"""A report as Markdown, for a pull request. Users' text is never read as markup."""

import re
from collections.abc import Callable

from fastexp.report import story, tables
from fastexp.report.report import Report
from fastexp.support.trees import map_leaves


def to_markdown(report: Report, share: Callable[[str], str]) -> str:
    def table(content: tables.Table) -> str:
        return _table(map_leaves(str, share, content))

    def bullets(lines: list[str]) -> str:
        return _list(list(map(share, lines)))

    commands = "\n".join(map(share, story.commands(report)))
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", commands))])
    settings = [*dict.fromkeys(map(story.setting, report.runs)), *story.machines(report)]
    details = [table(tables.costs(report)), table(story.config_differences(report)), bullets([*filter(None, settings)])]
    blocks = [
        f"### {_text(share(story.headline(report)))}",
        table(tables.verdicts(report)),
        bullets([*story.reasons(report), *story.winners(report)]),
        *map(table, tables.rankings(report)),
        table(tables.parts(report)),
        *map(table, tables.metrics(report)),
        bullets([*story.remarks(report), *story.warnings(*report.runs)]),
        "<details><summary>Costs, settings and hardware</summary>",
        *details,
        "</details>",
        f"{fence}sh\n{commands}\n{fence}",
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _table(table: tables.Table) -> str:
    rule = ["---" if k < table.n_text_columns else "--:" for k in range(len(table.headers))]
    rows = [map(_text, table.headers), rule, *(map(_text, row) for row in table.rows)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows) if table.rows else ""


def _list(lines: list[str]) -> str:
    return "\n".join(
        f"- {re.sub(r'^([-+]|[0-9]+[.)])', lambda start: _entities(start[0]), _text(line))}" for line in lines
    )


def _text(text: str) -> str:
    """An underscore inside a word has no meaning, so keys stay readable."""
    return re.sub(r"[\\`*\[\]<>&|~$#!]|\b_|_\b", lambda mark: _entities(mark[0]), " ".join(text.split()))


def _entities(characters: str) -> str:
    return "".join(f"&#{ord(character)};" for character in characters)
