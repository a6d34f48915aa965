"""What AXE, OaXE, CTC and cross entropy share: their inputs, the passes over the logits, and their operators."""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar, cast, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastexp.kernels.operators import Operator
from fastexp.kernels.products import ROW_STEP, prefers_onednn, product
from fastexp.kernels.tensors import empty, working_dtype
from fastexp.kernels.threads import PRODUCTS_PER_ELEMENT, in_parts
from fastexp.protocols import Side
from fastexp.support.errors import ArgumentError, check_choice, check_range

# The targets and lengths of a batch of sentences, their validation, and the loss reductions.

Lengths = Tensor | Sequence[int]
Reduction = Literal["mean", "sentence_mean", "sum", "none"]
OUT_OF_RANGE = "A target or a length is out of range. Outside a graph, validate=True names it."


class Sentences(NamedTuple):
    """The labels of a batch, on the device of the logits."""

    targets: Tensor  # (B, N) int64
    input_lengths: Tensor  # (B,) int64
    target_lengths: Tensor  # (B,) int64
    observed: Tensor | None  # (B, N) bool

    def rows(self, which: slice) -> "Sentences":
        observed = None if self.observed is None else self.observed[which]
        return Sentences(self.targets[which], self.input_lengths[which], self.target_lengths[which], observed)


class Requirement(NamedTuple):
    name: str
    values: Tensor
    broken: Tensor
    reason: str


def within(lengths: Tensor, width: int) -> Tensor:
    """Return a (B, width) mask that is true before each sentence's end."""
    return torch.arange(width, device=lengths.device) < lengths[:, None]


