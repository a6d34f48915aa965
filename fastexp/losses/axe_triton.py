"""The optimized AXE on a GPU. It reads the logits twice and writes the gradient once.

The whole loss takes only as long as launching a few dozen small torch operations. So it is four kernels and nothing
else: they also check the labels and reduce the losses, and the host waits only once all three forward ones are queued.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2
from triton.language import tensor

from fastexp.losses.axe import reference_axe
from fastexp.losses.sequences import (
    OUT_OF_RANGE,
    STATE_COLUMNS,
    Reduction,
    Sentences,
    SequenceBackend,
    can_read,
    empty_state,
    reduce,
)

# The Triton kernels of AXE. Offsets are 64-bit, and sums have the dtype of `state`.
# `width` is the number of targets plus one for the blank. Integers are annotated as tensors, which is what they are in
# a kernel: `int` would force them to 32 bits, and hide from Triton that a stride is 1, so that no load is vectorised.

ALIGN, SKIP_PREDICTION, SKIP_TARGET = (tl.constexpr(move) for move in range(3))
PEAK, TOTAL, SHARE, WEIGHTS = map(tl.constexpr, STATE_COLUMNS)
CHANGING = ("stride", "blank", "n_sentences", "n_positions", "width", "upstream_stride")
"""Not specialised, or Triton would recompile whenever a batch makes one of them 1 or a multiple of 16."""


@triton.jit
def _regions(workspace: tensor, stride: tensor, sentence: tensor, n_positions: tensor, width: tensor) -> tensor:
    """Return a sentence's loss, then its costs, mean costs, moves and edges, each with n_positions + 1 rows."""
    loss = workspace + sentence * stride
    costs = loss + 1
    uniform_costs = costs + (n_positions + 1) * width
    moves = uniform_costs + (n_positions + 1)
    return loss, costs, uniform_costs, moves, moves + (n_positions + 1) * width


@triton.jit
def _divisor(target_lengths: tensor, n_sentences: tensor, REDUCTION: tl.constexpr, BLOCK: tl.constexpr) -> tensor:
    count = tl.zeros((), tl.int64)
    if REDUCTION == "mean":
        for start in range(0, n_sentences, BLOCK):
            sentence = start + tl.arange(0, BLOCK)
            count += tl.sum(tl.load(target_lengths + sentence, sentence < n_sentences, 0))
    elif REDUCTION == "sentence_mean":
        count += n_sentences
    return tl.maximum(count, 1)


@triton.jit(do_not_specialize=CHANGING)
def score_positions(
    logits: tensor,
    sentence_stride: tensor,
    position_stride: tensor,
    token_stride: tensor,
    targets: tensor,
    input_lengths: tensor,
    observed: tensor,
    state: tensor,
    workspace: tensor,
    stride: tensor,
    blank: tensor,
    n_positions: tensor,
    width: tensor,
    vocab_size: tensor,
    LANES: tl.constexpr,
    PER_LANE: tl.constexpr,
    ID_BLOCK: tl.constexpr,
) -> None:
    """Compute a position's log-sum-exp in one pass, and the costs of the sentence's ids. One program per position."""
    row = tl.program_id(0).to(tl.int64)
    sentence, position = row // n_positions, row % n_positions
    dtype: tl.constexpr = state.dtype.element_ty
    state += row * (width + WEIGHTS)
    for start in range(0, width + WEIGHTS, ID_BLOCK):
        column = start + tl.arange(0, ID_BLOCK)
        tl.store(state + column, tl.zeros((ID_BLOCK,), dtype), column < width + WEIGHTS)
    if position >= tl.load(input_lengths + sentence):
        return

    scores = logits + sentence * sentence_stride + position * position_stride
    peaks, totals, sums = tl.full((LANES,), float("-inf"), dtype), tl.zeros((LANES,), dtype), tl.zeros((LANES,), dtype)
    for start in range(0, vocab_size, LANES * PER_LANE):
        token = start + tl.arange(0, LANES)[:, None] * PER_LANE + tl.arange(0, PER_LANE)[None, :]
        x = tl.load(scores + token.to(tl.int64) * token_stride, token < vocab_size, float("-inf")).to(dtype)
        higher = tl.maximum(peaks, tl.max(x, 1))
        shift = tl.where(higher == float("-inf"), 0, higher)  # A lane may hold only masked tokens.
        totals = totals * tl.exp(peaks - shift) + tl.sum(tl.exp(x - shift[:, None]), 1)
        sums += tl.sum(tl.where(token < vocab_size, x, 0), 1)
        peaks = higher
    peak = tl.max(peaks)
    total = tl.sum(totals * tl.exp(peaks - peak))
    log_total = tl.log(total)

    _, costs, uniform_costs, _, _ = _regions(workspace, stride, sentence, n_positions, width)
    tl.debug_barrier()  # Other threads have written the zeros.
    tl.store(state + PEAK, peak)
    tl.store(state + TOTAL, total)
    tl.store(uniform_costs + position, log_total - (tl.sum(sums) / vocab_size - peak))
    for start in range(0, width, ID_BLOCK):
        i = start + tl.arange(0, ID_BLOCK)
        target, is_target = sentence * (width - 1) + i - 1, (i > 0) & (i < width)
        picked = tl.minimum(tl.maximum(tl.load(targets + target, is_target, blank), 0), vocab_size - 1)
        cost = log_total - (tl.load(scores + picked * token_stride).to(dtype) - peak)
        if observed is not None:
            cost = tl.where(tl.load(observed + target, is_target & (i == position + 1), 0) != 0, 0, cost)
        tl.store(costs + position * width + i, cost, i < width)


