"""Values nested in tuples, lists and dicts."""

import copy
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

T = TypeVar("T")


def leaves(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each leaf with the way to it, such as "[0].targets"."""
    if isinstance(tree, Mapping):
        children = [(f"[{key!r}]", value) for key, value in tree.items()]
    elif isinstance(tree, tuple) and hasattr(tree, "_fields"):
        children = [(f".{name}", value) for name, value in zip(tree._fields, tree, strict=True)]
    elif isinstance(tree, tuple | list):
        children = [(f"[{index}]", value) for index, value in enumerate(tree)]
    elif is_dataclass(tree) and not isinstance(tree, type):
        children = [(f".{field.name}", getattr(tree, field.name)) for field in fields(tree)]
    else:
        yield path, tree
        return
    for step, child in children:
        yield from leaves(child, path + step)


def map_leaves(kind: type[T], change: Callable[[T], Any], tree: Any) -> Any:
    """Return a copy of the tree, with `change` applied to the leaves of one kind."""
    return map_every_leaf(lambda leaf: change(leaf) if isinstance(leaf, kind) else leaf, tree)


def map_every_leaf(change: Callable[[Any], Any], tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> Any:
    """Return a copy of the tree, with `change` applied to each leaf in the order of `leaves`."""
    if is_leaf and is_leaf(tree):
        return change(tree)
    if isinstance(tree, Mapping):
        mapped = copy.copy(tree) if isinstance(tree, dict | UserDict) else {}  # A Counter, say, stays one.
        for key, value in tree.items():
            mapped[key] = map_every_leaf(change, value, is_leaf)
        return mapped
    if isinstance(tree, tuple | list):
        children = [map_every_leaf(change, value, is_leaf) for value in tree]
        return type(tree)(*children) if hasattr(tree, "_fields") else type(tree)(children)
    if is_dataclass(tree) and not isinstance(tree, type):
        values = {field.name: map_every_leaf(change, getattr(tree, field.name), is_leaf) for field in fields(tree)}
        return replace(tree, **{field.name: values[field.name] for field in fields(tree) if field.init})
    return change(tree)
