"""One side of a comparison: a callable, its arguments, and the state that is saved and put back around a call."""

import copy
import inspect
import math
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, islice
from operator import is_
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.lib.array_utils import byte_bounds
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Sampler

from fastexp.parity.values import same_bits, span
from fastexp.support.devices import generator_states, listed_states, set_generator_states
from fastexp.support.errors import ArgumentError
from fastexp.support.trees import leaves, map_every_leaf

# The global random generators of torch, NumPy and Python, as one.


def get_random_state() -> dict[str, Any]:
    return generator_states() | {"numpy": np.random.get_state(), "python": random.getstate()}


def set_random_state(state: dict[str, Any]) -> None:
    set_generator_states(state)
    np.random.set_state(state["numpy"])
    random.setstate(state["python"])


def random_position(state: dict[str, Any]) -> int:
    """Return a hash of the state. Two calls that start from one state end at the same if they drew as many numbers."""
    tensors = (tensor.numpy().tobytes() for tensor in listed_states(state))
    return hash((*tensors, state["numpy"][1].tobytes(), state["numpy"][2], state["python"]))


@contextmanager
def forked_generators() -> Iterator[dict[str, Any]]:
    """Put the generators back after the block."""
    state = get_random_state()
    try:
        yield state
    finally:
        set_random_state(state)


# The arguments of a call: reading them from what the user gave, and copying them with their strides.

ALIGNMENT = 4096
"""A copy keeps its offset into its storage up to this many elements, since kernels depend on alignment."""


class Call:
    """One test case for `check_pair` that has keyword arguments, such as `Call(input_ids, attention_mask=mask)`.

    Args:
        *args, **kwargs: The arguments that both implementations are called with.
    """

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self.args, self.kwargs = args, kwargs

    def __repr__(self) -> str:
        words = [*map(repr, self.args), *(f"{name}={value!r}" for name, value in self.kwargs.items())]
        return f"Call({', '.join(words)})"


def cases(inputs: Any, reference: Callable[..., Any]) -> Iterator[Call]:
    """Yield the calls that the `inputs` of `check_pair` stand for."""
    if isinstance(inputs, str) or (isinstance(inputs, Mapping) and not _names_parameters(inputs, reference)):
        raise ArgumentError(
            "inputs must be a tuple of arguments, a fastexp.Call(*args, **kwargs), or an iterable of such cases."
        )
    if isinstance(inputs, Mapping):
        inputs = Call(**inputs)
    for case in [inputs] if isinstance(inputs, Call | tuple | Tensor | np.ndarray) else inputs:
        if isinstance(case, Call):
            call = case
        elif isinstance(case, tuple) or _lists_arguments(case, inputs, reference):
            call = Call(*case)
        elif isinstance(case, Mapping) and len(_parameters(reference)) > 1 and _names_parameters(case, reference):
            call = Call(**case)
        else:
            call = Call(case)
        # A generator cannot be copied for each call, but an iterator over its items can.
        yield Call(*map(_copyable, call.args), **{name: _copyable(value) for name, value in call.kwargs.items()})


def first_and_all(calls: Iterator[Call]) -> tuple[Call, Iterator[Call]]:
    if (first := next(calls, None)) is None:
        raise ArgumentError("inputs has no case. For a call without arguments, give the empty tuple.")
    return first, chain([first], calls)


def _copyable(value: Any) -> Any:
    return iter(list(value)) if isinstance(value, Iterator) else value


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    function = getattr(function, "_orig_mod", function)
    try:
        return inspect.signature(function.forward if isinstance(function, nn.Module) else function).parameters
    except (TypeError, ValueError):  # Some built-in functions have none.
        return {}


def _lists_arguments(case: Any, inputs: Any, function: Callable[..., Any]) -> bool:
    """Return whether to unpack a loader's batch or a list of tensors."""
    # A collate function takes the list as one argument.
    if not isinstance(case, list) or not (isinstance(inputs, DataLoader) or {*map(type, case)} == {Tensor}):
        return False
    takes_one = [p.kind is p.VAR_POSITIONAL for p in _parameters(function).values()] == [False]
    return len(case) == 1 or not takes_one


