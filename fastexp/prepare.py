"""python -m fastexp.prepare [key=value ...]: only build the dataset's store, and print where it is."""

import sys

from fastexp.jobs.command_line import Job, running_jobs
from fastexp.jobs.launch import launch
from fastexp.support.terminal import PlainConsole, command


def prepare(job: Job) -> None:
    result = launch("prepare", job)
    if result["status"] != "finished" or not result["data"]:
        sys.exit(1)
    PlainConsole(soft_wrap=True).print(result["data"]["store"])


def main() -> None:
    with command(), running_jobs(prepare) as sweep:
        sys.exit(1 if sweep and sweep.n_refused else 0)


if __name__ == "__main__":
    main()
