"""What a command shows while it works: log lines, progress bars and short errors, all on standard error."""

import io
import logging
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from rich.console import Console, ConsoleOptions, RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn
from rich.segment import Segment

from fastexp.support.errors import InputError
from fastexp.support.secrets import masked

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
"""But for tabs and line feeds. The last two ranges reverse the direction of text."""


def printable(text: str) -> str:
    """Return the text with its control characters escaped, since they could clear a terminal or hide what follows."""
    return CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


class PlainConsole(Console):
    """It takes no text for markup or control codes, and falls silent if its reader leaves, as `| head` does."""

    def __init__(self, **options: Any) -> None:
        super().__init__(markup=False, highlight=False, emoji=False, **options)

    def render(self, renderable: RenderableType, options: ConsoleOptions | None = None) -> Iterator[Segment]:
        for text, style, control in super().render(renderable, options):
            yield Segment(text if control else printable(text), style, control)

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
        message = masked(record.getMessage())
        if record.levelno >= logging.ERROR:
            console.print(f"Error: {message}", style="red")
        elif record.levelno >= logging.WARNING:
            if message not in self.warnings:  # A checked part is built, and warns, three times.
                console.print(f"Warning: {message}", style="yellow")
                self.warnings.append(message)
        else:
            console.print(message)


class _LogFile(logging.FileHandler):
    def format(self, record: logging.LogRecord) -> str:
        return printable(masked(super().format(record)))

    def handleError(self, record: logging.LogRecord) -> None:
        # A full disk is reported by whatever else it stops, without a traceback for each line of the log.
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


@contextmanager
def waiting_for(lock_file: Path, what: str) -> Iterator[None]:
    """Hold a file lock, and say so if that means waiting."""
    lock = FileLock(lock_file)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        log.info(f"Waiting for {what}")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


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
