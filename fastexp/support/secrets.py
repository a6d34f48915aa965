"""Keeping passwords and tokens out of everything that fastexp writes or shows.

In a config, a secret gives way to `%env:NAME%`, and lives only in that environment variable. It is put back as a
component's constructor is called, so saved configs, checkpoints and trackers never see it.
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import count
from typing import Any

from fastexp.support.errors import InputError

PLACEHOLDER = re.compile(r"%env:(\w+)%")
PREFIX = "FASTEXP_SECRET_"
REFERENCE = re.compile(r"%env:\w+%|^\$[{(]|^\$[A-Z_]+$|^\*+$")
"""What stands for a secret without being one."""

# For names in snake case. A password is secret whatever it looks like.
PASSWORD = re.compile(r"(^|_)(pass(word|wd|phrase)|secret|apikey|(api|access|private|secret|account)_key(_id)?)$")
CREDENTIAL = re.compile(
    r"(token|(^|_)(auth|authorization|cookie|pass|pwd|pat|sig|signature))$|(credential|secret)s?(_|$)"
)
NO_CREDENTIAL = re.compile(
    r"(^|_)(pad(ding)?|[be]o[st]|unk(nown)?|sep|cls|mask|blank|start|end|stop|special|class|image|audio|video|lang|"
    r"delimiter|prefix|suffix)_token$|(first|second|last|forward|backward|low|high|band)_pass$|_(file|path|dir|name|type)$"
)
SHORTEST, SHORTEST_KEY = 6, 16
IN_TEXT = (
    re.compile(r"://[^\s/:@]*:(?P<value>[^\s/]+|(?!\d+/)[^\s@]+)@"),  # Not a port, and then a path with an @.
    re.compile(r"https?://(?P<value>[\w.~-]{16,})@"),
    re.compile(r"\bBearer (?P<value>[\w.~+/=-]{12,})"),
)
ASSIGNMENT = re.compile(
    r"""(?<![\w.-])(?=(--[\w.-]+[= ]|[\w.-]+=|[\w.-]+["']: ?)(?:'([^']+)'|"([^"]+)"|([^\s&;'"]+)))"""
)
"""As in `--token abc`, `?token=abc` or `"token": "abc"`. It only looks ahead, so that one can lie inside another."""


def is_secret(name: str, value: str) -> bool:
    """Return whether a key, flag or variable of that name holds a secret. `pad_token` and `sort_key` do not."""
    words = re.sub(r"[^a-z0-9]+", "_", re.sub(r"([a-z])([A-Z])", r"\1_\2", name).lower()).strip("_")
    if not value or REFERENCE.search(value) or value.lower() in ("true", "false", "null", "none"):
        return False
    if name.startswith(PREFIX) or PASSWORD.search(words):
        return True
    is_random = len(value) >= SHORTEST_KEY and re.fullmatch(r"(?=.*\d)(?=.*[A-Za-z0-9]{12})[\w+/=-]+", value)
    is_named_so = CREDENTIAL.search(words) or (is_random and words.rpartition("_")[2] == "key")
    if not is_named_so or NO_CREDENTIAL.search(words):
        return False
    is_special_token = value[0] + value[-1] in ("<>", "[]")
    return len(value) >= SHORTEST and not is_special_token and not os.path.exists(value)  # noqa: PTH110 (any text)


def secrets_in(text: str, name: str = "") -> list[str]:
    """Return the whole text if its name marks it, or else what is secret in its URLs, flags and assignments."""
    if is_secret(name, text):
        return [text]
    found = [match["value"] for pattern in IN_TEXT for match in pattern.finditer(text)]
    for flag, *values in ASSIGNMENT.findall(text):
        value = "".join(values)
        if not value.startswith("--") and is_secret(flag[:-1], value):
            found.append(value)
    return [secret for secret in dict.fromkeys(found) if not REFERENCE.search(secret)]


def masked(text: str, known: Sequence[str] = ()) -> str:
    """Return free text, such as an error message, without its secrets, the `known` ones or the environment's."""
    variables = _secrets_of_environment(tuple(os.environ.items()))
    for secret in sorted({*variables, *known, *secrets_in(text)}, key=len, reverse=True):
        text = _replaced(text, secret, "***")
    return text


@lru_cache(maxsize=1)
def _secrets_of_environment(variables: tuple[tuple[str, str], ...]) -> list[str]:
    """Return those that are no plain word, which would be masked, and so given away, wherever it stands."""
    found = (secret for name, value in variables for secret in secrets_in(value, name))
    return [secret for secret in found if len(secret) >= SHORTEST and not re.fullmatch("[a-z]{1,10}", secret)]


def _replaced(text: str, secret: str, stand_in: str) -> str:
    # A short or plain password, such as "postgres", may also be a user's name or part of a word.
    if text == secret or (len(secret) >= SHORTEST and not secret.isalpha()):
        return text.replace(secret, stand_in)
    if f":{secret}@" in text:
        return text.replace(f":{secret}@", f":{stand_in}@")
    return re.sub(rf"(?<![\w/]){re.escape(secret)}(?!\w)", stand_in, text)


def hide(tree: Any, written: Any = None, key: str = "", variables: dict[str, str] | None = None) -> Any:
    """Return a config with placeholders for its secrets.

    Args:
        tree: A resolved config, or the value at `key`.
        written: The same before it was resolved. A secret from `${oc.env:NAME}` keeps that variable's name.
        variables: Gets the new variables that the placeholders name, with their values.
    """
    variables, as_written, found = {} if variables is None else variables, str(written), list[str]()
    _map_texts(tree, key, lambda name, text: found.extend(secrets_in(text, name)))
    referenced = {}
    for name in re.findall(r"oc\.env:\s*(\w+)", as_written):
        value = os.environ.get(name, "")
        is_part = len(value) >= SHORTEST and any(value in secret for secret in found)
        if is_part or value in found or secrets_in(value, name):
            referenced[value] = name

    def replace(name: str, text: str) -> str:
        is_interpolated = written is not None and repr(text) not in as_written
        for value in sorted(referenced if is_interpolated else (), key=len, reverse=True):
            text = _replaced(text, value, f"%env:{referenced[value]}%")
        copies = [secret for secret in found if is_interpolated and len(secret) >= SHORTEST and secret in text]
        for secret in dict.fromkeys(secrets_in(text, name) + copies):
            text = _replaced(text, secret, f"%env:{_variable_for(name, secret, variables)}%")
        return text

    return _map_texts(tree, key, replace)


def _variable_for(key: str, secret: str, variables: dict[str, str]) -> str:
    """Return a variable that is named after the key. A second secret of one key, as in a sweep, gets a number."""
    stem = PREFIX + re.sub(r"\W+", "_", key).upper()
    names = (stem if k == 1 else f"{stem}_{k}" for k in count(1))
    return next(name for name in names if variables.setdefault(name, secret) == secret)


def _map_texts(node: Any, key: str, change: Callable[[str, str], Any]) -> Any:
    if isinstance(node, Mapping):
        return {name: _map_texts(value, f"{key}.{name}".lstrip("."), change) for name, value in node.items()}
    if isinstance(node, list):
        flags = [f".{word[2:]}" if isinstance(word, str) and re.fullmatch(r"--[\w-]+", word) else "" for word in node]
        return [_map_texts(value, key + flag, change) for flag, value in zip(["", *flags], node, strict=False)]
    if type(node) in (int, float) and key.lower().endswith(("password", "passwd")):
        return change(key, str(node))
    return change(key, node) if isinstance(node, str) and not key.endswith("_target_") else node


_exported: dict[str, str] = {}


def hidden(tree: Any, written: Any = None, key: str = "") -> Any:
    """Return `hide`'s config, with its variables set for this process and those that it starts."""
    tree = hide(tree, written, key, _exported)
    os.environ.update(_exported)
    return tree


@contextmanager
def forgetting_secrets() -> Iterator[None]:
    """Take the variables that `hidden` sets in the block out of the environment again."""
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in _exported:
            os.environ.pop(name, None)
        os.environ.update({name: before[name] for name in _exported if name in before})
        _exported.clear()


def revealed(text: str, key: str) -> str:
    """Return the value of a config key with its secrets put back."""
    for name in PLACEHOLDER.findall(text):
        if name not in os.environ:
            raise InputError(f"{key} holds a secret, which was not saved. Set the environment variable {name} to it.")
    return PLACEHOLDER.sub(lambda match: os.environ[match[1]], text)
