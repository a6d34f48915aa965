"""Running one side on one call, forward and backward, and recording all that it gives and changes."""

import logging
import random
import re
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from fastexp.parity.arithmetic import (
    NOISE_PERIOD,
    Arithmetic,
    is_label,
    is_on_gpu,
    masks_in_float32,
    nudged,
    random_weights,
)
from fastexp.parity.sides import (
    Call,
    Side,
    detached,
    forked_generators,
    fresh_copy,
    get_random_state,
    is_users_object,
    map_inputs,
    named_inputs,
    needs_gradient,
    random_position,
)
from fastexp.parity.values import (
    EXACT,
    Difference,
    Place,
    Values,
    comparable,
    find_difference,
    flatten,
    library_of,
    rounding_size,
)
from fastexp.support.devices import without_cudnn
from fastexp.support.operations import WouldAssert
from fastexp.support.trees import map_every_leaf

# Other values for the same call, within the shapes, strides and ranges that the user gave.

MAX_VARIED = 8


def variable_inputs(call: Call, trial: "Trial", *, masks: bool = False) -> list[str]:
    """Return the paths of the inputs that can take other values: floats that are no labels, or else ids.

    Offsets and positions keep theirs, since a kernel may rely on their order. So do boolean masks, unless asked for.
    """
    tensors = {path: tensor for path, leaf in named_inputs(call).items() if (tensor := _memory(leaf)) is not None}
    floats = [path for path, tensor in tensors.items() if tensor.is_floating_point() and not is_label(tensor)]
    paths = floats or [path for path, tensor in tensors.items() if _holds_ids(tensor) and path not in trial.fixed_ids]
    if masks:
        paths += [path for path, tensor in tensors.items() if tensor.dtype == torch.bool and tensor.numel() >= 8]
    return paths[:MAX_VARIED]


