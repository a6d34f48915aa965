"""Whether a value from YAML or the command line suits a constructor's annotation."""

import types
from collections.abc import Sequence
from enum import Enum
from pathlib import PurePath
from typing import Any, Literal, Union, get_args, get_origin

from fastexp.support.errors import InputError, check_choice

SCALARS: dict[Any, str] = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


def check_type(key: str, value: Any, annotation: Any) -> None:
    """Only scalars, choices and lists are judged. Anything else is left to the constructor."""
    members = get_args(annotation) if get_origin(annotation) in (Union, types.UnionType) else (annotation,)
    if any(_fits(value, member) for member in members):
        return
    if choices := [choice for member in members if get_origin(member) is Literal for choice in get_args(member)]:
        check_choice(key, value, dict.fromkeys(map(str, choices)))
    expected = [SCALARS.get(member, "a list") for member in members if member in SCALARS or _is_list(member)]
    if expected:
        raise InputError(f"{key} must be {' or '.join(expected)}, not {value!r}.")


def _is_list(annotation: Any) -> bool:
    return (get_origin(annotation) or annotation) in (list, tuple, Sequence)


def _fits(value: Any, annotation: Any) -> bool:
    if get_origin(annotation) is Literal:
        return value in get_args(annotation)
    if _is_list(annotation):
        return isinstance(value, list)
    if annotation in SCALARS or annotation is types.NoneType:
        return type(value) is annotation or (annotation is float and type(value) is int)
    if isinstance(annotation, type) and issubclass(annotation, PurePath | Enum):
        return isinstance(value, str)
    return annotation in (Any, object) or isinstance(value, dict | list)
