"""Checking a config node against its constructor, and building it."""

import difflib
import inspect
import re
import types
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property, partial
from inspect import Parameter
from pathlib import PurePath
from typing import Any, Literal, Union, get_args, get_origin

from hydra.utils import get_object

from fastexp.config.schema import not_a_pair, unknown_key
from fastexp.protocols import DatasetMembers, PairMembers, Side
from fastexp.support.config_keys import flatten
from fastexp.support.errors import ArgumentError, InputError, check_choice
from fastexp.support.secrets import revealed

# Whether a value from YAML or the command line suits a constructor's annotation.

SCALARS: dict[Any, str] = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


def check_type(key: str, value: Any, annotation: Any) -> None:
    # Only scalars, choices and lists are judged. Anything else is left to the constructor.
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


PAIR_TARGET = "fastexp.pair"
IN_DISTRIBUTION = "equal_in_distribution"
PAIR_KEYS = ("impl", *get_args(Side), IN_DISTRIBUTION)
HYDRAS_KEYS = ("_target_", "_partial_", "_args_")
TYPO_SIMILARITY = 0.8


@dataclass(frozen=True)
class Component:
    """A node with a `_target_`, and the facts that its constructor receives without the config naming them."""

    key: str
    node: Mapping[str, Any]
    facts: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def sides(self) -> "dict[str, Component]":
        """Of a pair that is made of two classes. For anything else, there are none."""
        if self.node["_target_"] != PAIR_TARGET:
            return {}
        if "impl" not in self.node or not all(_is_component(self.node.get(side)) for side in get_args(Side)):
            raise InputError(
                f"{self.key}: a pair needs `impl: ${{impl}}`, and a _target_ under `reference` and `optimized`."
            )
        shared = {name: value for name, value in self._arguments.items() if name not in PAIR_KEYS}
        for side in get_args(Side):
            name = min(shared.keys() & self.node[side].keys(), default=None)
            if name:
                raise InputError(f"{self.key}.{name} is for both sides, but {self.key}.{side}.{name} is set too.")
        return {
            side: Component(f"{self.key}.{side}", {**self.node[side], **shared}).given(self.facts)
            for side in get_args(Side)
        }

    @cached_property
    def target(self) -> Callable[..., Any]:
        if self.sides:
            return self.sides["optimized"].target
        try:
            target: Callable[..., Any] = get_object(self.node["_target_"])
        except (ImportError, ValueError) as error:
            raise InputError(
                f"{self.key}._target_: cannot import {self.node['_target_']} ({error.__cause__ or error}). "
                "Your own module must be installed, or lie in the current folder."
            ) from error
        if not callable(target):
            raise InputError(f"{self.key}._target_: {self.node['_target_']} is not a class.")
        return target

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        if self.sides:
            return self.sides["reference"].parameters | self.sides["optimized"].parameters
        return {
            name: parameter
            for name, parameter in self._signature.parameters.items()
            if parameter.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
        }

    @cached_property
    def _signature(self) -> inspect.Signature:
        try:
            return inspect.signature(self.target, eval_str=True)
        except (NameError, AttributeError, TypeError):  # An annotation that exists only for type checkers.
            return inspect.signature(self.target)
        except ValueError:  # A built-in function, or a class from C.
            return inspect.signature(lambda *args, **kwargs: None)

    @property
    def is_checked(self) -> bool:
        return any(key.split(".")[-1] == "impl" and value == "checked" for key, value in flatten(self.node).items())

    @property
    def is_equal_in_distribution(self) -> bool:
        """As a pair declares by a key, or a class by an attribute."""
        declared = self.node.get(IN_DISTRIBUTION) if self.sides else None
        return bool(PairMembers(self.target).equal_in_distribution if declared is None else declared)

    @property
    def missing(self) -> list[str]:
        """The required arguments that neither the config nor the facts give."""
        if self.sides:
            return [name for side in self.sides.values() for name in side.missing]
        by_name = list(self.parameters.items())[len(self.node.get("_args_", ())) :]
        required = (name for name, parameter in by_name if parameter.default is Parameter.empty)
        return [name for name in required if name not in self.node and name not in self.facts]

    def given(self, facts: Mapping[str, Any]) -> "Component":
        """Return it with those of `facts` that the constructor names. A value in the config takes precedence."""
        named = {name: facts[name] for name in self.parameters if name in facts and name not in self.node}
        return replace(self, facts={**self.facts, **named})

    def checking_only_itself(self) -> "Component":
        """Return it with the pairs inside it on their optimized side."""
        inner = {
            name: value for name, value in self.node.items() if _is_component(value) and value.get("impl") == "checked"
        }
        return replace(
            self, node={**self.node, **{name: {**value, "impl": "optimized"} for name, value in inner.items()}}
        )

    def check(self, pairs: list[str]) -> None:
        """Refuse unknown keys and values of the wrong type. `pairs` are the run's, for the message."""
        if self.sides:
            check_type(f"{self.key}.{IN_DISTRIBUTION}", self.node.get(IN_DISTRIBUTION, False), bool)
            if self.node.get(IN_DISTRIBUTION) and self.key != "sampler":
                raise InputError(f"{self.key}.{IN_DISTRIBUTION} is for samplers alone. Use fastexp.check_distribution.")
            for side in self.sides.values():
                side.check(pairs)
            return
        takes_any = any(parameter.kind is Parameter.VAR_KEYWORD for parameter in self._signature.parameters.values())
        if inspect.isclass(self.target) and hasattr(self.target.__init__, "__wrapped__"):
            takes_any = True  # The wrapper may take more than it shows, as that of transformers' configs does.
        if self.target.__init__.__qualname__ == "Module.__init__":
            takes_any = False  # A torch module without a constructor of its own, whose **kwargs refuse every key.
        for name, value in self._arguments.items():
            parameter = self.parameters.get(name)
            if parameter is None and not takes_any:
                if name == "impl":
                    raise InputError(f"{not_a_pair(self.key, pairs)} Its class is {self.node['_target_']}.")
                optional = [key for key, other in self.parameters.items() if other.default is not Parameter.empty]
                settable = [key for key in self.parameters if key in self.node or key in optional]
                raise unknown_key(f"{self.key}.{name}", settable)
            if parameter is None and (meant := self._near_miss(name)):
                raise InputError(
                    f"Unknown key {self.key}.{name}. Did you mean {self.key}.{meant}? "
                    f"{self.node['_target_']} accepts any key, so it could ignore this one."
                )
            is_plain = not _is_component(value) and name != "impl"
            if is_plain and parameter is not None and value is not parameter.default:
                check_type(f"{self.key}.{name}", value, parameter.annotation)
            _map_components(f"{self.key}.{name}", value, lambda inner: inner.check(pairs))

    def _near_miss(self, name: str) -> str | None:
        """Return the argument, of this constructor or a base's, of which a key for **kwargs looks like a typo."""
        owners: Sequence[Any] = self.target.__mro__[:-1] if inspect.isclass(self.target) else [self.target]
        arguments = set(self.parameters)
        for owner in owners[1:]:
            with suppress(ValueError, TypeError):
                arguments |= inspect.signature(owner).parameters.keys()
        arguments -= {"args", "kwargs"}
        close = difflib.get_close_matches(name.lower(), arguments, n=1, cutoff=TYPO_SIMILARITY)
        if name in arguments or not close or re.sub(r"\d", "", name) == re.sub(r"\d", "", close[0]):  # As in beta2.
            return None
        for owner in owners:
            with suppress(OSError, TypeError):
                if re.search(rf"[\"']{re.escape(name)}[\"']", inspect.getsource(owner)):  # As in kwargs.pop("name").
                    return None
        return close[0]

    def build(self, checked_as: Side = "optimized") -> Any:
        # A component never sees `impl="checked"`: it gets `checked_as` instead.
        if self.sides:
            return self.sides[self._build_value("impl", self.node["impl"], checked_as)].build(checked_as)
        is_bound = self.node.get("_partial_") or (self.missing and self._may_be_a_function)
        if self.missing and not is_bound:
            raise InputError(
                f"{self.key}: {self.node['_target_']} needs {', '.join(self.missing)}, which neither the config nor "
                f"the dataset gives. Set +{self.key}.{self.missing[0]}=VALUE."
            )
        arguments = {name: self._build_value(name, value, checked_as) for name, value in self._arguments.items()}
        args = self._build_value("_args_", self.node.get("_args_", []), checked_as)
        if is_bound:
            return partial(self.target, *args, **self.facts, **arguments)
        try:
            return self.target(*args, **self.facts, **arguments)
        except ArgumentError as error:
            raise InputError(f"{self.key}.{error}") from error
        except InputError:
            raise
        except ValueError as error:
            raise InputError(f"{self.key}: {self.node['_target_']} refused its arguments: {error}") from error

    @property
    def _arguments(self) -> dict[str, Any]:
        return {name: value for name, value in self.node.items() if name not in HYDRAS_KEYS}

    @property
    def _may_be_a_function(self) -> bool:
        """A loss or an argument, such as a `collate_fn`, can be a function to call later with what it still lacks."""
        own_key = self.key.removesuffix(".reference").removesuffix(".optimized")
        return not inspect.isclass(self.target) and (own_key == "loss" or "." in own_key)

    def _build_value(self, name: str, value: Any, checked_as: Side) -> Any:
        if _is_component(value) and name in DatasetMembers(self.target).lazy_arguments:
            return partial(Component(f"{self.key}.{name}", value).build, checked_as)
        if name == "impl" and value == "checked":
            return checked_as
        if isinstance(value, str):
            return revealed(value, f"{self.key}.{name}")
        if isinstance(value, list):
            return [self._build_value(f"{name}.{k}", item, checked_as) for k, item in enumerate(value)]
        if isinstance(value, Mapping) and not _is_component(value):
            inner = replace(self, key=f"{self.key}.{name}")
            return {key: inner._build_value(key, item, checked_as) for key, item in value.items()}
        return _map_components(f"{self.key}.{name}", value, lambda inner: inner.build(checked_as))


def _map_components(key: str, value: Any, change: Callable[[Component], Any]) -> Any:
    """Return the value, with `change` applied to the outermost components in it."""
    if _is_component(value):
        return change(Component(key, value))
    if isinstance(value, Mapping):
        return {name: _map_components(f"{key}.{name}", item, change) for name, item in value.items()}
    if isinstance(value, list):
        return [_map_components(f"{key}.{k}", item, change) for k, item in enumerate(value)]
    return value


def _is_component(value: Any) -> bool:
    return isinstance(value, Mapping) and "_target_" in value
