"""What a command shows while it works: log lines, progress bars and short errors, all on standard error."""

import io
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from fastexp.support.errors import InputError


class PlainConsole(Console):
    """It never reads users' text as markup, and falls silent if its reader leaves, as `| head` does."""

    def __init__(self, **options: Any) -> None:
        super().__init__(markup=False, highlight=False, emoji=False, **options)

    def on_broken_pipe(self) -> None:
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


log = logging.getLogger("fastexp")
console = PlainConsole(stderr=True, soft_wrap=True)

PLAIN_PROGRESS_EVERY_S = 30.0
EXIT_INTERRUPTED = 130
NOTICE = logging.INFO + 1
"""The level of progress that is shown even in a sweep, whose jobs otherwise log only to their files."""


class _TerminalHandler(logging.Handler):
    """Prints above a live progress bar, and leaves tracebacks to the log file."""

    def __init__(self, level: int) -> None:
        super().__init__(level)
        self.warnings: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.ERROR:
            console.print(f"Error: {record.getMessage()}", style="red")
        elif record.levelno >= logging.WARNING:
            if record.getMessage() not in self.warnings:  # A checked part is built, and warns, three times.
                console.print(f"Warning: {record.getMessage()}", style="yellow")
                self.warnings.append(record.getMessage())
        else:
            console.print(record.getMessage())


class _LogFile(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk is reported by whatever else it stops, without a traceback for each line of the log."""
        if not isinstance(sys.exception(), OSError):
            super().handleError(record)


@contextmanager
def logging_to(
    path: Path | None = None, *, shown: int = logging.INFO, only_errors: bool = False
) -> Iterator[list[str]]:
    """Send the log to the terminal and, with tracebacks, to `path`. Yields a list that collects the warnings."""
    terminal = _TerminalHandler(shown)
    handlers: list[logging.Handler] = [terminal]
    if path is not None:
        handlers.append(_LogFile(path, encoding="utf-8", errors="backslashreplace"))
        handlers[-1].setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    before = log.handlers, log.propagate, log.level
    log.handlers, log.propagate = handlers, False
    log.setLevel(logging.ERROR if only_errors else logging.DEBUG)
    try:
        yield terminal.warnings
    finally:
        log.handlers, log.propagate, level = before
        log.setLevel(level)
        for handler in handlers:
            with suppress(OSError):
                handler.close()


@contextmanager
def command(status: int = 1) -> Iterator[None]:
    """Wrap a command, so that a user's mistake ends it with one message and that exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name that the terminal cannot encode must not lose the report.
        sys.stdout.reconfigure(errors="backslashreplace")
    with logging_to():
        try:
            yield
        except (InputError, OSError, MemoryError) as error:
            log.error(describe_mistake(error))
            sys.exit(status)
        except KeyboardInterrupt:
            sys.exit(EXIT_INTERRUPTED)


def describe_mistake(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return f"There is not enough memory. Free some, raise its limit, or use less data. {error}".strip()
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}."
    return str(error)


@contextmanager
def progress(title: str, total: int | None) -> Iterator[Callable[[int, str], None]]:
    """Yield `advance(count, status)`, which moves a bar on a terminal, and elsewhere logs a line now and then."""
    if console.is_terminal and log.level < logging.ERROR:
        columns = (
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=24),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.fields[status]}", markup=False),
        )
        with Progress(*columns, console=console, transient=True, refresh_per_second=2) as bar:
            task = bar.add_task(title, total=total, status="")
            yield lambda count, status: bar.update(task, advance=count, status=status)
        return

    done, last_line = 0, time.monotonic()

    def advance(count: int, status: str) -> None:
        nonlocal done, last_line
        done += count
        if time.monotonic() - last_line > PLAIN_PROGRESS_EVERY_S:
            last_line = time.monotonic()
            log.log(NOTICE, f"{title}: {done:,}{f' of {total:,}' if total else ''}  {status}".rstrip())

    yield advance
