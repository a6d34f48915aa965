"""The end of a sweep: the checked jobs that back its verdicts, and the report."""

from functools import reduce
from operator import getitem

from fastexp.config.app import Job, Sweep
from fastexp.engine.jobs.launch import launch
from fastexp.report.files import publish
from fastexp.report.report import compare_folders
from fastexp.report.settling import Settlement
from fastexp.support.config_keys import escaped
from fastexp.support.terminal import log


def conclude(sweep: Sweep) -> bool:
    """Print the report and write its files. Returns whether every job finished and every verdict passes."""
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
    publish(report, sweep.folder)
    if sweep.n_refused:
        log.error(f"{sweep.n_refused} job(s) were refused, as said above, and are not in these tables.")
    return report.passed and not sweep.n_refused


def _job(settlement: Settlement) -> Job:
    tree = settlement.candidate.read_saved_config()
    for key, value in settlement.changes.items():
        *parents, name = key.split(".")
        reduce(getitem, parents, tree)[name] = escaped(value)
    return Job(settlement.folder, tree, settlement.overrides, in_sweep=True)
