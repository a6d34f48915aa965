"""Errors that the user can fix, and the checks that raise them."""

import difflib
import math
import sysconfig
import traceback
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path


class InputError(ValueError):
    """Raised for invalid data, config or arguments. Commands print its message without a traceback."""


class ArgumentError(InputError):
    """A bad argument. The message starts with its name, so that the builder can turn that into a config key."""


class AlreadyReported(Exception):
    """Another process of this job has failed, and has said why."""


class RankLost(AlreadyReported):
    """Another rank has ended. If it could not say why, whoever started it does."""


def check_range(
    name: str,
    value: float | None,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
) -> None:
    """Refuse a number that is not finite or lies outside the bounds. None, meaning "unset", passes."""
    if value is None:
        return
    bounds = {
        f"at least {at_least}": None if at_least is None else value >= at_least,
        f"above {above}": None if above is None else value > above,
        f"at most {at_most}": None if at_most is None else value <= at_most,
        f"below {below}": None if below is None else value < below,
    }
    rules = {rule: holds for rule, holds in bounds.items() if holds is not None}
    if not all(rules.values()):
        raise ArgumentError(f"{name} must be {' and '.join(rules)}, not {value}.")
    if not -math.inf < value < math.inf:  # Unlike math.isfinite, torch.compile can trace this.
        raise ArgumentError(f"{name} must be finite, not {value}.")


def check_counts(**counts: int | None) -> None:
    for name, value in counts.items():
        if value is not None and not hasattr(value, "__index__"):
            raise ArgumentError(f"{name} must be a whole number, not {value!r}.")
        check_range(name, value, at_least=1)


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(f"{name} must be one of {', '.join(choices)}; not {value!r}.{suggest(value, choices)}")


def suggest(typed: object, known: Iterable[str], prefix: str = "") -> str:
    """Return a sentence to append to a message if `typed` looks like a misspelling, otherwise nothing."""
    word, names = str(typed).lower(), list(known)
    close = difflib.get_close_matches(word, names, n=1) or [name for name in names if len(word) > 2 and word in name]
    return f" Did you mean {prefix}{close[0]}?" if close else ""


def listing(names: Sequence[str], at_most: int = 8) -> str:
    more = f" and {len(names) - at_most:,} more" if len(names) > at_most else ""
    return ", ".join(names[:at_most]) + more


def itemised(lines: Sequence[str], at_most: int = 30) -> str:
    """Format the lines as an indented list, to follow a colon in a message."""
    more = [f"and {len(lines) - at_most:,} more"] if len(lines) > at_most else []
    return "".join(f"\n  {line}" for line in (*lines[:at_most], *more))


def describe_fault(error: Exception) -> str:
    """Format the exception, with the innermost line of the user's own code in its traceback."""
    libraries = (str(Path(__file__).parents[1]), "<", *(sysconfig.get_path(k) for k in ("stdlib", "purelib")))
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(libraries)]
    place = f"\n  at {own[-1].filename}, line {own[-1].lineno}: {own[-1].line}" if own else ""
    return f"{type(error).__name__}: {error}{place}"


@contextmanager
def needing_extra(extra: str, what: str) -> Iterator[None]:
    """Turn a failed import in the block into advice to install an extra."""
    try:
        yield
    except ImportError as error:
        raise InputError(f"{what} needs {error.name or extra}: pip install 'fastexp[{extra}]'") from error
