"""Under torchrun, where each rank is a command of its own, and has composed its own config and folder."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from fastexp.config.app import Job
from fastexp.engine.processes import Member, RankLost
from fastexp.engine.ranks import Ranks
from fastexp.engine.worker import work
from fastexp.run_folder import RunFolder


def lead_or_follow(job: Job) -> Callable[[RunFolder], bool]:
    """The first rank gets what runs the job once its folder is ready. The others train on its terms, and exit."""
    member = Member(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_RANK"]), "env://")
    ranks = Ranks(member)

    def lead(folder: RunFolder) -> bool:
        ranks.from_first((folder.path, job.config))
        return work("train", folder, member)

    if ranks.is_first:
        return lead
    try:
        path, config = ranks.from_first(None)
    except RankLost:
        sys.exit(1)
    if path != job.folder:
        with suppress(OSError):
            job.folder.rmdir()
    with TemporaryDirectory() as scratch:
        if not (folder := RunFolder(path)).result_file.exists():  # The machines share no file system.
            (folder := RunFolder(Path(scratch))).write_config(config)
            folder.start_result(command="train", overrides=[], hardware={})
        sys.exit(not work("train", folder, member))
