"""Writing a report's files: JSON, Markdown and CSV, with nothing private in them."""

import csv
import io
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from fastexp.formats.tables import as_text
from fastexp.report import story, tables
from fastexp.report.page import to_html
from fastexp.report.terminal import show
from fastexp.runs.comparison import COMPARISON_FILE, Report
from fastexp.runs.folder import STEP_PHASES
from fastexp.support.config_keys import flatten
from fastexp.support.errors import InputError
from fastexp.support.files import atomic_write, read_json, to_json
from fastexp.support.outputs import OWN_FILES, overwriting, refuse_foreign, replacing
from fastexp.support.rendering import TextTable, markdown_list, markdown_text
from fastexp.support.secrets import masked
from fastexp.support.terminal import printable
from fastexp.support.trees import leaves, map_leaves

# Making a report's texts fit for a pull request: no secret, no absolute path and no control character.

ABSOLUTE_PATH = (
    r"(?:(?<![\w.:/\\~%*…<>)}-])/|(?<=://)/+|(?<=:)/(?!/)|(?<=-[IL])/|\b[A-Za-z]:\\)[\w.~@+-][^\s'\",:;()<>|\[\]]*"
)


class Sharing:
    """Call it on any text. A path becomes relative to the current folder or to the report's, or is cut to its name."""

    def __init__(self, report: Report, folder: Path) -> None:
        self._bases = [base for base in (Path.cwd().resolve(), folder.resolve().parent) if base.parent != base]
        values = {x for run in report.runs for _, x in leaves(run.config) if isinstance(x, str) and " " in x}
        known = {*values, *map(str, [*self._bases, Path.home()]), *(str(run.folder.path) for run in report.runs)}
        with_spaces = sorted(
            (text for text in known if " " in text and Path(text).is_absolute()), key=len, reverse=True
        )
        starts = [rf"{re.escape(text)}[^\s'\",:;()]*" for text in with_spaces]
        self._paths = re.compile("|".join([*starts, ABSOLUTE_PATH]))
        self._shared = cache(lambda text: printable(self._paths.sub(self._shortened, masked(text))))

    def __call__(self, text: str) -> str:
        return self._shared(text)

    def _shortened(self, match: re.Match[str]) -> str:
        path = Path(match[0])
        base = next((base for base in self._bases if path.is_relative_to(base)), None)
        if path == Path.home():
            return "~"
        return path.relative_to(base).as_posix() if base else f"…/{path.name}"


# A report as Markdown, for a pull request. Users' text is never read as markup.


def to_markdown(report: Report, share: Callable[[str], str]) -> str:
    def table(content: TextTable) -> str:
        shared: TextTable = map_leaves(str, share, content)
        return shared.as_markdown()

    def bullets(lines: list[str]) -> str:
        return markdown_list(list(map(share, lines)))

    commands = "\n".join(map(share, story.commands(report)))
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", commands))])
    settings = [*dict.fromkeys(map(story.setting, report.runs)), *story.machines(report)]
    details = [table(tables.costs(report)), table(story.config_differences(report)), bullets([*filter(None, settings)])]
    blocks = [
        f"### {markdown_text(share(story.headline(report)))}",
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


# All runs as one CSV. Users' text is never read as a formula.

RESULT_KEYS = (
    "status",
    "error",
    "steps",
    "samples_per_s",
    "peak_rss_mb",
    "peak_device_mb",
    "weights_sha256",
    "git_commit",
    "device",
    "libraries_mb",
    "other_load",
)


def to_csv(report: Report, share: Callable[[str], str]) -> str:
    """Return a row for each run: its result, its verdict as a candidate, its metrics, and its whole config."""
    pairs, rows = {pair.candidate: pair for pair in report.pairs}, []
    standings = {
        run: {"rank": k, "seconds_to_target": None if ranking.target is None else ranking.seconds_to_target(run)}
        for ranking in report.rankings[0]
        for k, run in enumerate(ranking.best_first, 1)
    }
    for run, name in report.names.items():
        row = {"run": name, "folder": str(run.folder.path), **{key: run.result.get(key) for key in RESULT_KEYS}}
        if pair := pairs.get(run):
            row |= {"baseline": report.names[pair.baseline], "verdict": pair.verdict.name}
            row |= {f"speedup_{key}": getattr(pair.speedup, key, None) for key in ("median", "low", "high")}
        row |= standings.get(run, {})
        if len(run.phase_times):
            row |= {
                f"{phase}_s_per_step": seconds
                for phase, seconds in zip(STEP_PHASES, run.phase_times.mean(0).tolist(), strict=True)
            }
        rows.append(
            row | flatten(run.result.get("prepare") or {}, "prepare.") | run.result["metrics"] | flatten(run.config)
        )

    rows = map_leaves(str, share, rows)
    columns, text = list(dict.fromkeys(key for row in rows for key in row)), io.StringIO()
    csv.writer(text).writerows([map(as_text, row) for row in (columns, *(map(row.get, columns) for row in rows))])
    return text.getvalue()


# Writing a report in all its forms.

OPENINGS = {COMPARISON_FILE: b"{", "report.html": b"<!doctype html>", "report.md": b"### ", "runs.csv": b"run,folder,"}


def report_paths(folder: Path) -> list[Path]:
    """Return the paths of a report's files, or stop if one of them is someone else's."""
    paths = [folder / name for name in OPENINGS]
    refuse_foreign(path for path in paths if not path.is_symlink() and not _is_unlisted_report(path))
    return paths


def _is_unlisted_report(path: Path) -> bool:
    """Format 1 may have no list of fastexp's own files. Its reports are known by comparison.json and their openings."""
    with suppress(OSError, InputError), path.open("rb") as file:
        has_list = (path.parent / OWN_FILES).exists()
        is_report = {"format", "pairs"} <= read_json(path.with_name(COMPARISON_FILE)).keys()
        return is_report and not has_list and file.read(20).startswith(OPENINGS[path.name])
    return False


def publish(report: Report, folder: Path, last_words: str = "") -> None:
    """Write the report's files, and show it."""
    share = Sharing(report, folder)
    texts = (
        to_json(report.as_json(folder, share), indent=2) + "\n",
        to_html(report, share),
        to_markdown(report, share),
        to_csv(report, share),
    )
    try:
        paths = report_paths(folder)
        with overwriting(True, ""), replacing(*paths):
            for path, text in zip(paths, texts, strict=True):
                with atomic_write(path, follow_link=False) as file:
                    file.write(text.encode(errors="backslashreplace"))
    except (OSError, InputError):
        show(report)
        raise
    show(report, f"The report is {folder / 'report.html'}\n{last_words}".rstrip())
