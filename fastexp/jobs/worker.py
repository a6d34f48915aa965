"""A job's process: this module with STAGE FOLDER COMMAND_PID MEMBER, or a fork of it with `serve PIPE`."""

import atexit
import gc
import io
import json
import logging
import os
import sys
import threading
import traceback
import weakref
from contextlib import nullcontext, suppress
from importlib import import_module
from pathlib import Path
from typing import NoReturn, cast

from fastexp.config.component import IN_DISTRIBUTION, PAIR_TARGET
from fastexp.config.schema import Config, parse_config
from fastexp.jobs.preparation import build_store, prepare
from fastexp.jobs.processes import TORCH_STAGES, Stage, serve
from fastexp.runs.folder import RunFolder
from fastexp.support.errors import AlreadyReported, InputError, describe_fault
from fastexp.support.machine import Member
from fastexp.support.memory import keep_freed_activations
from fastexp.support.signals import exit_with_parent, interruption
from fastexp.support.sources import installed_libraries, is_users, loaded_libraries, loaded_sources
from fastexp.support.terminal import EXIT_INTERRUPTED, NOTICE, describe_mistake, log, logging_to

ALONE = Member()
NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"
"""With it, asking whether there is a GPU does not start CUDA, which no fork could then use."""


def work(stage: Stage, folder: RunFolder, member: Member = ALONE) -> bool:
    """Run the stage in this process. A failure goes to the result and the terminal, and its traceback to the log."""
    in_sweep = folder.read_result().get("in_sweep")
    shown = logging.CRITICAL if stage in ("race", "first-step") else NOTICE if in_sweep else logging.INFO
    with logging_to(folder.log_file, shown=shown, only_errors=member.rank > 0) as warnings:
        try:
            config = _with_other_side(parse_config(folder.read_config()))
            if stage == "prepare":
                prepare(folder, config)
            elif stage not in TORCH_STAGES:
                build_store(folder, config, "optimized" if stage == "store" else "reference")
            else:
                from fastexp.jobs import training  # Preparing is measured without torch.

                run = {"train": training.train, "race": training.take_turns, "first-step": training.take_first_step}
                run[stage](folder, config, member)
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
                    folder.mark_loaded(loaded_sources(folder.read_config()), loaded_libraries())
    return True


def _with_other_side(config: Config) -> Config:
    """Make the swept component a checked pair, with that of the run `check.against` as its reference."""
    if not (config.check.against and config.compare.over):
        return config
    group = config.compare.over.partition(".")[0]
    reference, optimized = RunFolder(Path(config.check.against)).read_config()[group], getattr(config, group)
    pair = {"_target_": PAIR_TARGET, "impl": "checked", "reference": reference, "optimized": optimized}
    if IN_DISTRIBUTION in optimized:
        pair[IN_DISTRIBUTION] = optimized[IN_DISTRIBUTION]
    setattr(config, group, pair)
    return config


def _import_torch_quickly() -> None:
    # A quarter of its time would go to the collector's searches among objects that live as long as the process.
    gc.disable()
    was_set = NVML_CHECK in os.environ
    os.environ.setdefault(NVML_CHECK, "1")
    for module in ("fastexp.jobs.training", "torch._dynamo"):  # Every optimizer imports the second.
        import_module(module)
    if not was_set:
        del os.environ[NVML_CHECK]
    gc.freeze()
    gc.enable()
    atexit.register(gc.unfreeze)  # At any other exit than the quick one, or Triton would report its objects as leaked.


def _exit_quickly(status: int) -> NoReturn:
    """End as Python would, but finalise only the job's own objects. Taking torch apart would cost two seconds."""
    try:
        threading._shutdown()  # type: ignore[attr-defined]
        atexit.unregister(gc.unfreeze)
        atexit._run_exitfuncs()
        files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())}
        own = [name for name, file in files.items() if isinstance(file, str) and is_users(name, file)]
        modules = [weakref.ref(sys.modules.pop(name)) for name in own]
        gc.collect()
        for module in filter(None, [reference() for reference in modules]):  # A library still holds it.
            vars(module).clear()
        for stream in (sys.stdout, sys.stderr, *(x for x in gc.get_objects() if issubclass(type(x), io.IOBase))):
            with suppress(OSError, ValueError):
                stream.flush()
    finally:
        os._exit(status)


def main() -> None:
    arguments, server_pid = sys.argv[1:], None
    try:
        if arguments[0] in ("serve", *TORCH_STAGES):
            _import_torch_quickly()
        if arguments[0] == "serve":
            installed_libraries()  # Once for all the children.
            server_pid, arguments = os.getpid(), serve(int(arguments[1]))
        stage, path, command_pid, place = arguments
        if stage in TORCH_STAGES:
            keep_freed_activations()
        folder, member = RunFolder(Path(path)), Member(*json.loads(place))
        leads = stage in ("train", "prepare") and member.rank == 0
        exit_with_parent(
            server_pid or int(command_pid),
            lambda: leads and folder.end("killed", "The command of this job was killed."),
        )
        with interruption.handled(), folder.in_use() if leads else nullcontext():
            status = int(not work(cast(Stage, stage), folder, member))
    except KeyboardInterrupt:
        status = EXIT_INTERRUPTED
    if gc.get_freeze_count():
        _exit_quickly(status)
    sys.exit(status)


if __name__ == "__main__":
    main()
