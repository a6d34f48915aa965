"""Calling the user's callbacks."""

from collections.abc import Mapping
from typing import Any

from fastexp.config.component import Component
from fastexp.support.errors import InputError, listing

EVENTS = ("on_step", "on_validation", "on_end")


def check_callbacks(nodes: Mapping[str, Any]) -> None:
    for name, node in nodes.items():
        Component(f"callbacks.{name}", node).check([])


class Callbacks:
    def __init__(self, nodes: Mapping[str, Any], facts: Mapping[str, Any]) -> None:
        self._all = {name: Component(f"callbacks.{name}", node).given(facts).build() for name, node in nodes.items()}
        for name, callback in self._all.items():
            hooks = {method for method in dir(callback) if method.startswith("on_")}
            unknown = sorted(hook for hook in hooks - {*EVENTS} if callable(getattr(callback, hook)))
            if unknown or not hooks:
                problem = (
                    f"has {listing(unknown, 3)}, which would never be called" if unknown else "has no method to call"
                )
                raise InputError(f"callbacks.{name} {problem}. A callback may have {', '.join(EVENTS)}.")
            if hasattr(callback, "state_dict") != hasattr(callback, "load_state_dict"):
                raise InputError(f"callbacks.{name} needs both state_dict and load_state_dict, or neither.")

    def send(self, event: str, *arguments: Any) -> None:
        for callback in self._all.values():
            if hasattr(callback, event):
                getattr(callback, event)(*arguments)

    def state_dict(self) -> dict[str, Any]:
        return {name: each.state_dict() for name, each in self._all.items() if hasattr(each, "state_dict")}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        for name, state in saved.items():
            self._all[name].load_state_dict(state)
