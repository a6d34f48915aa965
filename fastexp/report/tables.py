"""A report's tables and remarks as plain text, which the terminal, the page and the Markdown all show."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fastexp.report.pairing import differing_parts
from fastexp.report.report import Pair, Report
from fastexp.report.runs import Run
from fastexp.report.speedup import BETWEEN_PROCESSES, OVERLAP_FLAG, overlap
from fastexp.report.verdicts import describe_checks
from fastexp.run_folder import STEP_PHASES
from fastexp.support.errors import listing

METRICS_SIDE_BY_SIDE = 3
NEGLIGIBLE_SHARE = 0.05
UNITS = {"host": "MiB", "GPU": "MiB on the GPU"}


class Table(NamedTuple):
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    n_text_columns: int = 1
    """The others hold numbers."""


def verdicts(report: Report) -> Table:
    rows = [
        (report.names[p.baseline], report.names[p.candidate], p.verdict.name, speedup(p), memory(p))
        for p in report.pairs
    ]
    return Table(["baseline", "candidate", "verdict", "speed-up (95% interval)", "peak memory"], rows, 4)


def speedup(pair: Pair) -> str:
    if pair.speedup is None:
        return "too few steps" if pair.verdict.passed else "-"
    s = pair.speedup
    return f"{s.median:.2f}x ({s.low:.2f} to {s.high:.2f}, over {s.n:,} {s.over})"


def memory(pair: Pair) -> str:
    if pair.verdict.name in ("different", "incomparable"):
        return "-"
    before, after = pair.baseline.peaks_mb, pair.candidate.peaks_mb
    return ", ".join(f"{after[where] - before[where]:+,.0f} {UNITS[where]}" for where in before if where in after)


def reasons(report: Report) -> list[str]:
    """Why each verdict is what it is, and what to bear in mind."""
    said = ((pair, text) for pair in report.pairs for text in [pair.verdict.reason, *pair.flags])
    lines = [f"{report.names[pair.candidate]}: {text}" if report.pairs[1:] else text for pair, text in said]
    return [*lines, *caveats(report.pairs)]


def caveats(pairs: Sequence[Pair]) -> list[str]:
    varied = dict.fromkeys(part for pair in pairs for part in differing_parts(pair.baseline, pair.candidate))
    others = dict.fromkeys(part for pair in pairs for part in pair.candidate.impls if part not in varied)
    lines = [f"Pairs varied: {', '.join(varied) or 'none'}.{f' Not varied: {listing([*others])}.' if others else ''}"]
    if any(pair.speedup and pair.speedup.over == "steps" for pair in pairs):
        lines.append(
            "One pair of runs cannot show the noise between processes, so an interval over steps allows a guessed "
            f"{BETWEEN_PROCESSES - 1:.0%} for it. To measure it, put seed=0,1,2,3,4 before the impl."
        )
    return lines if pairs else []


def parts(report: Report) -> Table:
    """For pairs that differ in one part: what it bought, beside the most that any rewrite of it could."""
    rows = []
    for pair in report.pairs:
        part, *others = differing_parts(pair.baseline, pair.candidate) or [""]
        if others or (share := pair.baseline.share_of_step(part)) is None:
            continue
        saved_ms = 1e3 * (pair.baseline.step_s - pair.candidate.step_s)
        ceiling = f"{1 / (1 - share):.2f}x" if share < 0.99 else "-"
        remark = "too small a share to matter" if share < NEGLIGIBLE_SHARE else ""
        remark = "breaks parity" if pair.verdict.name == "different" else remark
        bought = (
            (f"{saved_ms:.1f}", "{median:.2f}x ({low:.2f} to {high:.2f})".format(**vars(pair.speedup)))
            if pair.speedup
            else ("-", "-")
        )
        rows.append(
            (
                part,
                report.names[pair.candidate],
                pair.verdict.name,
                remark,
                *bought,
                memory(pair),
                f"{share:.0%}",
                ceiling,
            )
        )
    headers = [
        "part",
        "run",
        "verdict",
        "",
        "ms saved a step",
        "speed-up",
        "peak memory",
        "share of the step",
        "at most",
    ]
    return Table(headers, rows, 4)


def costs(report: Report) -> Table:
    runs = [run for run in report.runs if run.result["steps"] and run.result["peak_rss_mb"]]  # Not the killed.
    phases = [k for k in range(len(STEP_PHASES)) if any(run.phase_times[:, k].any() for run in runs)]
    titles = {"host": "peak MiB", "GPU": "GPU MiB"}
    memories = {title: where for where, title in titles.items() if any(where in run.peaks_mb for run in runs)}
    rows = []
    for run in runs:
        means = 1e3 * run.phase_times.mean(0) if len(run.phase_times) else None
        times = [""] * (len(phases) + 1) if means is None else [f"{ms:.1f}" for ms in (means.sum(), *means[phases])]
        peaks = [f"{run.peaks_mb[where]:,.0f}" if where in run.peaks_mb else "" for where in memories.values()]
        preparing = "{time_s:.1f} s, {peak_rss_mb:,.0f} MiB".format(**run.result["prepare"] or {})
        rows.append([report.names[run], f"{run.result['steps']:,}", *times, *peaks, preparing])
    return Table(["run", "steps", "ms/step", *(STEP_PHASES[k] for k in phases), *memories, "preparing"], rows)


def metrics(report: Report) -> Iterator[Table]:
    """A table for each kind of task, and for each split where both would not fit side by side.

    Runs that differ only in their seeds share a row, of the mean and the standard deviation.
    """
    scored = [run for run in report.runs if run.result["metrics"]]
    for headlines in dict.fromkeys(tuple(run.result["headline_metrics"]) for run in scored):
        groups = defaultdict(list)
        for run in (run for run in scored if tuple(run.result["headline_metrics"]) == headlines):
            groups[run.identity_but_for_seed].append(run)
        rows = [
            row
            for runs in groups.values()
            for row in ([runs] if len({run.config["seed"] for run in runs}) == len(runs) else [[run] for run in runs])
        ]
        for splits in [("val", "test")] if len(headlines) <= METRICS_SIDE_BY_SIDE else [("val",), ("test",)]:
            wanted = (f"{split}/{name}" for split in splits for name in headlines)
            if keys := [key for key in wanted if any(key in runs[0].result["metrics"] for runs in rows)]:
                yield Table(
                    ["run", *keys], [[_name(report, runs), *(_score(runs, key) for key in keys)] for runs in rows]
                )


def _name(report: Report, runs: list[Run]) -> str:
    if len(runs) == 1:
        return report.names[runs[0]]
    shared = [word for word in report.names[runs[0]].split() if all(word in report.names[run].split() for run in runs)]
    return " ".join([*shared, f"({len(runs)} seeds)"])


def _score(runs: list[Run], key: str) -> str:
    values = [run.result["metrics"].get(key, math.nan) for run in runs]
    if None in values or any(map(math.isnan, values)):
        return "undefined" if None in values else ""
    return f"{statistics.mean(values):#.4g}{f' ± {statistics.stdev(values):.2g}' if values[1:] else ''}"


def remarks(report: Report) -> list[str]:
    lines = [f"{metric}: {text}" for run in report.runs for metric, text in run.result.get("signatures", {}).items()]
    if any(run.data.get("synthetic") for run in report.runs):
        lines.append("The metrics are of synthetic demo data. Set dataset.path to train on your own.")
    for run, name in report.names.items():
        if not run.finished:
            lines.append(f"{name}: {run.result['status']}. {run.result['error'] or ''}".rstrip())
        elif run.checks:
            lines.append(f"{name}: {describe_checks(run.checks)}.")
        if run.resumed_from:
            lines.append(f"{name}: resumed after step {listing(list(map(str, run.resumed_from)))}.")
    if not report.pairs and any(overlap(a, b) for a in report.runs for b in report.runs):
        lines.append(OVERLAP_FLAG)
    return list(dict.fromkeys(lines))