def _names_parameters(batch: Mapping[Any, Any], function: Callable[..., Any]) -> bool:
    """Return whether a dict is a batch of keywords, as a tokenizer returns, rather than one argument."""
    parameters = _parameters(function).values()
    names = {p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    return bool(names & batch.keys()) and (takes_any or batch.keys() <= names)


def named_inputs(call: Call) -> dict[str, Any]:
    """Return each leaf of the arguments, by a path such as "input[0]" or "input['mask']"."""
    return dict([*leaves(call.args, "input"), *leaves(call.kwargs, "input")])


def map_inputs(change: Callable[[Any, str], Any], call: Call) -> Call:
    """Apply `change(leaf, path)` to each leaf. A tensor that was passed twice stays one object."""
    paths, changed = iter(named_inputs(call)), dict[int, Any]()

    def change_once(leaf: Any) -> Any:
        path = next(paths)
        if not isinstance(leaf, Tensor | np.ndarray):
            return change(leaf, path)
        if id(leaf) not in changed:
            changed[id(leaf)] = change(leaf, path)
        return changed[id(leaf)]

    args, kwargs = map_every_leaf(change_once, (call.args, call.kwargs))
    return Call(*args, **kwargs)


def needs_gradient(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def detached(call: Call, *, gradients: bool = True) -> Call:
    """Detach the inputs from the caller's autograd graph, without copying them."""
    return map_inputs(lambda x, _: x.detach().requires_grad_(gradients) if needs_gradient(x) else x, call)


def fresh_copy(call: Call) -> Call:
    """Copy the inputs so that a side may overwrite them. Copies keep strides, and gradients reach the originals."""
    return map_inputs(lambda leaf, _: _copy_leaf(leaf), call)


def _copy_leaf(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return _Copy.apply(leaf) if leaf.requires_grad else _copy_tensor(leaf)
    if type(leaf) is np.ndarray and not leaf.flags.forc and not leaf.dtype.hasobject:
        start, end = byte_bounds(leaf)
        array = np.ndarray(leaf.shape, leaf.dtype, bytearray(end - start), leaf.ctypes.data - start, leaf.strides)
        array[...] = leaf
        return array
    if isinstance(leaf, int | float | str | nn.Module | None):
        return leaf
    # deepcopy refuses tensors that are part of a graph, such as those in a cache of keys and values.
    tensors = {id(x): _copy_tensor(x.detach()) for x in mutable_parts([leaf]) if needs_gradient(x) and not x.is_leaf}
    try:
        return copy.deepcopy(leaf, tensors)
    except (TypeError, RuntimeError):  # Whatever cannot be copied, such as an open file, is shared.
        return leaf


def _copy_tensor(tensor: Tensor) -> Tensor:
    is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
    if not is_plain or tensor.is_quantized or not tensor.numel():
        return tensor.clone()
    offset = int(tensor.storage_offset()) % ALIGNMENT
    memory = tensor.as_strided((offset + span(tensor),), (1,), tensor.storage_offset() - offset).clone()
    return tensor.new_empty(0).set_(memory.untyped_storage(), offset, tensor.shape, tensor.stride())


class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return _copy_tensor(tensor.detach())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Tensor | None:
        return gradient


# The state of modules and other objects: recording all of it to put it back, and the part that a file can hold.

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
        """Return whether nothing has changed since an earlier snapshot. Arrays and generators count as changed."""
        tensors = ([saved[2] for saved in own._tensors.values()] for own in (self, earlier))
        return _is_same(*tensors) and _is_same(self._contents, earlier._contents)

    def restore_for_a_call(self) -> None:
        """Restore the state with a copy of each `.grad`, to which code that calls `backward` adds in place."""
        self.restore()
        for tensor, gradient in self._gradients:
            if gradient is not None:
                tensor.grad = gradient.clone()

    def take_added_gradients(self) -> dict[int, Tensor]:
        """Return what has been added to each `.grad` since `restore_for_a_call`, by the tensor's id."""
        # They are then cleared.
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
        """Return this state with other values for some named tensors. They must not be written to afterwards."""
        other = copy.copy(self)
        other._tensors = dict(self._tensors)
        for name, values in weights.items():
            tensor, memory, _ = self._tensors.get(id(self._named.get(name)), (None, None, None))
            if tensor is not None and memory is not None and memory.shape == values.shape:
                other._tensors[id(tensor)] = tensor, memory, values.detach().to(memory)
        return other


def mutable_parts(roots: Iterable[Any]) -> Iterator[Any]:
    """Yield each module, container, tensor, array and generator in or under the roots, once."""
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
    """Return copies of the module's own attributes that are numbers or lists of numbers, and on request, tensors."""
    state: dict[str, Any] = {}
    for name, value in _attributes(module).items():
        if name in TORCHS_OWN:
            continue
        if all(type(item) in (int, float) for item in (value if type(value) is list else [value])):
            state[name] = copy.copy(value)
        elif tensors and type(value) is Tensor and not value.requires_grad:
            state[name] = value.clone()
    return state


def own_attributes(root: nn.Module) -> dict[str, dict[str, Any]]:
    """Return `plain_state` for each submodule. torch's and TorchRec's own keep no state there, only their layout."""
    libraries = ("torch", "torchrec", "fbgemm_gpu", "abc", "builtins", "typing")
    return {
        name: plain_state(part)
        for name, part in root.named_modules()
        if any(kind.__module__.partition(".")[0] not in libraries for kind in type(part).__mro__)
    }


def set_plain_state(module: nn.Module, state: dict[str, Any]) -> None:
    _attributes(module).update(copy.deepcopy(state))


def _attributes(module: nn.Module) -> dict[str, Any]:
    return getattr(module.function, "__dict__", {}) if isinstance(module, CallableModule) else vars(module)


# One side of a comparison: a callable, the modules and parameters behind it, and their state.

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
    def has_recurrent_layer_in_evaluation_mode(self) -> bool:
        return any(isinstance(part, nn.RNNBase) and not part.training for part in self._given_modes)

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
        """Return the float scalars in its modules' plain attributes, such as an auxiliary loss."""
        return self._named(_scalar_attributes)

    def snapshot(self) -> Snapshot:
        return Snapshot([*self._owners, *self.captured], self._parameters | self.buffers(), self.state)

    @contextmanager
    def editing(self) -> Iterator[None]:
        """Make what the block does to the modules part of `state`."""
        self.state.restore()
        yield
        self.state = self.snapshot()

    def set_mode(self, training: bool | None) -> None:
        """Set training or evaluation mode."""
        # None is the mode that each submodule was given in. `train` is called, since a module may act on it.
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
    """Return the submodules by their names without wrappers. The module itself is under the empty name."""
    return {plain_name(f"{name}.").removesuffix("."): part for name, part in module.named_modules()}


def _owners(function: Any) -> list[Any]:
    """Return the objects whose attributes are the callable's state. Closures and globals are not included."""
    if isinstance(function, partial):
        return _owners(function.func)
    if isinstance(function, MethodType):
        return [function.__self__]
    return [] if isinstance(function, FunctionType) else [function]


def reachable(value: Any, kind: Any) -> Iterator[Any]:
    """Yield the objects of that kind which a call to the value could use, as its closures and attributes show."""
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
    """Yield what a call to the value, or code that holds it, can reach in one step."""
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
