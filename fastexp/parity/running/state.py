"""The state of modules and other objects: recording all of it to put it back, and the part that a file can hold."""

import copy
import math
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from operator import is_
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Sampler

from fastexp.parity.values import same_bits

TORCHS_OWN = frozenset(vars(nn.Module()))
REGISTRIES = ("_parameters", "_buffers", "_modules")
LIBRARIES = sys.stdlib_module_names - {"__main__"} | {"torch", "numpy", "numba", "triton", "pytest", "_pytest"}
"""Their objects, such as loggers and compilers, hold no state of the code under test."""
GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
ATOMS = frozenset([int, float, bool, str, bytes, type(None)])


class CallableModule(nn.Module):
    """A plain callable object, as a module."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function
        self.tolerance = getattr(function, "tolerance", None)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


class Snapshot:
    """Everything that a call could change in some objects: attributes, containers, tensors, arrays and generators.

    It is put back in place, because a copy of a module would lose its compiled code, and a closure cannot be copied.

    Args:
        named: The parameters and buffers among them.
        earlier: A snapshot of the same objects, whose copies are shared for the tensors that have not changed.
        twins: Copies of another side's tensors, by name, which are shared in the same way.
        max_bytes: Tensors and arrays that no longer fit in this are left out.
    """

    def __init__(
        self,
        roots: Iterable[Any],
        named: dict[str, Tensor],
        earlier: "Snapshot | None" = None,
        *,
        twins: dict[str, Tensor] | None = None,
        max_bytes: float = math.inf,
    ) -> None:
        self._named = named
        copies = {id(named[name]): values for name, values in (twins or {}).items() if name in named}
        copies |= {key: saved[2] for key, saved in earlier._tensors.items()} if earlier else {}
        self._tensors: dict[int, tuple[Tensor, Tensor, Tensor]] = {}
        """By id: the tensor, an alias of its memory, and a copy of its values."""
        self._gradients = [(x, x.grad) for x in named.values() if x.requires_grad and x.is_leaf]
        self._contents: list[tuple[Any, Any]] = []
        for item in mutable_parts(roots):
            if isinstance(item, np.ndarray) or (isinstance(item, Tensor) and _is_dense(item)):
                if item.nbytes > max_bytes:
                    continue
                max_bytes -= item.nbytes
            if not isinstance(item, Tensor):
                self._contents.append((item, _contents(item)))
            elif _is_dense(item):
                memory, known = item.data, copies.get(id(item))
                values = (
                    known if known is not None and _is_dense(known) and same_bits(known, memory) else memory.clone()
                )
                self._tensors[id(item)] = item, memory, values

    def restore(self) -> None:
        for item, contents in self._contents:
            _put_back(item, contents)
        for tensor, memory, values in self._tensors.values():
            if not tensor.is_set_to(memory) or tensor.dtype != memory.dtype:
                _set_memory(tensor, memory)
            if not same_bits(memory, values):
                with torch.inference_mode(memory.is_inference()):
                    memory.copy_(values)
                if isinstance(tensor, nn.Parameter) or tensor.requires_grad:  # A cache may be keyed by the version.
                    torch.autograd.graph.increment_version(tensor)
        for tensor, gradient in self._gradients:
            if tensor.grad is not gradient:
                tensor.grad = gradient

    def is_like(self, earlier: "Snapshot") -> bool:
        """Whether nothing has changed since an earlier snapshot. Arrays and generators count as changed."""
        tensors = ([saved[2] for saved in own._tensors.values()] for own in (self, earlier))
        return _is_same(*tensors) and _is_same(self._contents, earlier._contents)

    def restore_for_a_call(self) -> None:
        """With a copy of each `.grad`, since code that calls `backward` itself adds to them in place."""
        self.restore()
        for tensor, gradient in self._gradients:
            if gradient is not None:
                tensor.grad = gradient.clone()

    def take_added_gradients(self) -> dict[int, Tensor]:
        """What has been added to each `.grad` since `restore_for_a_call`, by the tensor's id. They are then cleared."""
        added = {}
        for tensor, before in self._gradients:
            if (after := tensor.grad) is not None:
                tensor.grad = None
                if before is None:
                    added[id(tensor)] = after.to_dense()
                elif not after.is_sparse and not same_bits(after, before):
                    added[id(tensor)] = after - before
        return added

    def convert(self, change: Callable[[Tensor], Tensor]) -> None:
        """Give each tensor the memory that `change` returns for it, until the next `restore`."""
        with torch.no_grad():
            for tensor, _, _ in self._tensors.values():
                if tensor.grad_fn is None and (changed := change(tensor)) is not tensor:
                    _set_memory(tensor, changed)

    def weights(self) -> dict[str, Tensor]:
        """Return the saved named tensors. One that is unchanged since the `earlier` snapshot is the same object."""
        return {name: self._tensors[id(x)][2] if id(x) in self._tensors else x for name, x in self._named.items()}

    def with_weights(self, weights: dict[str, Tensor]) -> "Snapshot":
        """This state with other values for some named tensors. They must not be written to afterwards."""
        other = copy.copy(self)
        other._tensors = dict(self._tensors)
        for name, values in weights.items():
            tensor, memory, _ = self._tensors.get(id(self._named.get(name)), (None, None, None))
            if tensor is not None and memory is not None and memory.shape == values.shape:
                other._tensors[id(tensor)] = tensor, memory, values.detach().to(memory)
        return other


