"""A report as tables in the terminal. Users' text is never read as markup."""

import os
from collections.abc import Iterable, Iterator, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fastexp.report.pairing import differing_parts
from fastexp.report.report import Pair, Report
from fastexp.report.runs import Run
from fastexp.report.speedup import OVERLAP_FLAG, overlap
from fastexp.report.verdicts import describe_checks
from fastexp.run_folder import STEP_PHASES
from fastexp.support.errors import listing

COLOURS = {"identical": "green", "equivalent": "green", "different": "red", "unsettled": "yellow"}
PIPE_WIDTH = 200
METRICS_SIDE_BY_SIDE = 3


def show(report: Report) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = PIPE_WIDTH
    names = _names(report.runs)
    tables = [_costs(report.runs, names), *_metrics(report.runs, names)]
    for table in tables:
        if table.rows:
            console.print()
            console.print(table)
    _print_lines(console, _remarks(report, names))

    if report.pairs:
        rows = [(names[p.baseline], names[p.candidate], _verdict(p), _speedup(p), _memory(p)) for p in report.pairs]
        console.print()
        console.print(_table(["baseline", "candidate", "verdict", "speed-up (95% interval)", "peak memory"], rows, 4))
        said = ((pair, text) for pair in report.pairs for text in [pair.verdict.reason, *pair.flags])
        lines = [f"{names[pair.candidate]}: {text}" if report.pairs[1:] else text for pair, text in said]
        _print_lines(console, [*lines, *_caveats(report.pairs)])


def _caveats(pairs: Sequence[Pair]) -> list[str]:
    varied = dict.fromkeys(part for pair in pairs for part in differing_parts(pair.baseline, pair.candidate))
    others = dict.fromkeys(part for pair in pairs for part in pair.candidate.impls if part not in varied)
    lines = [f"Pairs varied: {', '.join(varied) or 'none'}.{f' Not varied: {listing([*others])}.' if others else ''}"]
    if any(pair.speedup and pair.speedup.over == "steps" for pair in pairs):
        lines.append("An interval over steps leaves out the noise between runs. Add seed=0,1,2 to include it.")
    return lines


def _names(runs: Sequence[Run]) -> dict[Run, str]:
    """Each run's folder, and those of its overrides that not all runs have."""
    parent = os.path.commonpath([run.folder.path.parent for run in runs])
    shared = set.intersection(*(set(run.result["overrides"]) for run in runs))
    names = {}
    for run in runs:
        own = [override for override in run.result["overrides"] if override not in shared]
        names[run] = " ".join([run.folder.path.relative_to(parent).as_posix(), *own])
    return names


def _costs(runs: Sequence[Run], names: dict[Run, str]) -> Table:
    timed = [run for run in runs if len(run.phase_times)]
    phases = [k for k in range(len(STEP_PHASES)) if any(run.phase_times[:, k].any() for run in timed)]
    memories = {"peak MB": "peak_rss_mb", "GPU MB": "peak_device_mb"}
    memories = {title: key for title, key in memories.items() if any(run.result.get(key) for run in runs)}
    rows = []
    for run in (run for run in runs if run.result["steps"] and run.result["peak_rss_mb"]):  # Not the killed.
        means = 1e3 * run.phase_times.mean(0) if run in timed else None
        times = [""] * (len(phases) + 1) if means is None else [f"{ms:.1f}" for ms in (means.sum(), *means[phases])]
        prepare = run.result["prepare"]
        preparing = f"{prepare['time_s']:.1f} s, {prepare['peak_rss_mb']:,.0f} MB"
        memory = [f"{run.result[key]:,.0f}" if run.result.get(key) else "" for key in memories.values()]
        rows.append([names[run], f"{run.result['steps']:,}", *times, *memory, preparing])
    return _table(["run", "steps", "ms/step", *(STEP_PHASES[k] for k in phases), *memories, "preparing"], rows)


def _metrics(runs: Sequence[Run], names: dict[Run, str]) -> Iterator[Table]:
    """A table for each kind of task, and for each split where both would not fit side by side."""
    scored = [run for run in runs if run.result["metrics"]]
    for headlines in dict.fromkeys(tuple(run.result["headline_metrics"]) for run in scored):
        alike = [run for run in scored if tuple(run.result["headline_metrics"]) == headlines]
        for splits in [("val", "test")] if len(headlines) <= METRICS_SIDE_BY_SIDE else [("val",), ("test",)]:
            wanted = (f"{split}/{name}" for split in splits for name in headlines)
            if keys := [key for key in wanted if any(key in run.result["metrics"] for run in alike)]:
                yield _table(["run", *keys], ([names[run], *(_score(run, key) for key in keys)] for run in alike))


def _score(run: Run, key: str) -> str:
    if key not in run.result["metrics"]:
        return ""
    return "undefined" if (value := run.result["metrics"][key]) is None else f"{value:#.4g}"


def _remarks(report: Report, names: dict[Run, str]) -> list[str]:
    lines = [f"{metric}: {text}" for run in report.runs for metric, text in run.result.get("signatures", {}).items()]
    if any(run.result["data"] and run.result["data"]["synthetic"] for run in report.runs):
        lines.append("The metrics are of synthetic demo data. Set dataset.path to train on your own.")
    for run in report.runs:
        if not run.finished:
            lines.append(f"{names[run]}: {run.result['status']}. {run.result['error'] or ''}".rstrip())
        elif run.result["checks"]:
            lines.append(f"{names[run]}: {describe_checks(run.result['checks'])}.")
        if run.resumed_from:
            lines.append(f"{names[run]}: resumed after step {listing(list(map(str, run.resumed_from)))}.")
    if not report.pairs and any(overlap(a, b) for a in report.runs for b in report.runs):
        lines.append(OVERLAP_FLAG)
    return list(dict.fromkeys(lines))


def _verdict(pair: Pair) -> Text:
    return Text(pair.verdict.name, style=f"bold {COLOURS.get(pair.verdict.name, 'magenta')}")


def _speedup(pair: Pair) -> str:
    if pair.speedup is None:
        return "too few steps" if pair.verdict.passed else "-"
    s = pair.speedup
    return f"{s.median:.2f}x ({s.low:.2f} to {s.high:.2f}, over {s.n:,} {s.over})"


def _memory(pair: Pair) -> str:
    if pair.verdict.name in ("different", "incomparable"):
        return "-"
    before, after = pair.baseline.result, pair.candidate.result
    units = {"peak_rss_mb": "MB", "peak_device_mb": "MB on the GPU"}
    known = [key for key in units if before.get(key) and after.get(key)]
    return ", ".join(f"{after[key] - before[key]:+,.0f} {units[key]}" for key in known)


def _table(headers: Sequence[str], rows: Iterable[Sequence[str | Text]], n_text_columns: int = 1) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for k, header in enumerate(headers):
        table.add_column(Text(header), justify="left" if k < n_text_columns else "right", overflow="fold")
    for row in rows:
        table.add_row(*(Text(cell) if isinstance(cell, str) else cell for cell in row))
    return table


def _print_lines(console: Console, lines: Iterable[str]) -> None:
    if text := "\n".join(lines):
        console.print(f"\n{text}", soft_wrap=True)
