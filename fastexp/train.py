"""python -m fastexp.train [-m] [key=value ...]: one run, or a sweep that ends with its verdicts."""

import math
import sys

from fastexp.jobs.command_line import Job, running_jobs
from fastexp.jobs.launch import launch
from fastexp.jobs.sweep import conclude
from fastexp.report.files import report_paths
from fastexp.report.terminal import show
from fastexp.runs.comparison import compare_folders
from fastexp.runs.folder import merit
from fastexp.support.terminal import command, log


def train(job: Job) -> float:
    """Run a job, and return the monitored validation metric, for Hydra's optimising sweepers."""
    if job.in_sweep:
        log.info(f"Job {job.folder.name}: {' '.join(job.overrides)}")
    result = launch("train", job)
    if job.direction:  # Whichever way the sweeper looks, it finds the best model.
        return merit(result) if job.direction == "maximize" else -merit(result)
    if result["status"] != "finished":
        return math.nan if job.in_sweep else sys.exit(1)
    if not job.in_sweep:
        show(compare_folders([job.folder]))
        log.info(f"\nThe run is in {job.folder}")
    objective = result["metrics"].get(result["monitor"])
    return math.nan if objective is None else float(objective)


def main() -> None:
    with command(), running_jobs(train, report_paths) as sweep:
        if sweep:
            sys.exit(conclude(sweep))


if __name__ == "__main__":
    main()