@triton.jit(do_not_specialize=CHANGING)
def find_paths(
    input_lengths: tensor,
    target_lengths: tensor,
    observed: tensor,
    state: tensor,
    workspace: tensor,
    stride: tensor,
    delta: tl.float64,
    label_smoothing: tl.float64,
    n_sentences: tensor,
    n_positions: tensor,
    width: tensor,
    REDUCTION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Fill the DP table by anti-diagonals, and backtrace. One program per sentence, with one lane per target.

    Long sentences are processed in strips of BLOCK targets. Each strip leaves its last row in `edges` for the next.
    """
    sentence = tl.program_id(0).to(tl.int64)
    m, n = tl.load(input_lengths + sentence), tl.load(target_lengths + sentence)
    if (m < 1) | (m > n_positions) | (n < 0) | (n >= width):  # `finish` reports it.
        return
    dtype: tl.constexpr = state.dtype.element_ty
    skip_weight, smoothing = tl.full((), delta, dtype), tl.full((), label_smoothing, dtype)
    loss, costs, uniform_costs, moves, edges = _regions(workspace, stride, sentence, n_positions, width)
    state += sentence * n_positions * (width + WEIGHTS)

    lane, uniform_cost = tl.arange(0, BLOCK), tl.zeros((), dtype)
    share = 1 / _divisor(target_lengths, n_sentences, REDUCTION, BLOCK).to(dtype)
    for start in range(0, m, BLOCK):
        tl.store(state + (start + lane) * (width + WEIGHTS) + SHARE, share, start + lane < m)
        if label_smoothing > 0:  # Otherwise a masked token would make it 0 times infinity.
            uniform_cost += tl.sum(tl.load(uniform_costs + start + lane, start + lane < m, 0))

    for first in range(0, n + 1, BLOCK):
        i = first + lane
        left, above = tl.zeros((BLOCK,), dtype), tl.zeros((BLOCK,), dtype)
        for diagonal in range(m + tl.minimum(n + 1 - first, BLOCK)):
            j = (diagonal - lane).to(tl.int64)
            inside = (j >= 0) & (j <= m) & (i <= n)
            at_position = costs + tl.maximum(j - 1, 0) * width
            token_cost, blank_cost = tl.load(at_position + i, inside, 0), tl.load(at_position, inside, 0)
            edge = tl.load(edges - (n_positions + 1) + diagonal, (first > 0) & (diagonal <= m), 0)
            corner, above = above, tl.where(lane == 0, edge, tl.gather(left, tl.maximum(lane - 1, 0), 0))

            align, skip_prediction = corner + token_cost, left + blank_cost
            skip_target = above + skip_weight * token_cost
            skips_prediction = (skip_prediction < align) | (i == 0)
            best = tl.where(skips_prediction, skip_prediction, align)
            skips_target = ((skip_target < best) & (i > 0)) | (j == 0)
            left = tl.where(inside & (i + j > 0), tl.where(skips_target, skip_target, best), left)

            best_move = tl.where(skips_target, SKIP_TARGET, tl.where(skips_prediction, SKIP_PREDICTION, ALIGN))
            tl.store(moves + j * width + i, best_move.to(dtype), inside)
            tl.store(edges + j, left, inside & (lane == BLOCK - 1))
        tl.store(loss + 0 * lane, (1 - smoothing) * left + smoothing * uniform_cost, i == n)
        edges += n_positions + 1
        tl.debug_barrier()  # Other threads read these moves and edges.

    target, position = n, m
    while target + position > 0:
        move = tl.load(moves + position * width + target)
        row, column = tl.maximum(position - 1, 0), tl.where(move == SKIP_PREDICTION, 0, target)
        weight = tl.where(move == SKIP_TARGET, skip_weight, 1)
        if observed is not None:
            weight = tl.where(tl.load(observed + sentence * (width - 1) + row, column == row + 1, 0) != 0, 0, weight)
        tl.store(state + row * (width + WEIGHTS) + WEIGHTS + column, weight)
        target -= (move != SKIP_PREDICTION).to(tl.int64)
        position -= (move != SKIP_TARGET).to(tl.int64)


@triton.jit(do_not_specialize=CHANGING)
def finish(
    targets: tensor,
    input_lengths: tensor,
    target_lengths: tensor,
    workspace: tensor,
    stride: tensor,
    loss: tensor,
    blank: tensor,
    n_sentences: tensor,
    n_positions: tensor,
    width: tensor,
    vocab_size: tensor,
    REDUCTION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Reduce the losses, and end the workspace with whether all ids and lengths are in range. One program."""
    dtype: tl.constexpr = workspace.dtype.element_ty
    total = tl.zeros((), dtype)
    for start in range(0, n_sentences, BLOCK):
        some = start + tl.arange(0, BLOCK).to(tl.int64)
        losses = tl.load(workspace + some * stride, some < n_sentences, 0)
        total += tl.sum(losses)
        if REDUCTION == "none":
            tl.store(loss + some, losses, some < n_sentences)
    if REDUCTION != "none":
        tl.store(loss, total / _divisor(target_lengths, n_sentences, REDUCTION, BLOCK).to(dtype))

    n_ids, faults = tl.cast(n_sentences, tl.int64) * width, tl.zeros((BLOCK,), tl.int32)
    for first in range(0, n_ids, BLOCK):
        k = first + tl.arange(0, BLOCK).to(tl.int64)
        sentence, i, inside = k // width, k % width, k < n_ids
        m, n = tl.load(input_lengths + sentence, inside, 1), tl.load(target_lengths + sentence, inside, 0)
        is_target = (i > 0) & (i <= n)
        token = tl.load(targets + k - sentence - 1, is_target, blank)
        is_wrong = is_target & ((token < 0) | (token >= vocab_size) | (token == blank))
        faults |= (is_wrong | (m < 1) | (m > n_positions) | (n < 0) | (n >= width)).to(tl.int32)
    tl.store(workspace + tl.cast(n_sentences, tl.int64) * stride, (1 - tl.max(faults)).to(dtype))


@triton.jit(do_not_specialize=CHANGING)
def write_gradient(
    logits: tensor,
    sentence_stride: tensor,
    position_stride: tensor,
    token_stride: tensor,
    targets: tensor,
    state: tensor,
    upstream: tensor,
    upstream_stride: tensor,
    gradient: tensor,
    blank: tensor,
    label_smoothing: tl.float64,
    n_positions: tensor,
    width: tensor,
    vocab_size: tensor,
    BLOCK: tl.constexpr,
    ID_BLOCK: tl.constexpr,
) -> None:
    """Write each gradient element once, which needs no atomics and rounds only once. One program per position."""
    row = tl.program_id(0).to(tl.int64)
    sentence, position = row // n_positions, row % n_positions
    dtype: tl.constexpr = state.dtype.element_ty
    state += row * (width + WEIGHTS)
    gradient += row * vocab_size
    share = tl.load(state + SHARE)
    if share == 0:
        for start in range(0, vocab_size, BLOCK):
            token = start + tl.arange(0, BLOCK)
            tl.store(gradient + token, tl.zeros((BLOCK,), gradient.dtype.element_ty), token < vocab_size)
        return

    # At each position, the path uses the blank or a range of consecutive targets, usually a single one.
    weights = state + WEIGHTS
    targets += sentence * (width - 1)
    paid, first, last = tl.zeros((), dtype), tl.cast(width, tl.int32), tl.zeros((), tl.int32)
    for start in range(0, width, ID_BLOCK):
        i = start + tl.arange(0, ID_BLOCK)
        weight = tl.load(weights + i, i < width, 0)
        paid += tl.sum(weight)
        first = tl.minimum(first, tl.min(tl.where((weight != 0) & (i > 0), i, width)))
        last = tl.maximum(last, tl.max(tl.where(weight != 0, i, 0)))

    factor, smoothing = tl.load(upstream + sentence * upstream_stride) * share, tl.full((), label_smoothing, dtype)
    peak, scale = tl.load(state + PEAK), ((1 - smoothing) * paid + smoothing) / tl.load(state + TOTAL)
    blank_weight = (1 - smoothing) * tl.load(weights)
    scores = logits + sentence * sentence_stride + position * position_stride
    for start in range(0, vocab_size, BLOCK):
        token = start + tl.arange(0, BLOCK)
        x = tl.load(scores + token.to(tl.int64) * token_stride, token < vocab_size, 0).to(dtype)
        slope = scale * tl.exp(x - peak) - smoothing / vocab_size - tl.where(token == blank, blank_weight, 0)
        for target in range(first, last + 1):
            own = (1 - smoothing) * tl.load(weights + target)
            slope -= tl.where(token == tl.load(targets + target - 1).to(tl.int32), own, 0)
        tl.store(gradient + token, (factor * slope).to(gradient.dtype.element_ty), token < vocab_size)


VOCABULARY_BLOCK, TARGET_BLOCK, LABEL_BLOCK = 4096, 128, 1024
TOKENS_PER_LANE = 8
"""One 16-byte load of half-precision logits. Each lane keeps its own maximum, so the loop needs no reduction."""


@dataclass(frozen=True, kw_only=True)
class InTriton(SequenceBackend):
    delta: float

    def solve(self, logits: Tensor, sentences: Sentences) -> tuple[Tensor, Tensor]:
        return self._launch(logits, sentences, "none")[:2]

    def forward(self, logits: Tensor, sentences: Sentences, reduction: Reduction) -> tuple[Tensor, Tensor]:
        if not logits.numel() or not 0 <= (self.blank or 0) < logits.shape[2]:
            self.checked(logits.shape, sentences)
        loss, state, is_valid = self._launch(logits, sentences, reduction)
        if not (self.validate and can_read(is_valid)):
            torch._assert_async(is_valid, OUT_OF_RANGE)
        elif not is_valid:
            self.checked(logits.shape, sentences)
        return loss, state

    def _launch(self, logits: Tensor, sentences: Sentences, reduction: Reduction) -> tuple[Tensor, Tensor, Tensor]:
        """Return the loss, the state, and whether the labels were valid. No label can make a kernel stray."""
        (n_sentences, n_positions, vocab_size), width = logits.shape, sentences.targets.shape[1] + 1
        targets, input_lengths, target_lengths = (labels.contiguous() for labels in sentences[:3])
        observed = None if sentences.observed is None else sentences.observed.contiguous().view(torch.uint8)
        state = empty_state(logits, targets)
        loss = state.new_empty((n_sentences,) if reduction == "none" else ())
        stride = (n_positions + 1) * (2 * width + 1 + cdiv(width, TARGET_BLOCK)) + 1  # See `kernels._regions`.
        workspace = state.new_empty(n_sentences * stride + 1)
        with torch.cuda.device_of(logits):
            score_positions[(n_sentences * n_positions,)](
                *(logits, *logits.stride(), targets, input_lengths, observed, state, workspace, stride, self.blank),
                *(n_positions, width, vocab_size),
                LANES=_block(vocab_size) // min(TOKENS_PER_LANE, _block(vocab_size)),
                PER_LANE=min(TOKENS_PER_LANE, _block(vocab_size)),
                ID_BLOCK=TARGET_BLOCK,
                num_warps=8,
                enable_fp_fusion=True,
            )
            find_paths[(n_sentences,)](
                *(input_lengths, target_lengths, observed, state, workspace, stride, self.delta, self.label_smoothing),
                *(n_sentences, n_positions, width),
                REDUCTION=reduction,
                BLOCK=TARGET_BLOCK,
                enable_fp_fusion=False,  # A fused multiply-add would break exact ties differently from the reference.
            )
            finish[(1,)](
                *(targets, input_lengths, target_lengths, workspace, stride, loss, self.blank),
                *(n_sentences, n_positions, width, vocab_size),
                REDUCTION=reduction,
                BLOCK=LABEL_BLOCK,
                enable_fp_fusion=True,
            )
        return loss, state, workspace[-1]

    def write_gradient(self, logits: Tensor, targets: Tensor, state: Tensor, upstream: Tensor, out: Tensor) -> None:
        n_sentences, n_positions, vocab_size = logits.shape
        with torch.cuda.device_of(logits):
            write_gradient[(n_sentences * n_positions,)](
                *(logits, *logits.stride(), targets.contiguous(), state, upstream, upstream.stride(0), out),
                *(self.blank, self.label_smoothing, n_positions, targets.shape[1] + 1, vocab_size),
                BLOCK=_block(vocab_size),
                ID_BLOCK=TARGET_BLOCK,
                num_warps=8,
                enable_fp_fusion=True,
            )


def _block(vocab_size: int) -> int:
    # It ignores sentence lengths, so that a new length does not trigger a recompilation.
    return int(min(next_power_of_2(vocab_size), VOCABULARY_BLOCK))


def self_test(device: torch.device) -> None:
    """Compare with the reference, at sizes just past each kind of block."""
    cases: list[tuple[torch.dtype, int, int, Reduction]] = [
        (torch.float32, 4, VOCABULARY_BLOCK + 16, "none"),
        (torch.float16, TARGET_BLOCK + 1, 37, "mean"),
    ]
    generator, form = torch.Generator().manual_seed(0), InTriton(blank=1, delta=1.3, label_smoothing=0.1, validate=True)
    for dtype, n_targets, vocab_size, reduction in cases:
        logits = (2 * torch.randn(3, 5, vocab_size, generator=generator, device="cpu")).to(dtype).float()
        targets = torch.randint(2, vocab_size, (3, n_targets), generator=generator, device="cpu")
        lengths = targets.new_tensor([5, 1, 3]), targets.new_tensor([n_targets, 2, 0])
        labels = Sentences(targets, *lengths, targets % 3 == 0 if reduction == "none" else None)
        expected = reduce(reference_axe(logits.requires_grad_(), labels, 1, 1.3, 0.1), lengths[1], reduction)
        upstream = 1 + torch.rand(expected.shape, generator=generator, device="cpu")
        (slopes,) = torch.autograd.grad(expected, logits, upstream)

        logits = logits.detach().to(device, dtype)
        labels = Sentences(*(None if part is None else part.to(device) for part in labels))  # type: ignore[arg-type]
        (loss, state), gradient = form.forward(logits, labels, reduction), torch.empty_like(logits)
        form.write_gradient(logits, labels.targets, state, upstream.to(device).expand(3), gradient)
        torch.testing.assert_close(loss.cpu(), expected.detach(), rtol=1e-5, atol=0)
        torch.testing.assert_close(gradient.cpu().float(), slopes, rtol=max(1e-4, torch.finfo(dtype).eps), atol=1e-6)
