"""Under torchrun, where each rank is a command of its own, and has composed its own config and folder."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NoReturn

from fastexp.engine.distributed import Ranks
from fastexp.jobs.command_line import Job
from fastexp.jobs.worker import work
from fastexp.runs.folder import RunFolder
from fastexp.support.errors import RankLost
from fastexp.support.machine import Member
from fastexp.support.signals import exit_with_parent


@contextmanager
def lead_or_follow(job: Job) -> Iterator[Callable[[RunFolder], bool]]:
    """Yield the job's runner on rank 0. The other ranks receive its folder and config, train, and exit."""
    member = Member(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_RANK"]), "env://")
    exit_with_parent(os.getppid())
    ranks, has_led = Ranks(member), False
    if not ranks.is_first:
        _follow(job, member, ranks)

    def lead(folder: RunFolder) -> bool:
        nonlocal has_led
        has_led = True
        ranks.from_first((folder.path, job.config))
        return work("train", folder, member)

    yield lead
    if not has_led:  # There was nothing left to do.
        ranks.from_first(None)


def _follow(job: Job, member: Member, ranks: Ranks) -> NoReturn:
    try:
        path, config = ranks.from_first(None) or sys.exit(0)
    except RankLost:
        sys.exit(1)
    if path != job.folder:
        with suppress(OSError):
            job.folder.rmdir()
    with TemporaryDirectory() as scratch:
        if not (folder := RunFolder(path)).result_file.exists():  # The machines share no file system.
            (folder := RunFolder(Path(scratch))).write_config(config)
            folder.mark_created(command="train", overrides=[], hardware={})
        sys.exit(not work("train", folder, member))
