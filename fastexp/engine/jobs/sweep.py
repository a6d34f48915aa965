"""The end of a sweep: the checked jobs that back its verdicts, and the report."""

from omegaconf import DictConfig, OmegaConf

from fastexp.config.app import Job, Sweep
from fastexp.config.checks import escape
from fastexp.engine.jobs.launch import launch
from fastexp.report.files import publish
from fastexp.report.report import compare_folders
from fastexp.report.settling import Settlement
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
    config = OmegaConf.load(settlement.candidate.config_file)
    assert isinstance(config, DictConfig)
    del config["defaults"]
    for key, value in settlement.changes.items():
        OmegaConf.update(config, key, escape(value) if isinstance(value, str) else value)
    tree = {str(key): value for key, value in OmegaConf.to_container(config).items()}  # type: ignore[union-attr]
    return Job(settlement.folder, tree, settlement.overrides, in_sweep=True)
