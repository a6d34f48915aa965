"""The Triton kernels of AXE. Offsets are 64-bit, and sums have the dtype of `costs`.

`costs` and `weights` are (B, M, width): at each position, the entry of the blank and then that of each target.
"""

import triton
import triton.language as tl
from triton.language import tensor

ALIGN, SKIP_PREDICTION, SKIP_TARGET = (tl.constexpr(move) for move in range(3))
CHANGING_SIZES = ("n_positions", "width")
"""Not specialised, or Triton would recompile whenever a batch makes one of them 1 or a multiple of 16."""


@triton.jit(do_not_specialize=("blank", "n_sentences", *CHANGING_SIZES))
def list_ids(
    targets: tensor,
    input_lengths: tensor,
    target_lengths: tensor,
    ids: tensor,
    is_valid: tensor,
    blank: int,
    n_sentences: int,
    n_positions: int,
    width: int,
    vocab_size: int,
    BLOCK: tl.constexpr,
) -> None:
    """Write each sentence's blank and targets, padded with blanks, and whether all are in range. One program."""
    n_ids = tl.cast(n_sentences, tl.int64) * width
    faults = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, n_ids, BLOCK):
        k = start + tl.arange(0, BLOCK).to(tl.int64)
        sentence, i, inside = k // width, k % width, k < n_ids
        m, n = tl.load(input_lengths + sentence, inside, 1), tl.load(target_lengths + sentence, inside, 0)
        is_target = (i > 0) & (i <= n)
        token = tl.load(targets + k - sentence - 1, is_target, blank)
        tl.store(ids + k, token, inside)
        is_wrong = is_target & ((token < 0) | (token >= vocab_size) | (token == blank))
        faults |= (is_wrong | (m < 1) | (m > n_positions) | (n < 0) | (n >= width)).to(tl.int32)
    tl.store(is_valid, 1 - tl.max(faults))


@triton.jit(do_not_specialize=CHANGING_SIZES)
def score_positions(
    logits: tensor,
    sentence_stride: int,
    position_stride: int,
    token_stride: int,
    ids: tensor,
    input_lengths: tensor,
    costs: tensor,
    peaks: tensor,
    totals: tensor,
    uniform_costs: tensor,
    n_positions: int,
    width: int,
    vocab_size: int,
    SMOOTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ID_BLOCK: tl.constexpr,
) -> None:
    """Compute a position's log-sum-exp in one pass, and the costs of the sentence's ids. One program per position."""
    row = tl.program_id(0).to(tl.int64)
    sentence, position = row // n_positions, row % n_positions
    dtype: tl.constexpr = costs.dtype.element_ty
    if position < tl.load(input_lengths + sentence):
        scores = logits + sentence * sentence_stride + position * position_stride
        peak, total, summed = tl.full((), float("-inf"), dtype), tl.zeros((), dtype), tl.zeros((), dtype)
        for start in range(0, vocab_size, BLOCK):
            token = start + tl.arange(0, BLOCK)
            x = tl.load(scores + token.to(tl.int64) * token_stride, token < vocab_size, float("-inf")).to(dtype)
            higher = tl.maximum(peak, tl.max(x))
            shift = tl.where(higher == float("-inf"), 0, higher)  # A block may hold only masked tokens.
            total = total * tl.exp(peak - shift) + tl.sum(tl.exp(x - shift))
            peak = higher
            if SMOOTH:
                summed += tl.sum(tl.where(token < vocab_size, x, 0))
        log_total = tl.log(total)
        tl.store(peaks + row, peak)
        tl.store(totals + row, total)
        if SMOOTH:
            tl.store(uniform_costs + row, log_total - (summed / vocab_size - peak))

        for start in range(0, width, ID_BLOCK):
            i = start + tl.arange(0, ID_BLOCK)
            picked = tl.load(scores + tl.load(ids + sentence * width + i, i < width, 0) * token_stride).to(dtype)
            tl.store(costs + row * width + i, log_total - (picked - peak), i < width)


