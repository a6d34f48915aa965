"""A job's process: python -m fastexp.engine.worker STAGE FOLDER PARENT_PID."""

import sys
import sysconfig
import traceback
from pathlib import Path
from typing import cast

import fastexp
from fastexp.config.checks import parse_config
from fastexp.engine.preparation import AlreadyReported, build_store, prepare
from fastexp.engine.processes import Stage, exit_with_parent
from fastexp.run_folder import RunFolder
from fastexp.support.errors import InputError
from fastexp.support.terminal import EXIT_INTERRUPTED, describe_mistake, log, logging_to


def work(stage: Stage, folder: RunFolder) -> bool:
    """Run the stage in this process. A failure goes to the result and the terminal, and its traceback to the log."""
    with logging_to(folder.log_file):
        try:
            config = parse_config(folder.read_config())
            if stage == "prepare":
                prepare(folder, config)
            elif stage != "train":
                build_store(folder, config, "optimized" if stage == "store" else "reference")
            else:
                from fastexp.engine.training import train  # Preparing is measured without torch.

                train(folder, config)
        except AlreadyReported:
            return False
        except KeyboardInterrupt:
            folder.end("interrupted", "Interrupted.")
            raise
        except Exception as error:
            is_mistake = isinstance(error, InputError | OSError)
            message = describe_mistake(error) if isinstance(error, InputError | OSError) else _describe_fault(error)
            log.error(message if is_mistake else f"{message}\nThe traceback is in {folder.log_file}", exc_info=error)
            folder.end("failed", message)
            return False
    return True


def _describe_fault(error: Exception) -> str:
    """The exception, at the last line of the user's own code that it passed through."""
    libraries = (str(Path(fastexp.__file__).parent), "<", *(sysconfig.get_path(k) for k in ("stdlib", "purelib")))
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(libraries)]
    place = f"\n  at {own[-1].filename}, line {own[-1].lineno}: {own[-1].line}" if own else ""
    return f"{type(error).__name__}: {error}{place}"


def main() -> None:
    stage, path, parent_pid = sys.argv[1:]
    folder = RunFolder(Path(path))
    exit_with_parent(int(parent_pid), folder)
    try:
        sys.exit(0 if work(cast(Stage, stage), folder) else 1)
    except KeyboardInterrupt:
        sys.exit(EXIT_INTERRUPTED)


if __name__ == "__main__":
    main()
