"""The end of a sweep: the checked jobs that back its verdicts, and the report."""

import math
from dataclasses import asdict
from functools import reduce
from operator import getitem

from fastexp.config.app import Job, Sweep
from fastexp.config.schema import TrainerConfig
from fastexp.engine.jobs.launch import launch
from fastexp.report.files import publish
from fastexp.report.report import Report, compare_folders
from fastexp.report.settling import Settlement
from fastexp.result import merit
from fastexp.support.config_keys import escaped
from fastexp.support.terminal import log


def conclude(sweep: Sweep) -> int:
    """Print the report and write its files. Returns the exit status."""
    report = compare_folders([sweep.folder], needs_checks=True)
    needed = [
        pair.verdict.settlement
        for pair in report.pairs
        if pair.verdict.settlement and sweep.is_local and pair.candidate.config["compare"]["settle"]
    ]
    for settlement in needed:
        if settlement.drift_step:
            log.info(
                f"The curves diverge at step {settlement.drift_step}. Running impl=checked to tell rounding from a bug."
            )
        else:
            log.info("The runs are not bit-identical. Running impl=checked to compare them on equal inputs.")
        launch("train", _job(settlement))
    if needed:
        report = compare_folders([sweep.folder], needs_checks=True)
    best = _best_trial(report) if sweep.is_search else ""
    publish(report, sweep.folder, best)
    if sweep.n_refused:
        log.error(f"{sweep.n_refused} job(s) were refused, as said above, and are not in these tables.")
    if sweep.is_search:  # It expects some of its trials to fail.
        return int(not best)
    return 1 if sweep.n_refused else report.exit_status


def _best_trial(report: Report) -> str:
    """A sentence that names it, if any has a score."""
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
    tree.setdefault("logger", None)
    tree["trainer"] = asdict(TrainerConfig()) | tree["trainer"]  # An older release's run lacks some keys.
    for key, value in settlement.changes.items():
        *parents, name = key.split(".")
        reduce(getitem, parents, tree)[name] = escaped(value)
    return Job(settlement.folder, tree, settlement.overrides, in_sweep=True)