@triton.jit(do_not_specialize=CHANGING_SIZES)
def find_paths(
    costs: tensor,
    input_lengths: tensor,
    target_lengths: tensor,
    moves: tensor,
    edges: tensor,
    losses: tensor,
    weights: tensor,
    delta: tl.float64,
    n_positions: int,
    width: int,
    BLOCK: tl.constexpr,
) -> None:
    """Fill the DP table by anti-diagonals, and backtrace. One program per sentence, with one lane per target.

    Long sentences are processed in strips of BLOCK targets. Each strip leaves its last row in `edges` for the next.
    """
    sentence = tl.program_id(0).to(tl.int64)
    m, n = tl.load(input_lengths + sentence), tl.load(target_lengths + sentence)
    dtype: tl.constexpr = costs.dtype.element_ty
    skip_weight = tl.full((), delta, dtype)
    costs += sentence * n_positions * width
    weights += sentence * n_positions * width
    moves += sentence * (n_positions + 1) * width
    edges += sentence * tl.cdiv(width, BLOCK) * (n_positions + 1)

    lane = tl.arange(0, BLOCK)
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
            tl.store(moves + j * width + i, best_move.to(tl.int8), inside)
            tl.store(edges + j, left, inside & (lane == BLOCK - 1))
        tl.store(losses + sentence + 0 * lane, left, i == n)
        edges += n_positions + 1
        tl.debug_barrier()  # Other threads read these moves and edges.

    target, position = n, m
    while target + position > 0:
        move = tl.load(moves + position * width + target)
        entry = tl.maximum(position - 1, 0) * width + tl.where(move == SKIP_PREDICTION, 0, target)
        tl.store(weights + entry, tl.where(move == SKIP_TARGET, skip_weight, 1))
        target -= (move != SKIP_PREDICTION).to(tl.int64)
        position -= (move != SKIP_TARGET).to(tl.int64)


@triton.jit(do_not_specialize=CHANGING_SIZES)
def write_gradient(
    logits: tensor,
    sentence_stride: int,
    position_stride: int,
    token_stride: int,
    ids: tensor,
    input_lengths: tensor,
    weights: tensor,
    peaks: tensor,
    totals: tensor,
    upstream: tensor,
    gradient: tensor,
    label_smoothing: tl.float64,
    n_positions: int,
    width: int,
    vocab_size: int,
    BLOCK: tl.constexpr,
    ID_BLOCK: tl.constexpr,
) -> None:
    """Write each gradient element once, which needs no atomics and rounds only once. One program per position."""
    row = tl.program_id(0).to(tl.int64)
    sentence, position = row // n_positions, row % n_positions
    dtype: tl.constexpr = weights.dtype.element_ty
    gradient += row * vocab_size
    if position >= tl.load(input_lengths + sentence):
        for start in range(0, vocab_size, BLOCK):
            token = start + tl.arange(0, BLOCK)
            tl.store(gradient + token, tl.zeros((BLOCK,), gradient.dtype.element_ty), token < vocab_size)
        return

    # At each position, the path uses the blank or a range of consecutive targets, usually a single one.
    weights += row * width
    ids += sentence * width
    paid, first, last = tl.zeros((), dtype), tl.full((), width, tl.int32), tl.zeros((), tl.int32)
    for start in range(0, width, ID_BLOCK):
        i = start + tl.arange(0, ID_BLOCK)
        weight = tl.load(weights + i, i < width, 0)
        paid += tl.sum(weight)
        first = tl.minimum(first, tl.min(tl.where((weight != 0) & (i > 0), i, width)))
        last = tl.maximum(last, tl.max(tl.where(weight != 0, i, 0)))

    factor, smoothing = tl.load(upstream + sentence), tl.full((), label_smoothing, dtype)
    peak, scale = tl.load(peaks + row), (paid + smoothing) / tl.load(totals + row)
    blank, blank_weight = tl.load(ids).to(tl.int32), tl.load(weights)
    scores = logits + sentence * sentence_stride + position * position_stride
    for start in range(0, vocab_size, BLOCK):
        token = start + tl.arange(0, BLOCK)
        x = tl.load(scores + token.to(tl.int64) * token_stride, token < vocab_size, 0).to(dtype)
        slope = scale * tl.exp(x - peak) - smoothing / vocab_size - tl.where(token == blank, blank_weight, 0)
        for target in range(first, last + 1):
            slope -= tl.where(token == tl.load(ids + target).to(tl.int32), tl.load(weights + target), 0)
        tl.store(gradient + token, (factor * slope).to(gradient.dtype.element_ty), token < vocab_size)