def mutable_parts(roots: Iterable[Any]) -> Iterator[Any]:
    """Each module, container, tensor, array and generator in or under the roots, once."""
    pending, seen = list(roots)[::-1], dict[int, Any]()
    while pending:
        item = pending.pop()
        if type(item) in ATOMS or id(item) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, (Tensor, np.ndarray, set, *GENERATORS)):
            yield item
        elif isinstance(item, nn.Module):
            yield item
            attributes = vars(item)
            pending += [x for name, x in attributes.items() if name not in TORCHS_OWN and type(x) not in ATOMS]
            if isinstance(item, torch.jit.ScriptModule):
                pending += [*item.parameters(), *item.buffers(), *item.children()]
            else:
                pending += [attributes[name] for name in REGISTRIES]
        elif isinstance(item, dict | list | deque):
            yield item
            pending += reversed(item.values() if isinstance(item, dict) else item)
        elif isinstance(item, tuple):
            pending += reversed(item)
        elif is_users_object(item):
            pending.append(vars(item))


def is_users_object(value: Any) -> bool:
    package = str(type(value).__module__).partition(".")[0]
    is_own = isinstance(value, SimpleNamespace | DataLoader | Dataset | Sampler) or package not in LIBRARIES
    return is_own and not isinstance(value, ModuleType) and type(getattr(value, "__dict__", None)) is dict


def _contents(item: Any) -> Any:
    if isinstance(item, nn.Module):
        return getattr(item, "training", None), dict(vars(item))  # A frozen TorchScript module has no mode.
    if isinstance(item, dict):
        return dict(item)
    if isinstance(item, list | deque | set):
        return list(item)
    if isinstance(item, np.ndarray):
        return item.copy() if item.flags.writeable and not isinstance(item, np.memmap) else None
    if isinstance(item, np.random.Generator):
        return item.bit_generator.state
    return item.getstate() if isinstance(item, random.Random) else item.get_state()


def _is_same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(_is_same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(_is_same, a, b))
    return type(a) in ATOMS and a == b


def _put_back(item: Any, contents: Any) -> None:
    """Restore `item` in place. Unchanged containers are not written to, which would disturb dynamo's guards."""
    if isinstance(item, nn.Module):
        _put_back(vars(item), contents[1])
        # A scripted module keeps its mode outside its attributes.
        if contents[0] is not None and item.training != contents[0]:
            item.training = contents[0]
    elif isinstance(item, dict):
        if list(item) != list(contents) or not all(map(is_, item.values(), contents.values())):
            item.clear()
            for key, value in contents.items():
                item[key] = value
    elif isinstance(item, list | deque | set):
        if len(item) != len(contents) or not all(map(is_, item, contents)):
            item.clear()
            (item.update if isinstance(item, set) else item.extend)(contents)
    elif isinstance(item, np.ndarray):
        if contents is not None:
            item[...] = contents
    elif isinstance(item, np.random.Generator):
        item.bit_generator.state = contents
    else:
        (item.setstate if isinstance(item, random.Random) else item.set_state)(contents)


def _set_memory(tensor: Tensor, memory: Tensor) -> None:
    if tensor.is_inference():
        with torch.inference_mode():
            tensor.data = memory if memory.is_inference() else memory.clone()
    else:
        tensor.data = memory


def _is_dense(tensor: Tensor) -> bool:
    is_plain = type(tensor.data) is Tensor and tensor.layout == torch.strided
    return is_plain and not (tensor.is_nested or tensor.is_meta or tensor.is_quantized)


def plain_state(module: nn.Module, *, tensors: bool = False) -> dict[str, Any]:
    """Copies of the module's own attributes that are numbers or lists of numbers, and on request, tensors."""
    state: dict[str, Any] = {}
    for name, value in _attributes(module).items():
        if name in TORCHS_OWN:
            continue
        if all(type(item) in (int, float) for item in (value if type(value) is list else [value])):
            state[name] = copy.copy(value)
        elif tensors and type(value) is Tensor and not value.requires_grad:
            state[name] = value.clone()
    return state


def set_plain_state(module: nn.Module, state: dict[str, Any]) -> None:
    _attributes(module).update(copy.deepcopy(state))


def _attributes(module: nn.Module) -> dict[str, Any]:
    return getattr(module.function, "__dict__", {}) if isinstance(module, CallableModule) else vars(module)
