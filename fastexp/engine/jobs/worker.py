"""A job's process: python -m fastexp.engine.jobs.worker STAGE FOLDER PARENT_PID MEMBER."""

import atexit
import gc
import json
import logging
import sys
import traceback
from contextlib import nullcontext, suppress
from importlib import import_module
from pathlib import Path
from typing import cast

from fastexp.config.checks import parse_config
from fastexp.engine.jobs.preparation import build_store, prepare
from fastexp.engine.jobs.processes import Stage
from fastexp.engine.jobs.sources import loaded_sources
from fastexp.run_folder import RunFolder
from fastexp.support.errors import AlreadyReported, InputError, describe_fault
from fastexp.support.machine import Member
from fastexp.support.signals import exit_with_parent, interruption
from fastexp.support.terminal import EXIT_INTERRUPTED, NOTICE, describe_mistake, log, logging_to

ALONE = Member()


def work(stage: Stage, folder: RunFolder, member: Member = ALONE) -> bool:
    """Run the stage in this process. A failure goes to the result and the terminal, and its traceback to the log."""
    shown = NOTICE if folder.read_result().get("in_sweep") else logging.INFO
    with logging_to(folder.log_file, shown=shown, only_errors=member.rank > 0) as warnings:
        try:
            config = parse_config(folder.read_config())
            if stage == "prepare":
                prepare(folder, config)
            elif stage != "train":
                build_store(folder, config, "optimized" if stage == "store" else "reference")
            else:
                from fastexp.engine.jobs.training import train  # Preparing is measured without torch.

                train(folder, config, member)
        except AlreadyReported:
            return False
        except KeyboardInterrupt:
            folder.end("interrupted", "Interrupted.")
            if folder.checkpoint_file("last").exists():
                log.log(NOTICE, f"Interrupted. To go on: python -m fastexp.train resume={folder.path}")
            raise
        except Exception as error:
            if isinstance(error, MemoryError):
                traceback.clear_frames(error.__traceback__)  # They hold the memory that saying so will need.
            is_mistake = isinstance(error, InputError | OSError | MemoryError)
            message = describe_mistake(error) if is_mistake else describe_fault(error)
            message = f"On rank {member.rank}: {message}" if member.rank and not is_mistake else message
            is_news = True
            with suppress(OSError):  # The disk may be full.
                is_news = folder.end("failed", message)
            if not is_mistake:
                message += f"\nThe traceback is in {folder.log_file}"
            log.log(logging.ERROR if is_news else logging.DEBUG, message, exc_info=error)
            return False
        finally:
            with suppress(OSError):
                folder.add_warnings(warnings)
                if stage == "train" and member.rank == 0:  # Again, for what was imported late or has failed early.
                    folder.mark_loaded(loaded_sources(folder.read_config()))
    return True


def _import_torch_quickly() -> None:
    """A quarter of its time would go to the collector's searches among objects that live as long as the process."""
    gc.disable()
    for module in ("fastexp.engine.jobs.training", "torch._dynamo"):  # Every optimizer imports the second.
        import_module(module)
    gc.freeze()
    gc.enable()
    atexit.register(gc.unfreeze)  # Or Triton's bindings would report its objects as leaked.


def main() -> None:
    stage, path, parent_pid, place = sys.argv[1:]
    folder, member = RunFolder(Path(path)), Member(*json.loads(place))
    leads = stage in ("train", "prepare") and member.rank == 0
    exit_with_parent(int(parent_pid), lambda: leads and folder.end("killed", "The command of this job was killed."))
    try:
        with interruption.handled(), folder.in_use() if leads else nullcontext():
            if stage == "train":
                _import_torch_quickly()
            succeeded = work(cast(Stage, stage), folder, member)
    except KeyboardInterrupt:
        sys.exit(EXIT_INTERRUPTED)
    sys.exit(not succeeded)


if __name__ == "__main__":
    main()
