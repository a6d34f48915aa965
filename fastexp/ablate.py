"""python -m fastexp.ablate [key=value ...]: what each pair of a run buys alone, and which one breaks parity."""

import copy
import sys
from dataclasses import replace

from fastexp.jobs.command_line import Job, Sweep, running_jobs, taking_sweep_folder
from fastexp.jobs.launch import launch
from fastexp.jobs.sweep import conclude
from fastexp.report.files import report_paths
from fastexp.runs.folder import RunFolder
from fastexp.runs.plan import PlannedJob, add_to_plan
from fastexp.support.config_keys import find_pairs
from fastexp.support.errors import InputError
from fastexp.support.outputs import overwriting
from fastexp.support.terminal import command, log


def ablate(job: Job) -> None:
    """Run all parts on their reference side; each alone on its optimized side; and all of them there."""
    if job.in_sweep or job.resumes:
        raise InputError("ablate makes a sweep of its own, so it takes neither -m nor resume.")
    if not (parts := [part for part in find_pairs(job.config) if "." not in part]):
        raise InputError("No part of this run is a pair, so there is nothing to flip.")
    variants = {"reference": [], **{part: [part] for part in parts}, **({"all": parts} if parts[1:] else {})}
    impls = {
        name: {part: "optimized" if part in flipped else "reference" for part in parts}
        for name, flipped in variants.items()
    }
    planned = [PlannedJob([f"{part}.impl={impl}" for part, impl in own.items()], name) for name, own in impls.items()]
    with overwriting(job.config["overwrite"], "overwrite=true"), taking_sweep_folder(job.folder):
        report_paths(job.folder)
        add_to_plan(job.folder, job.launch or "", dict(enumerate(planned)))
        for name in variants:
            log.info(f"Job {name}")
            config, folder = copy.deepcopy(job.config), RunFolder(job.folder / name)
            for part in parts:
                config[part]["impl"] = impls[name][part]
            resumes = folder.was_claimed and folder.config_file.exists()
            launch("train", replace(job, folder=folder.path, config=config, in_sweep=True, resumes=resumes))
        sys.exit(conclude(Sweep(job.folder, is_local=True)))


def main() -> None:
    with command(), running_jobs(ablate) as sweep:
        if sweep:
            sys.exit(1)


if __name__ == "__main__":
    main()
