"""One side of a comparison: a callable, the modules and parameters behind it, and their state."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from fastexp.parity.running.state import LIBRARIES, Snapshot, is_users_object
from fastexp.support.errors import ArgumentError

WRAPPERS = ("_orig_mod.", "_checkpoint_wrapped_module.")
"""What torch.compile and activation checkpointing add to the names of parameters."""
SEARCH_DEPTH, SEARCH_WIDTH = 6, 256


class Side:
    """The reference or the candidate. It runs the user's own objects, and restores `state` before each run.

    Args:
        arguments: Values that the callable will be given. Modules among them count as its own.
        twin: The other side. Weights that are equal on both are saved only once.
    """

    def __init__(self, function: Callable[..., Any], arguments: Iterable[Any] = (), twin: "Side | None" = None) -> None:
        self.function = function
        given = [value for value in arguments if isinstance(value, nn.Module)]
        self.modules = _outermost([*reachable(function, nn.Module), *given])
        if any(nn.parameter.is_lazy(weight) for module in self.modules for weight in module.parameters()):
            raise ArgumentError("reference and candidate must be initialised. Call a lazy module once first.")
        self.captured: list[Tensor] = []
        """Tensors that require a gradient and belong to none of the modules."""
        self.is_reentrant = False
        """Whether it was seen to use reentrant checkpointing, which refuses `autograd.grad`."""
        self._parameters = self._named(nn.Module.named_parameters)
        self._owners = [*_owners(function), *self.modules]
        twins = twin.state.weights() if twin else None
        self.state: Snapshot = Snapshot(self._owners, self._parameters | self.buffers(), twins=twins)
        parts = (part for module in self.modules for part in module.modules())
        self._given_modes = {part: getattr(part, "training", False) for part in parts}

    @property
    def root(self) -> nn.Module | None:
        """The one module that the side runs, if there is one."""
        return self.modules[0] if len(self.modules) == 1 else None

    @property
    def is_in_evaluation_mode(self) -> bool:
        return not any(self._given_modes.values())

    @property
    def has_state(self) -> bool:
        return any(isinstance(owner, nn.Module) or is_users_object(owner) for owner in self._owners)

    @property
    def is_traced(self) -> bool:
        """Tracing, exporting and freezing fix a module in the mode that it was in."""
        fixed = (torch.jit._trace.TopLevelTracedModule, torch.fx.GraphModule)
        return any(isinstance(part, fixed) or not hasattr(part, "training") for part in self._given_modes)

    def parameters(self) -> dict[str, Tensor]:
        return self._parameters

    def buffers(self) -> dict[str, Tensor]:
        return self._named(nn.Module.named_buffers)

    def kept_scalars(self) -> dict[str, Tensor]:
        """The float scalars in its modules' plain attributes, such as an auxiliary loss."""
        return self._named(_scalar_attributes)

    def snapshot(self) -> Snapshot:
        return Snapshot([*self._owners, *self.captured], self._parameters | self.buffers(), self.state)

    @contextmanager
    def editing(self) -> Iterator[None]:
        """What the block does to the modules becomes part of `state`."""
        self.state.restore()
        yield
        self.state = self.snapshot()

    def set_mode(self, training: bool | None) -> None:
        """None is the mode that each submodule was given in. `train` is called, since a module may act on it."""
        with self.editing():
            for module in self.modules:
                if training is not None:
                    module.train(training)
                elif module.training != self._given_modes[module]:
                    module.train(self._given_modes[module])
            if training is None:
                for part, given in self._given_modes.items():
                    part.training = given

    def settle(self, used: set[int] | None, leaves: Iterable[Tensor]) -> None:
        """Update the modules and parameters from the ids of the tensors that a call `used` and its graph's `leaves`."""
        with self.editing():
            if used is not None:  # A closure may see modules that it never calls, such as the other side's.
                owned = {module: {*map(id, module.parameters())} for module in self.modules}
                self.modules = [module for module, own in owned.items() if not own or own & used]
            self._parameters = self._named(nn.Module.named_parameters)
            known = {*map(id, self._parameters.values())}
            self.captured = [leaf for leaf in leaves if id(leaf) not in known]
            self._parameters |= {f"captured[{k}]": tensor for k, tensor in enumerate(self.captured)}

    def _named(self, named: Callable[[nn.Module], Iterable[tuple[str, Any]]]) -> dict[str, Tensor]:
        if self.root is not None:
            return {plain_name(name): tensor for name, tensor in named(self.root)}
        return {
            f"{k}.{plain_name(name)}": tensor for k, module in enumerate(self.modules) for name, tensor in named(module)
        }


def _scalar_attributes(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for prefix, part in module.named_modules():
        for name, value in vars(part).items():
            if isinstance(value, Tensor) and not value.ndim and value.is_floating_point():
                yield f"{prefix}.{name}".removeprefix("."), value


def plain_name(name: str) -> str:
    for wrapper in WRAPPERS:
        name = name.replace(wrapper, "")
    return name


def submodules(module: nn.Module) -> dict[str, nn.Module]:
    """By their names without wrappers. The module itself is under the empty name."""
    return {plain_name(f"{name}.").removesuffix("."): part for name, part in module.named_modules()}


def _owners(function: Any) -> list[Any]:
    """The objects whose attributes are the callable's state. Closures and globals are not included."""
    if isinstance(function, partial):
        return _owners(function.func)
    if isinstance(function, MethodType):
        return [function.__self__]
    return [] if isinstance(function, FunctionType) else [function]


def reachable(value: Any, kind: Any) -> Iterator[Any]:
    """The objects of that kind which a call to the value could use, as far as its closures and attributes show."""
    seen = set[int]()

    def search(value: Any, depth: int) -> Iterator[Any]:
        if isinstance(value, kind):
            yield value
        elif depth and id(value) not in seen:
            seen.add(id(value))
            for inner in islice(_references(value), SEARCH_WIDTH):
                yield from search(inner, depth - 1)

    return search(value, SEARCH_DEPTH)


def _references(value: Any) -> Iterator[Any]:
    """What a call to the value, or code that holds it, can reach in one step."""
    if isinstance(value, partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif isinstance(value, MethodType):
        yield from (value.__self__, value.__func__)
    elif isinstance(value, FunctionType):
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # It is not assigned yet.
                yield cell.cell_contents
        yield from (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
        yield getattr(value, "__wrapped__", None)
        if str(value.__globals__.get("__name__")).partition(".")[0] not in LIBRARIES:
            for found in map(value.__globals__.get, _global_names(value.__code__)):
                if not isinstance(found, FunctionType) or found.__module__ == value.__module__:
                    yield found
    elif isinstance(value, list | tuple | dict):
        yield from value.values() if isinstance(value, dict) else value
    elif is_users_object(value):
        yield from vars(value).values()


def _global_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)


def _outermost(modules: list[nn.Module]) -> list[nn.Module]:
    distinct = list({id(module): module for module in modules}.values())
    inner = {id(part) for module in distinct for part in module.modules() if part is not module}
    return [module for module in distinct if id(module) not in inner]
