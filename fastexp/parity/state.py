"""What a module keeps in plain attributes, such as a count of its calls, rather than in buffers."""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

M = TypeVar("M", bound=nn.Module)
TORCHS_OWN = frozenset(vars(nn.Module()))


class CallableModule(nn.Module):
    """A plain callable object, as a module."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function
        self.tolerance = getattr(function, "tolerance", None)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def stand_in(module: M) -> M:
    """A twin with the same tensors and submodules, whose calls leave the module's own attributes as they were."""
    twin = copy.copy(module)
    if isinstance(twin, CallableModule):
        twin.function = copy.copy(twin.function)
    attributes = _attributes(twin)
    for name in attributes.keys() - TORCHS_OWN:
        if isinstance(attributes[name], list | dict | set):
            attributes[name] = copy.copy(attributes[name])
    return twin


def plain_state(module: nn.Module) -> dict[str, Any]:
    """Copies of its numbers, and of its lists of numbers."""
    own = {name: value for name, value in _attributes(module).items() if name not in TORCHS_OWN}
    return {
        name: copy.copy(value)
        for name, value in own.items()
        if all(type(item) in (int, float) for item in (value if type(value) is list else [value]))
    }


def set_plain_state(module: nn.Module, state: dict[str, Any]) -> None:
    _attributes(module).update(copy.deepcopy(state))


def _attributes(module: nn.Module) -> dict[str, Any]:
    return getattr(module.function, "__dict__", {}) if isinstance(module, CallableModule) else vars(module)
