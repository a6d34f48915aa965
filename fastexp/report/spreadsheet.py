"""All runs as one CSV. Users' text is never read as a formula."""

import csv
import io
from collections.abc import Callable

from fastexp.formats.tables import as_text
from fastexp.report.report import Report
from fastexp.run_folder import STEP_PHASES
from fastexp.support.config_keys import flatten
from fastexp.support.trees import map_leaves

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
    """A row for each run: its result, its verdict as a candidate, its metrics, and its whole config."""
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
