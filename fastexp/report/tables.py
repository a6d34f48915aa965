"""A report's tables as plain text, which the terminal, the page and the Markdown all show."""

import math
import statistics
from collections.abc import Iterator

from fastexp.runs.comparison import Report, RunComparison
from fastexp.runs.folder import STEP_PHASES
from fastexp.runs.ranking import Ranking, by_seeds
from fastexp.runs.reading import Run
from fastexp.runs.verdicts import differing_parts
from fastexp.support.rendering import TextTable
from fastexp.support.timing import margin_of_mean

SPEEDS_SHOWN = 2
METRICS_SIDE_BY_SIDE = 6
NEGLIGIBLE_SHARE = 0.05
MEMORY_HEADERS = ("peak memory", "data and tensors")


def verdicts(report: Report) -> TextTable:
    rows = [
        (report.label(p), p.verdict.name, speedup(p), gain(p), p.memory_change, p.data_memory_change)
        for p in report.pairs
    ]
    return _without_empty_columns(
        TextTable(["comparison", "verdict", "speed-up (95% interval)", "gain", *MEMORY_HEADERS], rows, 4)
    )


def _without_empty_columns(table: TextTable) -> TextTable:
    kept = [k for k in range(len(table.headers)) if any(row[k] not in ("", "-") for row in table.rows)]
    rows = [[row[k] for k in kept] for row in table.rows]
    return TextTable([table.headers[k] for k in kept], rows, sum(k < table.n_text_columns for k in kept))


def speedup(pair: RunComparison) -> str:
    if pair.speedup is None:
        return "not timed" if pair.verdict.passed else "-"
    return f"{pair.speedup.median:.2f}x ({pair.speedup.low:.2f} to {pair.speedup.high:.2f})"


def gain(pair: RunComparison) -> str:
    """Return where the candidate is clearly better."""
    gains = ["step time"] * bool(pair.speedup and pair.speedup.low > 1) + pair.other_gains
    return ", ".join(gains) if pair.verdict.is_comparable else ""


def parts(report: Report) -> TextTable:
    """Tabulate what each lone differing component bought, beside the most that any rewrite of it could."""
    rows = []
    for pair in report.pairs:
        part, *others = differing_parts(pair.baseline, pair.candidate) or [""]
        if others or pair.verdict.name == "incomparable" or (share := pair.baseline.share_of_step(part)) is None:
            continue
        ceiling = f"{1 / (1 - share):.2f}x" if share < 0.99 else "-"
        remark = "breaks parity" if pair.verdict.name == "different" else ""
        if share < NEGLIGIBLE_SHARE and not remark:
            remark = "too small a share to matter"
        bought = "-", "-"
        if s := pair.speedup:
            bought = f"{1e3 * pair.baseline.step_s * (1 - 1 / s.median):.1f}", speedup(pair)
        named = report.names[pair.candidate], part, pair.verdict.name, remark
        rows.append((*named, *bought, pair.memory_change, pair.data_memory_change, f"{share:.0%}", ceiling))
    figures = "ms saved a step", "speed-up", *MEMORY_HEADERS, "share of the step", "at most"
    remarks = "remark" if any(row[3] for row in rows) else ""
    return TextTable(["run", "component", "verdict", remarks, *figures], rows, 4)


def costs(report: Report) -> TextTable:
    runs = [run for run in report.runs if run.result["steps"] and run.footprint.peaks_mb]  # Not the killed.
    phases = [k for k in range(len(STEP_PHASES)) if any(run.phase_times[:, k].any() for run in runs)]
    sizes = {
        "peak MiB": {run: run.footprint.peaks_mb.get("host") for run in runs},
        "data MiB": {run: run.footprint.data_mb for run in runs},
        "GPU MiB": {run: run.footprint.peaks_mb.get("GPU") for run in runs},
    }
    memories = {title: by_run for title, by_run in sizes.items() if any(by_run.values())}
    rows = []
    for run in runs:
        times = [""] * (len(phases) + 2)
        if run.step_s:
            means = run.step_s, *(run.phase_times[:, k].mean() for k in phases)
            times = [_rate(run.samples_per_s), *(f"{1e3 * seconds:.1f}" for seconds in means)]
        peaks = ["" if by_run[run] is None else f"{by_run[run]:,.0f}" for by_run in memories.values()]
        cost = run.result["prepare"] or {}
        preparing = f"{cost['time_s']:.1f} s, {cost['peak_rss_mb']:,.0f} MiB" if cost.get("peak_rss_mb") else ""
        rows.append([report.names[run], f"{run.result['steps']:,}", *times, *peaks, preparing])
    last = "preparing" if any(row[-1] for row in rows) else ""
    return TextTable(["run", "steps", "samples/s", "ms/step", *(STEP_PHASES[k] for k in phases), *memories, last], rows)


def metrics(report: Report) -> Iterator[TextTable]:
    """Yield a table for each kind of task. With many metrics and few runs, the runs are its columns.

    Runs that differ only in their seeds share a row, of the mean and the standard deviation.
    """
    scored = [run for run in report.runs if run.result["metrics"]]
    for headlines in dict.fromkeys(tuple(run.result["headline_metrics"]) for run in scored):
        rows = by_seeds([run for run in scored if tuple(run.result["headline_metrics"]) == headlines])
        keys = [f"{split}/{name}" for split in ("val", "test") for name in headlines]
        keys = [key for key in keys if any(key in runs[0].result["metrics"] for runs in rows)]
        keys += dict.fromkeys(key for runs in rows for key in list(runs[0].result.get("inference", {}))[:SPEEDS_SHOWN])
        cells = [["run", *keys], *([entry_name(report, runs), *(_score(runs, key) for key in keys)] for runs in rows)]
        if len(keys) > max(METRICS_SIDE_BY_SIDE, len(rows)):
            cells = [list(column) for column in zip(*cells, strict=True)]
        yield TextTable(cells[0], cells[1:])


def rankings(report: Report) -> Iterator[TextTable]:
    """Yield a table for each ranking in which settings compete, from the best."""
    for ranking in (ranking for ranking in report.rankings[0] if ranking.rivals):
        is_seeded = any(len(runs) > 1 for runs in ranking.entries)
        headers = ["best first", ranking.metric + " (95% interval)" * is_seeded, "samples/s"]
        headers.append(f"seconds to {ranking.target:.4g}" if ranking.target is not None else "")
        rows = [[entry_name(report, runs), *_standing(ranking, runs)] for runs in ranking.entries]
        yield _without_empty_columns(TextTable(headers, rows))


def _standing(ranking: Ranking, runs: list[Run]) -> list[str]:
    scores = list(map(ranking.score, runs))
    mean, seconds = statistics.fmean(scores), statistics.fmean(map(ranking.seconds_to_target, runs))
    interval = f" ({mean - margin_of_mean(scores):.4g} to {mean + margin_of_mean(scores):.4g})" if runs[1:] else ""
    rate = statistics.fmean(run.samples_per_s for run in runs)
    return [f"{mean:#.4g}{interval}", _rate(rate), "" if math.isnan(seconds) else _rate(seconds)]


def _rate(value: float) -> str:
    return "" if not value else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def entry_name(report: Report, runs: list[Run]) -> str:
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