def changes(call: Call, paths: list[str], factor: float) -> Iterator[str]:
    """Change the call's inputs in place, step by step: a middle part of each, and then all of it. Yields the paths."""
    inputs = named_inputs(call)
    for path in paths:
        tensor = _memory(inputs[path])
        assert tensor is not None
        for part in (slice(tensor.numel() // 3 + 1, -1), slice(None)):
            flat = tensor.flatten().clone()
            if tensor.is_floating_point():  # Scaling keeps zeros, signs and order.
                flat[part] = _within_range(factor * flat[part], flat[part], tensor)
            else:
                flat[part] = flat[part].roll(1)
            tensor.copy_(flat.view(tensor.shape))
            yield path


def changed(call: Call, trial: "Trial") -> Call:
    """Return a copy with all its variable inputs changed."""
    other = detached(fresh_copy(call))
    list(changes(other, variable_inputs(other, trial), 0.9))
    return other


def slightly_changed(call: Call, paths: list[str], seed: int) -> Call:
    """Return a copy that takes as long to compute, but that no cache has seen."""
    other, chance = detached(fresh_copy(call)), random.Random(seed)
    inputs = named_inputs(other)
    for path in paths:
        tensor = _memory(inputs[path])
        assert tensor is not None
        if tensor.is_floating_point():
            size = max(torch.finfo(tensor.dtype).eps * 2, rounding_size(torch.float64))
            tensor.copy_(_within_range(nudged(tensor, size, chance.randrange(NOISE_PERIOD)), tensor, tensor))
        else:
            flat, places = tensor.flatten().clone(), chance.sample(range(tensor.numel()), min(tensor.numel(), 8))
            flat[places] = flat[places].roll(1)
            tensor.copy_(flat.view(tensor.shape))
    return other


def _within_range(moved: Tensor, before: Tensor, whole: Tensor) -> Tensor:
    """Return the moved values, clamped to the range of the `whole` input. What was not finite stays as it was."""
    low, high = whole.aminmax()
    if (high - low).isfinite():
        return moved.clamp_(low, high)
    return moved.clamp_(*whole.nan_to_num(0).aminmax()).where(before.isfinite(), before)


def _memory(leaf: Any) -> Tensor | None:
    """Return a writable tensor view of the leaf, or None if there is none or its elements share memory."""
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "if" and leaf.dtype.isnative and leaf.itemsize <= 8:
        leaf = torch.from_numpy(leaf) if leaf.flags.writeable and min(leaf.strides, default=1) > 0 else None
    if not isinstance(leaf, Tensor) or leaf.layout != torch.strided or leaf.is_nested or leaf.numel() < 2:
        return None
    is_real = leaf.itemsize > 1 if leaf.is_floating_point() else not (leaf.is_complex() or leaf.is_quantized)
    return leaf.detach() if is_real and 0 not in leaf.stride() else None


def _holds_ids(tensor: Tensor) -> bool:
    if tensor.dtype not in (torch.int64, torch.int32, torch.int16, torch.uint8) and not tensor.is_floating_point():
        return False
    is_sorted = bool((tensor[..., 1:] >= tensor[..., :-1]).all()) and tensor.shape[-1] > 1
    return not is_sorted and len(tensor.flatten()[:4096].unique()) > 2


Backward = Literal["plain", "none", "strided", "expanded", "twice", "interleaved"]
Gradients = Sequence[Tensor | None]


@dataclass(frozen=True)
class Trial:
    """How to run a call: with or without gradients, and with which kind of backward pass."""

    gradients: bool = True
    backward: Backward = "plain"
    inference_mode: bool = False
    method: str | None = None
    """The name of a method to call in place of the side itself."""
    select: Callable[[Any], Any] | None = None
    """Maps the output to what is compared."""
    is_derived: bool = False
    """The inputs or the weights are not the user's, so a GPU gets them only after a rehearsal."""
    fixed_ids: frozenset[str] = frozenset()
    """The paths of inputs whose ids must stay in their places."""
    float32_masks: bool = False


@dataclass
class Trace:
    values: Values = field(default_factory=dict)
    """The outputs, the inputs if the call changed any, and the inputs' gradients."""
    attributes: Values = field(default_factory=dict)
    """The scalars that the call has left in its modules' attributes."""
    gradients: dict[str, Tensor | None] | None = None
    """After a backward pass: of the side's parameters that require one, by name."""
    reached: list[str] = field(default_factory=list)
    """The inputs that got a gradient."""
    leaves: list[Tensor] = field(default_factory=list)
    """The tensors other than inputs at which the call's graph ends."""
    has_own_backward: bool = False
    """Whether the graph has a backward function that is not one of torch's."""
    mutation: Difference | None = None
    """How the forward pass changed its inputs."""
    overwrite: Difference | None = None
    """How the backward pass changed the inputs, the outputs or the upstream gradient."""
    reuses_output: bool = False
    """A second call wrote over the first one's output."""
    draws: int | None = None
    """A hash of the random generators' final state, or None if the call drew no random numbers."""


def trace(side: Side, call: Call, trial: Trial, arithmetic: Arithmetic | None = None) -> Trace:
    """Run the side from its `state`, on copies of the inputs. Its modules are left as the call leaves them."""
    if trial.is_derived and not arithmetic and uses_gpu(side, call):
        rehearse(side, call, trial)
    side.state.restore_for_a_call()
    if arithmetic:
        side.state.convert(arithmetic.weight)
    with forked_generators() as start, torch.set_grad_enabled(trial.gradients), _uncached_autocast() as stack:
        if trial.gradients and side.has_recurrent_layer_in_evaluation_mode:
            stack.enter_context(without_cudnn())
        if trial.float32_masks:
            stack.enter_context(masks_in_float32())
        run = _Run(side, call, trial, arithmetic)
        run.forward()
        if trial.backward == "interleaved":
            run.call_again()
        if trial.gradients:
            run.walk_graph()
        if trial.gradients and trial.backward != "none":
            run.backward()
        if (end := random_position(get_random_state())) != random_position(start):
            run.trace.draws = end
    return run.trace


def uses_gpu(side: Side, call: Call) -> bool:
    return is_on_gpu([*named_inputs(call).values(), *side.parameters().values(), *side.buffers().values()])


def rehearse(side: Side, call: Call, trial: Trial) -> bool:
    """Run the side with its indices checked first, and raise `WouldAssert` where the GPU would.

    Returns whether that can be relied on: a kernel of the user's own is seen by no check.
    """
    try:
        with quietly():
            run = trace(side, call, trial, census := Arithmetic())
    except WouldAssert:
        raise
    except Exception:  # The run itself will raise too, unless the cause was the dispatch mode.
        return False
    return census.has_checked_values and not (census.has_own_operation or run.has_own_backward)


def ids_to_fix(reference: Side, call: Call, trial: Trial) -> frozenset[str]:
    """Return the inputs whose ids a GPU might assert on in another order, as when each column has its own table."""

    def may_move(path: str) -> bool:
        for extreme in (torch.min, torch.max):
            other = detached(fresh_copy(call))
            ids = named_inputs(other)[path]
            ids.detach().fill_(extreme(ids.detach()))
            try:
                rehearse(reference, other, trial)
            except WouldAssert:
                return False
        return True

    inputs = named_inputs(call)
    paths = variable_inputs(call, replace(trial, fixed_ids=frozenset())) if uses_gpu(reference, call) else []
    ids = [path for path in paths if not isinstance(inputs[path], Tensor) or is_label(inputs[path].float())]
    if ids and rehearse(reference, call, trial):
        return frozenset(path for path in ids if not (isinstance(inputs[path], Tensor) and may_move(path)))
    return frozenset(ids)


def outputs_of(side: Side, call: Call, trial: Trial) -> Values:
    """Call the side as it stands, on these very inputs."""
    function = getattr(side.function, trial.method) if trial.method else side.function
    with torch.inference_mode() if trial.inference_mode else nullcontext():
        output = function(*call.args, **call.kwargs)
        return flatten("output", "output", comparable(trial.select(output) if trial.select else output))


class _Run:
    def __init__(self, side: Side, call: Call, trial: Trial, arithmetic: Arithmetic | None) -> None:
        self.trace = Trace()
        self._side, self._trial, self._arithmetic = side, trial, arithmetic
        self._given = detached(call, gradients=trial.gradients)
        self._applied: Callable[[], AbstractContextManager[object]] = nullcontext
        if arithmetic:
            self._given, self._applied = map_inputs(arithmetic.input, self._given), arithmetic.applied
            # In inference mode, a dispatch mode would see other operations than it does under autograd.
            self._trial = replace(trial, inference_mode=False)
        self._first_node = torch._C._autograd._get_sequence_nr()
        self._own = fresh_copy(self._given)

    def forward(self) -> None:
        before = self._side.kept_scalars()
        with self._applied():
            self._outputs = outputs_of(self._side, self._own, self._trial)
        scalars = self._side.kept_scalars().items()
        self.trace.attributes = {Place("state", name): kept(x) for name, x in scalars if x is not before.get(name)}
        # Another call or the backward pass may write to them. The results of a rerun are used up at once.
        self.trace.values = {place: kept(leaf, copy=not self._arithmetic) for place, leaf in self._outputs.items()}
        self._inputs = contents(self._given)
        self.trace.mutation = find_difference("input", self._inputs, contents(self._own), EXACT, "before")
        if self.trace.mutation:
            self._inputs = contents(detached(fresh_copy(self._own), gradients=False))
            self.trace.values |= flatten("input", "input", self._inputs)

    def call_again(self) -> None:
        with self._applied():
            outputs_of(self._side, fresh_copy(changed(self._given, self._trial)), self._trial)
        self.trace.reuses_output = bool(self._changed_output())

    def walk_graph(self) -> None:
        inputs = {*map(id, named_inputs(self._given).values())}
        nodes = list(_new_nodes(filter(needs_gradient, self._outputs.values()), self._first_node))
        self.trace.leaves = [n.variable for n in nodes if hasattr(n, "variable") and id(n.variable) not in inputs]
        names = {type(node).__name__ for node in nodes if isinstance(node, BackwardCFunction)} - {"_CopyBackward"}
        self.trace.has_own_backward = bool(names) or any(type(node).__name__ == "CppFunction" for node in nodes)
        self._side.is_reentrant |= "CheckpointFunctionBackward" in names

    def backward(self) -> None:
        inputs = {id(x): (path, x) for path, x in reversed(named_inputs(self._given).items()) if needs_gradient(x)}
        parameters = {name: weight for name, weight in self._side.parameters().items() if weight.requires_grad}
        sources = [*(x for _, x in inputs.values()), *parameters.values()]
        outputs = {place.path: leaf for place, leaf in self._outputs.items() if needs_gradient(leaf)}
        gradients: dict[int, Tensor | None] = {}
        if outputs and sources:
            gradients = dict(zip(map(id, sources), self._backpropagate(outputs, sources), strict=True))
        for key, added in self._side.state.take_added_gradients().items():  # If the side calls `backward` itself.
            gradients[key] = added if (known := gradients.get(key)) is None else added + known
        for path, source in reversed(inputs.values()):
            gradient = gradients.get(id(source))
            self.trace.values[Place("gradient", path)] = torch.zeros_like(source) if gradient is None else gradient
            if gradient is not None:
                self.trace.reached.append(path)
        self.trace.gradients = {name: gradients.get(id(weight)) for name, weight in parameters.items()}

    def _backpropagate(self, outputs: dict[str, Tensor], sources: list[Tensor]) -> Gradients:
        def upstreams(pattern: Backward, seed: str = "") -> list[Tensor]:
            return [_upstream(output, seed + path, pattern) for path, output in outputs.items()]

        differentiate = partial(backward_pass, [*outputs.values()], sources, is_reentrant=self._side.is_reentrant)
        given = upstreams(self._trial.backward)
        first = upstreams("plain", "first") if self._trial.backward == "twice" else None
        with _without_autocast(), self._applied():
            if first:
                differentiate(first, retain_graph=True)
            gradients = differentiate(given)
        if not self._arithmetic:
            self.trace.overwrite = (
                find_difference("input", self._inputs, contents(self._own), EXACT, "before")
                or find_difference("upstream gradient", upstreams(self._trial.backward), given, EXACT, "before")
                or (None if self.trace.reuses_output else self._changed_output())
            )
        return gradients

    def _changed_output(self) -> Difference | None:
        for place, leaf in self._outputs.items():
            is_array = isinstance(leaf, Tensor | np.ndarray)
            if is_array and (change := find_difference(place.path, self.trace.values[place], leaf, EXACT, "before")):
                return change
        return None


@contextmanager
def quietly() -> Iterator[None]:
    """Silence warnings in extra runs, where they would be repeats or concern values that the user never gave."""
    disabled = logging.root.manager.disable
    logging.disable(max(disabled, logging.WARNING))
    try:
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            yield
    finally:
        logging.disable(disabled)


def backward_pass(
    outputs: list[Tensor],
    sources: list[Tensor],
    upstreams: list[Tensor],
    *,
    is_reentrant: bool,
    retain_graph: bool = False,
) -> Gradients:
    """Return the gradients of the sources. A reentrant graph gives them only through `.grad`, which is cleared."""
    with torch.enable_grad():
        root = _Upstream.apply(upstreams, *outputs)
    if not is_reentrant:
        return torch.autograd.grad(root, sources, retain_graph=retain_graph, allow_unused=True)
    for source in sources:
        source.grad = None
    root.backward(retain_graph=retain_graph)
    gradients = [source.grad for source in sources]
    for source in sources:
        source.grad = None
    return gradients


class _Upstream(torch.autograd.Function):
    """A scalar that sends the given gradients back. With `grad_outputs`, torch would spend a second importing sympy."""

    @staticmethod
    def forward(ctx: Any, upstreams: list[Tensor], *outputs: Tensor) -> Tensor:
        ctx.upstreams = upstreams
        return torch.zeros((), device=outputs[0].device)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.upstreams


def _new_nodes(outputs: Iterable[Tensor], first_node: int) -> Iterator[Node]:
    """Yield the autograd nodes that this call created, and none from the caller's earlier graph."""
    pending, seen = [output.grad_fn for output in outputs], set[Node]()
    while pending:
        if (node := pending.pop()) is not None and node not in seen and node._sequence_nr() >= first_node:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
            yield node


def _upstream(output: Tensor, path: str, backward: Backward) -> Tensor:
    if output.is_complex():
        return torch.view_as_complex(_upstream(torch.view_as_real(output.resolve_conj()), path, "plain"))
    values = random_weights(output, zlib.crc32(path.encode()) % NOISE_PERIOD)
    if backward == "expanded" and values.numel():
        # The other numbers stay behind it, so that a kernel which ignores strides is wrong, but does not crash.
        return values.as_strided(values.shape, [0] * values.ndim)
    if backward == "strided" and sum(size > 1 for size in values.shape) > 1:
        backwards = list(range(values.ndim))[::-1]
        return values.permute(backwards).contiguous().permute(backwards)
    if backward == "strided":
        return torch.stack([values, -values], -1)[..., 0]
    return values


def kept(leaf: Any, *, copy: bool = True) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.detach().clone() if copy else leaf.detach()
    return leaf.copy() if copy and isinstance(leaf, np.ndarray) else leaf


def contents(call: Call) -> dict[Any, Any]:
    """Extract what is checked for mutation: numbers, text, tables, and the public attributes of plain objects."""

    def content(leaf: Any, depth: int = 4) -> Any:
        if isinstance(leaf, Tensor | np.ndarray | np.generic | int | float | str | set) or library_of(leaf):
            return leaf
        if not depth or isinstance(leaf, nn.Module) or not is_users_object(leaf):
            return None
        lazy = {name for name in vars(leaf) if isinstance(getattr(type(leaf), name, None), cached_property)}
        public = {name: x for name, x in vars(leaf).items() if not name.startswith("_") and name not in lazy}
        return map_every_leaf(partial(content, depth=depth - 1), public)

    found: dict[Any, Any] = comparable(map_every_leaf(content, dict(enumerate(call.args)) | call.kwargs))
    return found


def autocast_devices() -> list[str]:
    return [device for device in ("cpu", "cuda", "mps") if torch.is_autocast_enabled(device)]


def _uncached_autocast() -> ExitStack:
    """Disable autocast's weight cache, which would leak cast weights between runs and into the caller's code."""
    stack = ExitStack()
    for device in autocast_devices():
        stack.enter_context(torch.autocast(device, torch.get_autocast_dtype(device), cache_enabled=False))
    return stack


def _without_autocast() -> ExitStack:
    stack = ExitStack()
    for device in autocast_devices():
        stack.enter_context(torch.autocast(device, enabled=False))
    return stack


# Comparing sparse gradients by the rows that a call touches, so that a large table's is never made dense.


class TouchedRows:
    """For each value that is sparse by rows on either side, the rows that either has."""

    def __init__(self, expected: Values, found: Values) -> None:
        self._rows = {}
        for place, own in expected.items():
            pair: list[Any] = [
                x for x in (own, found.get(place)) if _has_sparse_rows(x) or getattr(x, "layout", 0) == torch.strided
            ]
            if len(pair) == 2 and pair[0].shape == pair[1].shape and any(map(_has_sparse_rows, pair)):
                self._rows[place] = torch.cat([_touched(x).to(own.device) for x in pair]).unique()

    def compact(self, values: Values) -> Values:
        return values | {place: _taken(values[place], rows) for place, rows in self._rows.items() if place in values}

    def renumbered(self, difference: Difference) -> Difference:
        """Return it with the rows' numbers in the whole table."""
        place = next((place for place in self._rows if place == (difference.role, difference.path)), None)
        if place is None or not difference.index:
            return difference
        rows = self._rows[place].tolist()

        def renumber(text: str) -> str:
            return re.sub(rf"(?<={re.escape(place.path)}\[)\d+", lambda match: str(rows[int(match[0])]), text)

        return replace(difference.renumbered(renumber), index=(rows[difference.index[0]], *difference.index[1:]))


def _has_sparse_rows(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_sparse and value.sparse_dim() == 1


def _touched(tensor: Tensor) -> Tensor:
    if tensor.is_sparse:
        return tensor._indices()[0]
    return (tensor.flatten(1).any(1) if tensor.ndim > 1 else tensor).nonzero()[:, 0]


def _taken(tensor: Tensor, rows: Tensor) -> Tensor:
    rows = rows.to(tensor.device)
    if not tensor.is_sparse:
        return tensor[rows]
    indices, values = tensor._indices()[0], tensor._values()
    is_kept = torch.isin(indices, rows)  # A rerun in other arithmetic may touch others.
    places = torch.searchsorted(rows, indices[is_kept])
    return values.new_zeros(len(rows), *tensor.shape[1:]).index_add_(0, places, values[is_kept])
