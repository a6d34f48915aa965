"""A report's tables as plain text, which the terminal, the page and the Markdown all show."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fastexp.report.pairing import differing_parts
from fastexp.report.report import Pair, Report
from fastexp.report.runs import Run
from fastexp.run_folder import STEP_PHASES

SPEEDS_SHOWN = 2
METRICS_SIDE_BY_SIDE = 6
NEGLIGIBLE_SHARE = 0.05
UNITS = {"host": "MiB", "GPU": "MiB on the GPU"}
MEMORY_HEADERS = ("peak memory", "data and tensors")


class Table(NamedTuple):
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    n_text_columns: int = 1
    """The others hold numbers."""


def verdicts(report: Report) -> Table:
    rows = [
        (report.names[p.baseline], report.names[p.candidate], p.verdict.name, speedup(p), memory(p), data_memory(p))
        for p in report.pairs
    ]
    return Table(["baseline", "candidate", "verdict", "speed-up (95% interval)", *MEMORY_HEADERS], rows, 4)


def speedup(pair: Pair) -> str:
    if pair.speedup is None:
        return "not timed" if pair.verdict.passed else "-"
    s = pair.speedup
    return f"{s.median:.2f}x ({s.low:.2f} to {s.high:.2f}, over {s.n:,} {s.over})"


def memory(pair: Pair) -> str:
    if not pair.verdict.is_comparable:
        return "-"
    before, after = pair.baseline.peaks_mb, pair.candidate.peaks_mb
    return ", ".join(f"{after[where] - before[where]:+,.0f} {UNITS[where]}" for where in before if where in after)


def data_memory(pair: Pair) -> str:
    """The change in the host's peak, without what loading libraries took."""
    before, after = pair.baseline.data_mb, pair.candidate.data_mb
    return (
        "-" if before is None or after is None or not pair.verdict.is_comparable else f"{round(after - before):+,} MiB"
    )


def parts(report: Report) -> Table:
    """For comparisons in which one component differs: what it bought, beside the most that any rewrite of it could."""
    rows = []
    for pair in report.pairs:
        part, *others = differing_parts(pair.baseline, pair.candidate) or [""]
        if others or (share := pair.baseline.share_of_step(part)) is None:
            continue
        saved_ms = 1e3 * (pair.baseline.step_s - pair.candidate.step_s)
        ceiling = f"{1 / (1 - share):.2f}x" if share < 0.99 else "-"
        remark = "breaks parity" if pair.verdict.name == "different" else ""
        if share < NEGLIGIBLE_SHARE and not remark:
            remark = "too small a share to matter"
        bought = "-", "-"
        if s := pair.speedup:
            bought = f"{saved_ms:.1f}", f"{s.median:.2f}x ({s.low:.2f} to {s.high:.2f})"
        named = report.names[pair.candidate], part, pair.verdict.name, remark
        rows.append((*named, *bought, memory(pair), data_memory(pair), f"{share:.0%}", ceiling))
    figures = "ms saved a step", "speed-up", *MEMORY_HEADERS, "share of the step", "at most"
    return Table(["run", "component", "verdict", "", *figures], rows, 4)


def costs(report: Report) -> Table:
    runs = [run for run in report.runs if run.result["steps"] and run.peaks_mb]  # Not the killed.
    phases = [k for k in range(len(STEP_PHASES)) if any(run.phase_times[:, k].any() for run in runs)]
    sizes = {
        "peak MiB": {run: run.peaks_mb.get("host") for run in runs},
        "data MiB": {run: run.data_mb for run in runs},
        "GPU MiB": {run: run.peaks_mb.get("GPU") for run in runs},
    }
    memories = {title: by_run for title, by_run in sizes.items() if any(by_run.values())}
    rows = []
    for run in runs:
        times = [""] * (len(phases) + 1)
        if run.step_s:
            times = [
                f"{1e3 * seconds:.1f}" for seconds in (run.step_s, *(run.phase_times[:, k].mean() for k in phases))
            ]
        peaks = ["" if by_run[run] is None else f"{by_run[run]:,.0f}" for by_run in memories.values()]
        cost = run.result["prepare"] or {}
        preparing = f"{cost['time_s']:.1f} s, {cost['peak_rss_mb']:,.0f} MiB" if cost.get("peak_rss_mb") else ""
        rows.append([report.names[run], f"{run.result['steps']:,}", *times, *peaks, preparing])
    last = "preparing" if any(row[-1] for row in rows) else ""
    return Table(["run", "steps", "ms/step", *(STEP_PHASES[k] for k in phases), *memories, last], rows)


def metrics(report: Report) -> Iterator[Table]:
    """A table for each kind of task. With many metrics and few runs, the runs are its columns.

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
        keys = [f"{split}/{name}" for split in ("val", "test") for name in headlines]
        keys = [key for key in keys if any(key in runs[0].result["metrics"] for runs in rows)]
        keys += dict.fromkeys(key for runs in rows for key in list(runs[0].result.get("inference", {}))[:SPEEDS_SHOWN])
        cells = [["run", *keys], *([_name(report, runs), *(_score(runs, key) for key in keys)] for runs in rows)]
        if len(keys) > max(METRICS_SIDE_BY_SIDE, len(rows)):
            cells = [list(column) for column in zip(*cells, strict=True)]
        yield Table(cells[0], cells[1:])


def _name(report: Report, runs: list[Run]) -> str:
    if len(runs) == 1:
        return report.names[runs[0]]
    shared = [word for word in report.names[runs[0]].split() if all(word in report.names[run].split() for run in runs)]
    return " ".join([*shared, f"({len(runs)} seeds)"])


def _score(runs: list[Run], key: str) -> str:
    values = [(run.result["metrics"] | run.result.get("inference", {})).get(key, math.nan) for run in runs]
    if None in values or any(map(math.isnan, values)):
        return "undefined" if None in values else ""
    mean = f"{statistics.mean(values):#.4g}".removesuffix(".")
    return f"{mean} ± {statistics.stdev(values):.2g}" if values[1:] else mean