def log_softmax(logits: Tensor, input_lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Return the references' log-probabilities, and which positions are real. Padding may hold NaN or infinity."""
    real, logits = within(input_lengths, logits.shape[1]), logits.to(working_dtype(logits))
    # Masking takes two more passes over the logits, which is too dear for a baseline to pay without need.
    if not can_read(real) or not logits.detach()[~real].sum().isfinite():
        logits = logits.where(real[..., None], 0)
    return logits.log_softmax(-1), real


def as_sentences(
    logits: Tensor, targets: Tensor, input_lengths: Lengths, target_lengths: Lengths, observed: Tensor | None = None
) -> Sentences:
    """Check the shapes and dtypes of the labels, and bundle them. `check_values` checks their values."""
    if logits.ndim != 3 or not logits.is_floating_point():
        raise ArgumentError(f"logits must be floats of shape (B, M, V), not {logits.dtype} {tuple(logits.shape)}.")
    targets = _integers("targets", targets, logits, ndim=2)
    if observed is not None and (observed.dtype != torch.bool or observed.shape != targets.shape):
        raise ArgumentError(
            f"observed must be booleans of the shape of targets, {tuple(targets.shape)}, "
            f"not {observed.dtype} {tuple(observed.shape)}."
        )
    return Sentences(
        targets,
        _integers("input_lengths", input_lengths, logits, ndim=1),
        _integers("target_lengths", target_lengths, logits, ndim=1),
        None if observed is None else observed.to(logits.device),
    )


def check_values(
    shape: Sequence[int], sentences: Sentences, *further: Requirement, blank: int | None, validate: bool
) -> Sentences:
    """Check ids and lengths, and set padded targets to 0. Without a `blank`, the two lengths must be equal."""
    (_, n_positions, vocab_size), (targets, input_lengths, target_lengths, _) = shape, sentences
    check_range("blank", blank, at_least=0, below=vocab_size)
    n_targets = targets.shape[1]
    real = within(target_lengths, n_targets)
    rules = [
        Requirement(
            "input_lengths",
            input_lengths,
            (input_lengths < 1) | (input_lengths > n_positions),
            f"it must lie between 1 and the {n_positions} positions of logits",
        ),
        Requirement(
            "target_lengths",
            target_lengths,
            (target_lengths < 0) | (target_lengths > n_targets),
            f"it must lie between 0 and the {n_targets} columns of targets",
        ),
    ]
    targets = targets.where(real, 0)
    outside = (targets < 0) | (targets >= vocab_size)
    rules.append(Requirement("targets", targets, outside, f"the vocabulary has the ids 0 to {vocab_size - 1}"))
    if blank is None:
        reason = "input_lengths must equal target_lengths, since this loss has no blank, unlike AXE and CTC"
        rules.append(Requirement("input_lengths", input_lengths, input_lengths != target_lengths, reason))
    else:
        is_blank = real & (targets == blank)
        rules.append(Requirement("targets", targets, is_blank, "that is the blank, which is never a target"))
    _enforce([*rules, *further], validate)
    return sentences._replace(targets=targets)


def divisor(target_lengths: Tensor, reduction: Reduction, scored: Tensor | None = None) -> Tensor | int:
    """Return what divides the sum of the `scored` sentences' losses. "mean" is per target, as in cross entropy."""
    if reduction == "mean":
        return (target_lengths if scored is None else target_lengths * scored).sum().clamp(min=1)
    if reduction == "sentence_mean":
        return max(len(target_lengths), 1) if scored is None else scored.sum().clamp(min=1)
    return 1


def reduce(losses: Tensor, target_lengths: Tensor, reduction: Reduction, scored: Tensor | None = None) -> Tensor:
    return losses if reduction == "none" else losses.sum() / divisor(target_lengths, reduction, scored)


def can_read(flag: Tensor) -> bool:
    """Return whether the host can wait for a value now. It cannot while a graph is being compiled or captured."""
    return not torch.compiler.is_compiling() and not (flag.is_cuda and torch.cuda.is_current_stream_capturing())


def _integers(name: str, values: Lengths, logits: Tensor, ndim: int) -> Tensor:
    values = torch.as_tensor(values, device=logits.device)
    if values.numel() and (values.is_floating_point() or values.dtype == torch.bool):
        raise ArgumentError(f"{name} must be integers, not {values.dtype}.")
    if values.ndim != ndim or len(values) != len(logits):
        expected = f"({len(logits)}, N)" if ndim == 2 else f"({len(logits)},)"
        raise ArgumentError(f"{name} must have shape {expected} to match logits, not {tuple(values.shape)}.")
    return values.long()


def _enforce(rules: list[Requirement], validate: bool) -> None:
    """Raise for the first broken rule, which synchronises with a GPU once. Without `validate`, assert on the device."""
    any_broken = torch.cat([rule.broken.flatten() for rule in rules]).any()
    if not (validate and can_read(any_broken)):
        torch._assert_async(~any_broken, OUT_OF_RANGE)
    elif any_broken:
        name, values, broken, reason = next(rule for rule in rules if rule.broken.any())
        where = broken.nonzero()[0].tolist()
        raise ArgumentError(f"{name}{where} is {values[tuple(where)].item()}: {reason}.")


# The options of the sequence losses. Each is declared once, as a keyword of the loss function.

Init = TypeVar("Init", bound=Callable[..., None])
Fused = bool | Literal["auto"]
BATCH_KEYWORDS = ("observed", "projection")
"""Keywords that change with each batch, and so belong to `forward` and not to the constructor."""


def check_options(
    *,
    label_smoothing: float,
    reduction: str,
    impl: str = "optimized",
    delta: float | None = None,
    truncation: float | None = None,
    **others: Any,
) -> None:
    check_range("label_smoothing", label_smoothing, at_least=0, below=1)
    check_choice("reduction", reduction, get_args(Reduction))
    check_choice("impl", impl, get_args(Side))
    check_range("delta", delta, above=0)
    check_range("truncation", truncation, at_least=0, below=1)


def takes_options_of(function: Callable[..., Any]) -> Callable[[Init], Init]:
    """List the options of `function` in place of `**options` in a constructor's signature, so configs are checked."""

    def decorate(init: Init) -> Init:
        this, *own, _ = inspect.signature(init).parameters.values()
        theirs = inspect.signature(function).parameters
        keywords = {name: theirs[name] for name in _defaults(function)} | {keyword.name: keyword for keyword in own}
        vars(init)["__signature__"] = inspect.Signature([this, *keywords.values()], return_annotation=None)
        return init

    return decorate


class LossModule(nn.Module):
    """A module that keeps the options of a loss function as attributes."""

    def __init__(self, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
        super().__init__()
        if unknown := options.keys() - _defaults(function).keys():
            raise TypeError(f"{type(self).__name__} got an unexpected keyword argument {min(unknown)!r}")
        for name, default in _defaults(function).items():
            setattr(self, name, options.get(name, default))
        check_options(**self._options_for(function))

    def _options_for(self, function: Callable[..., Any]) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _defaults(function)}


def _defaults(function: Callable[..., Any]) -> dict[str, Any]:
    return {name: value for name, value in (function.__kwdefaults__ or {}).items() if name not in BATCH_KEYWORDS}


# What an optimized AXE, OaXE or CTC does on any backend.
# Only the blank's and the targets' log-probabilities matter, so each loss works on (B, M, N + 1) costs. Its solver
# gives each cost a weight W, and the gradient at a position is sum(W) * softmax - W. The forward pass keeps only a
# small state. The backward pass reads the logits again and writes each element of the gradient once.
# Results match the references up to rounding. If two alignments tie within rounding, either may be chosen.

NOWHERE = -100
PEAK, TOTAL, SHARE, WEIGHTS = STATE_COLUMNS = range(4)
"""The columns of a position's state: max(logits), sum(exp(logits - max)), the factor of its gradient, which is 0 for
padding, and from there on the weights of the blank and of each target."""


class Alignment(NamedTuple):
    """Both fields hold -100 on padding, and throughout a sentence that has no alignment."""

    tokens: Tensor
    """(B, M): the token that each position should predict: the blank, or its first target."""
    positions: Tensor
    """(B, N): the first position that predicts each target."""


@dataclass(frozen=True, kw_only=True)
class SequenceBackend(ABC):
    blank: int | None
    label_smoothing: float
    validate: bool

    @abstractmethod
    def solve(self, logits: Tensor, sentences: Sentences) -> tuple[Tensor, Tensor]:
        """Return the (B,) losses and the state, for labels that have been `checked`."""

    @abstractmethod
    def write_gradient(self, logits: Tensor, targets: Tensor, state: Tensor, upstream: Tensor, out: Tensor) -> None:
        """Fill `out`, which is contiguous and may be `logits`. `upstream` is (B,). Padded targets may be anything."""

    def checked(self, shape: Sequence[int], sentences: Sentences) -> Sentences:
        return check_values(shape, sentences, blank=self.blank, validate=self.validate)

    def scored(self, sentences: Sentences) -> Tensor | None:
        """Return which sentences count. None means all."""
        return None

    def divisor(self, sentences: Sentences, reduction: Reduction) -> Tensor | int:
        return divisor(sentences.target_lengths, reduction, self.scored(sentences))

    def forward(self, logits: Tensor, sentences: Sentences, reduction: Reduction) -> tuple[Tensor, Tensor]:
        """Return the reduced loss, and the state of its gradient."""
        losses, state = self.solve(logits, self.checked(logits.shape, sentences))
        if reduction == "none":
            return losses, state
        count = self.divisor(sentences, reduction)
        state[..., SHARE] /= count
        return losses.sum() / count, state

    def align(self, logits: Tensor, sentences: Sentences) -> Alignment:
        is_used = self.forward(logits, sentences, "none")[1][..., WEIGHTS:] > 0
        (has_token, entry), (has_position, position) = is_used.max(2), is_used.max(1)
        tokens = self.ids(sentences.targets).gather(1, entry).where(has_token, NOWHERE)
        return Alignment(tokens, position[:, 1:].where(has_position[:, 1:], NOWHERE).contiguous())

    def ids(self, targets: Tensor) -> Tensor:
        return F.pad(targets, (1, 0), value=self.blank or 0)


def empty_state(logits: Tensor, targets: Tensor) -> Tensor:
    return logits.new_empty((*logits.shape[:2], WEIGHTS + 1 + targets.shape[1]), dtype=working_dtype(logits))


# The two passes over the logits for any device and dtype, a block at a time.

# On the CPU, each thread's part of a block stays in cache between operations. On a GPU, blocks only limit memory.
CPU_BLOCK_ELEMENTS = 1 << 19
DEVICE_BLOCK_ELEMENTS = 1 << 25

Block = tuple[slice, slice]


def score(
    logits: Tensor, ids: Tensor, real: Tensor, peaks: Tensor, totals: Tensor, *, smooths: bool
) -> tuple[Tensor, Tensor]:
    """Fill `peaks` and `totals`. Return the costs of the (B, N + 1) `ids` and, if it `smooths`, each mean cost."""
    means = torch.zeros_like(peaks)
    for block, scratch in _blocks(logits):
        peaks[block] = logits[block].amax(-1)
        shifted = torch.sub(logits[block], peaks[block][..., None], out=scratch)
        if smooths:
            means[block] = shifted.mean(-1)
        totals[block] = _exp_(shifted).sum(-1)
    picked, logs = logits.gather(-1, ids[:, None].expand(-1, logits.shape[1], -1)), totals.log()
    return logs[..., None] - (picked - peaks[..., None]), logs - means


def write_gradient(logits: Tensor, ids: Tensor, state: Tensor, upstream: Tensor, smoothing: float, out: Tensor) -> None:
    peaks, totals, shares = (state[..., column, None] for column in (PEAK, TOTAL, SHARE))
    factors, weights = upstream[:, None, None] * shares, (1 - smoothing) * state[..., WEIGHTS:]
    scales, picked = factors * (weights.sum(-1, keepdim=True) + smoothing) / totals, -factors * weights
    ids, is_padding = ids[:, None].expand_as(weights), shares == 0
    for block, scratch in _blocks(logits):
        slopes = out[block] if out.dtype == scratch.dtype else scratch  # Half precision is rounded only once.
        _exp_(torch.sub(logits[block], peaks[block], out=slopes)).mul_(scales[block])
        if smoothing:
            slopes -= factors[block] * (smoothing / logits.shape[-1])
        slopes.scatter_add_(-1, ids[block], picked[block])
        slopes.masked_fill_(is_padding[block], 0)  # Padding may hold NaN, so a zero factor is not enough.
        if slopes is scratch:
            out[block] = slopes


def _exp_(values: Tensor) -> Tensor:
    """Exponentiate in place. On AVX2, torch's exp2 takes half the time of its exp."""
    return values.mul_(math.log2(math.e)).exp2_()


def _blocks(logits: Tensor) -> Iterator[tuple[Block, Tensor]]:
    """Yield blocks of whole sentences, or of one sentence's positions, each with a scratch tensor of its shape."""
    n_sentences, n_positions, vocab_size = logits.shape
    threads = torch.get_num_threads()
    elements = CPU_BLOCK_ELEMENTS * threads if logits.is_cpu else DEVICE_BLOCK_ELEMENTS
    rows = max(elements // vocab_size, threads)
    positions = max(min(rows, n_positions), 1)
    sentences = max(min(rows // positions, n_sentences), 1)
    scratch = logits.new_empty(sentences, positions, vocab_size, dtype=working_dtype(logits))
    for b in range(0, n_sentences, sentences):
        for j in range(0, n_positions, positions):
            yield (slice(b, b + sentences), slice(j, j + positions)), scratch[: n_sentences - b, : n_positions - j]


# A loss in three stages: gather the costs from the logits, solve the alignment, and write the gradient.

Solver = Callable[[Tensor, Sentences], tuple[Tensor, Tensor]]
"""Maps (B, M, N + 1) costs, with the blank in column 0, to the (B,) losses and the weight of each cost."""


@dataclass(frozen=True, kw_only=True)
class Gathered(SequenceBackend):
    solver: Solver
    backend: str

    def solve(self, logits: Tensor, sentences: Sentences) -> tuple[Tensor, Tensor]:
        state, smoothing = empty_state(logits, sentences.targets), self.label_smoothing
        real = within(sentences.input_lengths, logits.shape[1])
        score_logits, _ = self._passes(logits)
        costs, uniform_costs = score_logits(
            logits, self.ids(sentences.targets), real, state[..., PEAK], state[..., TOTAL], smooths=smoothing > 0
        )
        _clear_observed(costs, sentences.observed)
        losses, weights = self.solver(costs, sentences)
        _clear_observed(weights, sentences.observed)
        if smoothing:
            losses = (1 - smoothing) * losses + smoothing * uniform_costs.where(real, 0).sum(1)
        if (scored := self.scored(sentences)) is not None:
            losses, real = losses.where(scored, 0), real & scored[:, None]
        state[..., SHARE], state[..., WEIGHTS:] = real, weights
        return losses, state

    def write_gradient(self, logits: Tensor, targets: Tensor, state: Tensor, upstream: Tensor, out: Tensor) -> None:
        ids = self.ids(targets).clamp_(0, logits.shape[2] - 1)  # Padding has the weight 0, so any valid id will do.
        _, write = self._passes(logits)
        write(logits, ids, state, upstream, self.label_smoothing, out)

    def _passes(self, logits: Tensor) -> tuple[Callable[..., Any], Callable[..., Any]]:
        """Return the two functions that pass over the logits. The compiled ones are for contiguous float32 rows."""
        if self.backend == "numba" and logits.dtype == torch.float32 and logits.stride(2) == 1 and logits.numel():
            from fastexp.losses import sequences_numba

            return sequences_numba.score, sequences_numba.write_gradient
        return score, write_gradient


def _clear_observed(table: Tensor, observed: Tensor | None) -> None:
    """Zero the entry of target i at position i, wherever that target was shown."""
    if observed is not None:
        diagonal = table.diagonal(offset=1, dim1=1, dim2=2)
        diagonal.masked_fill_(observed[:, : diagonal.shape[1]], 0)


# A loss fused with the output layer. It handles a few sentences at a time, so the full logits are never allocated.
# With a reduction, the forward pass also computes the gradients: three matrix products, as for a plain linear layer.
# Without one, each sentence may get its own upstream gradient, so the backward pass projects again: a fourth product.

# Each chunk reads the weights twice and updates their gradient, so it must not be much smaller than they are.
CPU_CHUNK_ELEMENTS = 1 << 22
DEVICE_CHUNK_ELEMENTS = 1 << 27
FEWEST_POSITIONS = 256
CPU_TOKENS_PER_PRODUCT = 256
"""MKL is a third faster when each thread computes the logits of this many vocabulary entries at a time."""

Projection = Tensor | tuple[Tensor, Tensor | None]
"""An output layer's (V, D) weight, or that and its (V,) bias."""


def weight_and_bias(hidden: Tensor, projection: Projection) -> tuple[Tensor, Tensor | None]:
    if not isinstance(projection, (Tensor, tuple, list)):
        raise ArgumentError(f"projection must be a weight, or (weight, bias); not a {type(projection).__name__}.")
    weight, bias = (projection, None) if isinstance(projection, Tensor) else projection
    if weight.ndim != 2 or weight.shape[1] != hidden.shape[2]:
        raise ArgumentError(
            f"projection must have shape (V, {hidden.shape[2]}) to match the hidden states, not {tuple(weight.shape)}."
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ArgumentError(f"projection must have a bias of shape ({len(weight)},), not {tuple(bias.shape)}.")
    return weight, bias


def project(inputs: Tensor, sentences: Sentences, projection: Projection | None) -> Tensor:
    """Return the full logits, which the reference implementations need."""
    if projection is None:
        return inputs
    return F.linear(_without_padding(inputs, sentences), *weight_and_bias(inputs, projection))


def gradient_shapes(
    layer: Sequence[Tensor | None], upstream: Tensor | None, wanted: Sequence[bool]
) -> list[Sequence[int]]:
    # An operator must return a tensor even for a gradient that is not wanted, so that one is empty.
    return [
        tensor.shape if tensor is not None and upstream is not None and is_wanted else (0,)
        for tensor, is_wanted in zip(layer, wanted, strict=True)
    ]


def fused_sweep(
    backend: SequenceBackend,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    sentences: Sentences,
    reduction: Reduction,
    dtype: torch.dtype | None,
    upstream: Tensor | None,
    wanted: Sequence[bool],
) -> tuple[Tensor, ...]:
    """Return the loss and, if `upstream` is given, the `wanted` gradients of `hidden`, `weight` and `bias`."""
    (n_sentences, n_positions, width), vocab_size = hidden.shape, len(weight)
    sentences = backend.checked((n_sentences, n_positions, vocab_size), sentences)
    count = backend.divisor(sentences, reduction)
    losses = hidden.new_empty(n_sentences, dtype=working_dtype(hidden))
    shapes = gradient_shapes((hidden, weight, bias), upstream, wanted)
    to_hidden, to_weight, to_bias = (empty(shape, losses).zero_() for shape in shapes)
    factors = (upstream / count).expand(n_sentences) if upstream is not None and any(wanted) else None

    hidden, weight = _without_padding(hidden, sentences).to(dtype or hidden.dtype), weight.to(dtype or weight.dtype)
    size = _chunk_size(n_sentences, n_positions, vocab_size, hidden.is_cpu)
    by_onednn = prefers_onednn(hidden) and size * n_positions >= FEWEST_POSITIONS // 2
    buffer = empty((0 if by_onednn else size * n_positions, vocab_size), hidden)
    with torch.autocast(hidden.device.type, enabled=False):
        for rows in (slice(start, start + size) for start in range(0, n_sentences, size)):
            padded = table = logits = buffer  # This frees the last chunk's, before oneDNN allocates the next.
            states, labels = hidden[rows].flatten(0, 1), sentences.rows(rows)
            n_rows = len(states)
            # The table holds the logits, and then their gradient.
            if by_onednn:
                states = F.pad(states, (0, 0, 0, -n_rows % ROW_STEP))
                padded = product(states, weight.T)
            else:
                padded = buffer[:n_rows]
                _project(states, weight, padded)
            table = padded[:n_rows]
            if bias is not None:
                table += bias
            logits = table.unflatten(0, (-1, n_positions))
            losses[rows], state = backend.solve(logits, labels)
            if factors is None:
                continue
            backend.write_gradient(logits, labels.targets, state, factors[rows], logits)
            if to_hidden.numel():
                to_states = product(padded, weight)[:n_rows] if by_onednn else torch.mm(table, weight)
                to_hidden[rows] = to_states.view(-1, n_positions, width)
            if to_weight.numel() and by_onednn:
                _add_product(to_weight, padded, states)
            elif to_weight.numel() and to_weight.dtype == table.dtype:
                to_weight.addmm_(table.T, states)
            elif to_weight.numel():  # Half precision would round at every chunk.
                to_weight += torch.mm(table.T, states)
            if to_bias.numel():
                to_bias += table.sum(0, dtype=to_bias.dtype)
    return losses if reduction == "none" else losses.sum() / count, to_hidden, to_weight, to_bias


def _add_product(total: Tensor, table: Tensor, states: Tensor) -> None:
    n_tokens = CPU_CHUNK_ELEMENTS // 4 // total.shape[1] + 1
    for some_totals, some_columns in zip(total.split(n_tokens), table.split(n_tokens, 1), strict=True):
        some_totals += product(states.T, some_columns.contiguous()).T


def _project(states: Tensor, weight: Tensor, logits: Tensor) -> None:
    n_tokens = CPU_TOKENS_PER_PRODUCT if states.is_cpu else len(weight)
    tiles = list(zip(weight.T.split(n_tokens, 1), logits.split(n_tokens, 1), strict=True))
    is_inference = torch.is_inference_mode_enabled()

    def multiply(start: int, stop: int) -> None:
        with torch.inference_mode(is_inference), torch.no_grad():  # Each thread has its own modes.
            for some_weights, some_logits in tiles[start:stop]:
                torch.mm(states, some_weights, out=some_logits)

    in_parts(multiply, len(tiles), states.numel() * n_tokens // PRODUCTS_PER_ELEMENT)


def _chunk_size(n_sentences: int, n_positions: int, vocab_size: int, is_cpu: bool) -> int:
    """Return the number of sentences per chunk, chosen so that all chunks are about equal."""
    positions = max((CPU_CHUNK_ELEMENTS if is_cpu else DEVICE_CHUNK_ELEMENTS) // vocab_size, FEWEST_POSITIONS)
    n_chunks = max(-(-n_sentences // max(positions // max(n_positions, 1), 1)), 1)
    return max(-(-n_sentences // n_chunks), 1)


def _without_padding(hidden: Tensor, sentences: Sentences) -> Tensor:
    """Zero the padded states. A NaN there would reach the weight's gradient even when multiplied by zero."""
    return hidden.where(within(sentences.input_lengths, hidden.shape[1])[..., None], 0)


# The optimized sequence losses as torch operators, which `torch.compile` keeps whole in its graph.
# An operator checks the labels' values itself, and picks its backend, since a compiled graph could do neither.

LABELS = "Tensor targets, Tensor input_lengths, Tensor target_lengths, Tensor? observed"
N_LABELS = len(Sentences._fields)
LAYER = "Tensor hidden, Tensor weight, Tensor? bias"
FUSING = "ScalarType? dtype, bool wants_hidden, bool wants_weight, bool wants_bias"


class Operators:
    """Defines fastexp::NAME and NAME_fused, each with its NAME..._backward, and NAME_alignment.

    Args:
        make_backend: It takes the device, and then the options that the operators have last.
        waits_for_host: Whether the loss cannot be part of a CUDA graph.
    """

    def __init__(self, name: str, make_backend: Callable[..., SequenceBackend], *, waits_for_host: bool) -> None:
        self._make_backend = make_backend
        _, *parameters = inspect.signature(make_backend).parameters.values()
        options = ", ".join(f"{parameter.annotation.__name__} {parameter.name}" for parameter in parameters)

        def operator(suffix: str, arguments: str, n_results: int, run: Any, fake: Any, *autograd: Any) -> Any:
            results = "Tensor" if n_results == 1 else f"({', '.join(['Tensor'] * n_results)})"
            schema = f"({arguments}, {options}) -> {results}"
            return Operator(name + suffix, schema, run, fake, *autograd, waits_for_host=waits_for_host)

        self._alignment = operator("_alignment", f"Tensor logits, {LABELS}", 2, self._align, _fake_alignment)
        self._backward = operator(
            "_backward",
            "Tensor upstream, Tensor logits, Tensor targets, Tensor state",
            1,
            self._gradient,
            _fake_gradient,
        )
        self._loss = operator(
            "", f"Tensor logits, {LABELS}, str reduction", 2, self._forward, _fake_loss, _keep, self._differentiate
        )
        sweep = f"{LAYER}, {LABELS}, str reduction, {FUSING}"
        self._fused_backward = operator("_fused_backward", f"Tensor upstream, {sweep}", 4, self._sweep, _fake_sweep)
        self._fused = operator(
            "_fused", sweep, 4, self._fused_forward, _fake_fused, _keep_fused, self._differentiate_fused
        )

    def loss(
        self, inputs: Tensor, sentences: Sentences, projection: Projection | None, reduction: Reduction, *options: Any
    ) -> Tensor:
        if projection is None:
            return cast(Tensor, self._loss(inputs, *sentences, reduction, *options)[0])
        layer, device = (inputs, *weight_and_bias(inputs, projection)), inputs.device.type
        casts = torch.is_autocast_enabled(device) and inputs.dtype != torch.float64
        dtype = torch.get_autocast_dtype(device) if casts else None
        wanted = [tensor is not None and tensor.requires_grad and torch.is_grad_enabled() for tensor in layer]
        return cast(Tensor, self._fused(*layer, *sentences, reduction, dtype, *wanted, *options)[0])

    def alignment(self, logits: Tensor, sentences: Sentences, *options: Any) -> Alignment:
        return Alignment(*self._alignment(logits.detach(), *sentences, *options))

    def _align(self, logits: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
        sentences, options = _labels(arguments)
        return tuple(self._make_backend(logits.device, *options).align(logits, sentences))

    def _forward(self, logits: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
        sentences, (reduction, *options) = _labels(arguments)
        return self._make_backend(logits.device, *options).forward(logits, sentences, reduction)

    def _differentiate(self, ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return (self._backward(upstream, *ctx.saved_tensors, *ctx.options),)

    def _gradient(self, upstream: Tensor, logits: Tensor, targets: Tensor, state: Tensor, *options: Any) -> Tensor:
        backend, gradient = self._make_backend(logits.device, *options), empty(logits.shape, logits)
        backend.write_gradient(logits, targets, state, upstream.expand(len(logits)), gradient)
        return gradient

    def _fused_forward(self, hidden: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
        """Return the loss, and with a reduction also the gradients for an upstream gradient of 1."""
        is_reduced = arguments[2 + N_LABELS] != "none"
        return self._sweep(hidden.new_ones((), dtype=working_dtype(hidden)) if is_reduced else None, hidden, *arguments)

    def _sweep(
        self, upstream: Tensor | None, hidden: Tensor, weight: Tensor, bias: Tensor | None, *arguments: Any
    ) -> tuple[Tensor, ...]:
        sentences, (reduction, dtype, *rest) = _labels(arguments)
        backend, wanted = self._make_backend(hidden.device, *rest[3:]), rest[:3]
        return fused_sweep(backend, hidden, weight, bias, sentences, reduction, dtype, upstream, wanted)

    def _differentiate_fused(self, ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        tensors, gradients = ctx.saved_tensors[: 3 + N_LABELS], ctx.saved_tensors[3 + N_LABELS :]
        if gradients and not torch.is_grad_enabled():
            gradients = [gradient * upstream for gradient in gradients]
        else:  # With create_graph=True, this operator refuses the second derivative, where a product would make it 0.
            gradients = self._fused_backward(upstream, *tensors, *ctx.options)[1:]
        return tuple(gradient if wants else None for gradient, wants in zip(gradients, ctx.options[2:5], strict=True))


def _labels(arguments: tuple[Any, ...]) -> tuple[Sentences, tuple[Any, ...]]:
    return Sentences(*arguments[:N_LABELS]), arguments[N_LABELS:]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:2], output[1])
    ctx.options = inputs[2 + N_LABELS :]


def _keep_fused(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.options, gradients = inputs[3 + N_LABELS :], output[1:]
    ctx.save_for_backward(*inputs[: 3 + N_LABELS], *(gradients if ctx.options[0] != "none" else ()))


def _empty_loss(inputs: Tensor, reduction: str) -> Tensor:
    return inputs.new_empty(inputs.shape[:1] if reduction == "none" else (), dtype=working_dtype(inputs))


def _fake_alignment(logits: Tensor, targets: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return targets.new_empty(logits.shape[:2]), targets.new_empty(targets.shape)


def _fake_loss(logits: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    sentences, (reduction, *_) = _labels(arguments)
    return _empty_loss(logits, reduction), empty_state(logits, sentences.targets)


def _fake_gradient(upstream: Tensor, logits: Tensor, *_: Any) -> Tensor:
    return logits.new_empty(logits.shape)


def _fake_fused(hidden: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    return _fake_sweep(hidden if arguments[2 + N_LABELS] != "none" else None, hidden, *arguments)


def _fake_sweep(upstream: Tensor | None, *arguments: Any) -> tuple[Tensor, ...]:
    layer, (reduction, _, *wanted) = arguments[:3], arguments[3 + N_LABELS : 8 + N_LABELS]
    loss = _empty_loss(layer[0], reduction)
    return loss, *map(loss.new_empty, gradient_shapes(layer, upstream, wanted))
