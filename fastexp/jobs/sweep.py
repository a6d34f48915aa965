"""The end of a sweep: the checked jobs that back its verdicts, the races that time it, and the report."""

import math

from fastexp.jobs.command_line import Job, Sweep
from fastexp.jobs.launch import launch
from fastexp.jobs.race import race
from fastexp.report.files import publish
from fastexp.runs.comparison import Report, RunComparison, compare_folders, timing_group
from fastexp.runs.folder import merit
from fastexp.runs.verdicts import Settlement
from fastexp.support.config_keys import escaped, set_key
from fastexp.support.errors import InputError
from fastexp.support.sources import edited
from fastexp.support.terminal import log


def conclude(sweep: Sweep) -> int:
    """Print the report and write its files. Returns the exit status."""
    if not sweep.n_begun:
        raise InputError("Every job was refused, as said above.")
    report = compare_folders([sweep.folder])
    if sweep.is_local and _settle(report):
        report = compare_folders([sweep.folder])
    if sweep.is_local and _race(report):
        report = compare_folders([sweep.folder])
    best = _best_trial(report) if sweep.is_search else ""
    publish(report, sweep.folder, best)
    if sweep.n_refused:
        log.error(f"{sweep.n_refused} job(s) were refused, as said above.")
    if sweep.is_search:  # It expects some of its trials to fail.
        return int(not best)
    return 1 if sweep.n_refused else report.exit_status


def _settle(report: Report) -> bool:
    """Run the checked jobs that the verdicts ask for. Returns whether there were any."""
    pairs = [pair for pair in report.pairs if pair.verdict.settlement and pair.candidate.config["compare"]["settle"]]
    for pair in pairs:
        assert pair.verdict.settlement
        step = pair.verdict.settlement.drift_step
        why = f", since they differ from step {step}" if step else ""
        log.info(f"Checking {report.label(pair)} on equal inputs{why}")
        launch("train", _job(pair.verdict.settlement))
    return bool(pairs)


def _race(report: Report) -> bool:
    """Time each comparison that has no speed-up yet, once for all its seeds. Returns whether there were any."""
    pairs: dict[str, RunComparison] = {}
    for pair in report.pairs:
        if pair.verdict.is_comparable and not pair.speedup and _can_race(pair):
            pairs.setdefault(timing_group(pair.baseline, pair.candidate), pair)
    for pair in pairs.values():
        log.info(f"Timing {report.label(pair)} in turns")
        race(pair.baseline, pair.candidate).write(pair.baseline, pair.candidate)
    return bool(pairs)


def _can_race(pair: RunComparison) -> bool:
    # A race runs today's code, so it cannot speak for a job that an earlier launch has left with other code.
    runs = pair.baseline, pair.candidate
    is_current = all("sources" in run.result and not edited(run.result["sources"]) for run in runs)
    return pair.candidate.config["compare"]["race"] and is_current and not any(run.is_checked for run in runs)


def _best_trial(report: Report) -> str:
    """Return a sentence that names the best trial, if any has a score."""
    scores = {run: score for run in report.runs if math.isfinite(score := merit(run.result))}
    if not scores:
        return ""
    best = max(scores, key=scores.__getitem__)
    monitor = best.result["monitor"]
    return (
        f"The best of {len(scores):,} finished trials is {best.folder.path}, "
        f"with {monitor} {best.result['metrics'][monitor]:.4g}: {' '.join(best.result['overrides'])}"
    )


def _job(settlement: Settlement) -> Job:
    tree = settlement.candidate.read_saved_config()
    for key, value in settlement.changes.items():
        set_key(tree, key, escaped(value))
    return Job(settlement.folder, tree, settlement.overrides, in_sweep=True)
