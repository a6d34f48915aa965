"""Batch norm with max pooling or a shortcut, ReLU and dropout, compiled for (B, H, W, C) maps on the CPU.

A loop over one position's channels is too short to run fast. So the maps are read as *runs* of several positions, and
what belongs to a channel is repeated to that length. Sums are kept for each *block* of runs, and then added in
float64, so the number of threads does not change them.

Normalising keeps the order of a channel's values, or reverses it, so the maps are pooled first.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastexp.kernels.jit import kernel, past_relu
from fastexp.kernels.tensors import as_array, empty
from fastexp.kernels.threads import in_parts

Array = NDArray[Any]
RUN_ELEMENTS, BLOCK_RUNS, SAMPLED_POSITIONS = 1024, 32, 61


def activate(
    maps: Tensor,
    weight: Tensor,
    bias: Tensor,
    shortcut: Tensor | None,
    kept: Tensor | None,
    pool_height: int,
    pool_width: int,
    gain: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the output, the (2, C) mean and variance, and of pooling, the chosen values and their flat indices."""
    x, (n, height, width, n_channels), weights = _flat(maps), maps.shape, _copied(weight)
    runs, sums = _scratch(x, n_channels)
    _sample_mean(x.reshape(-1, n_channels), runs[0])
    _in_blocks(_sum_squares, x, runs, sums)
    moments = np.empty((2, n_channels), x.dtype)
    _forward_factors(sums, weights, _copied(bias), eps, len(x) // n_channels, moments, runs)

    output = empty((n, height // pool_height, width // pool_width, n_channels), maps)
    chosen = np.empty((n * (pool_height * pool_width > 1), *output.shape[1:]), x.dtype)
    places = np.empty(chosen.shape, np.int32)
    if len(chosen):
        rows, signs = x.reshape(n, height, -1), np.tile(np.sign(weights), width)

        def pool(start: int, stop: int) -> None:
            scratch = np.empty_like(signs), np.empty(len(signs), np.int32)
            _pool(rows, signs, pool_height, pool_width, *scratch, chosen, places, start, stop)

        in_parts(pool, n * chosen.shape[1], pool_height * len(signs))
    added = x[:0] if shortcut is None else _flat(shortcut)
    mask = np.empty(0, bool) if kept is None else _flat(kept)
    _in_blocks(_activate, chosen.ravel() if len(chosen) else x, runs, added, mask, x.dtype.type(gain), _flat(output))
    return output, torch.from_numpy(moments), torch.from_numpy(chosen), torch.from_numpy(places)


def differentiate(
    upstream: Tensor,
    maps: Tensor,
    weight: Tensor,
    output: Tensor,
    moments: Tensor,
    chosen: Tensor,
    places: Tensor,
    gain: float,
    eps: float,
    has_shortcut: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the gradients of the maps, the weight, the bias and the shortcut, which has no rows if there is none."""
    x, given, (mean, variance), is_pooled = (
        _flat(maps),
        (_flat(upstream), _flat(output)),
        as_array(moments),
        len(chosen),
    )
    normalised = _flat(chosen) if is_pooled else x
    runs, sums = _scratch(normalised, len(mean))
    _repeat(mean, runs[0])
    _in_blocks(_sum_gradients, normalised, runs, *given, sums)
    of_weight, of_bias = np.empty_like(mean), np.empty_like(mean)
    _backward_factors(sums, _copied(weight), variance, gain, eps, len(x) // len(mean), of_weight, of_bias, runs)

    of_maps, of_shortcut = empty(maps.shape, maps), empty((len(maps) * has_shortcut, *maps.shape[1:]), maps)
    _in_blocks(_spread, x, runs, *((x[:0], x[:0]) if is_pooled else given), _flat(of_maps), _flat(of_shortcut))
    if is_pooled:
        passed, outputs, indices = (a.reshape(len(maps), -1, len(mean)) for a in (*given, as_array(places)))
        totals = _flat(of_maps).reshape(len(maps), -1)
        in_parts(
            lambda a, b: _add_to_chosen(passed, outputs, indices, runs[3], totals, a, b), len(maps), 4 * passed[0].size
        )
    return of_maps, torch.from_numpy(of_weight), torch.from_numpy(of_bias), of_shortcut


def _copied(weight: Tensor) -> Array:
    return as_array(weight.clone())  # FSDP2 could not free a weight that NumPy has seen.


def _flat(tensor: Tensor) -> Array:
    return as_array(tensor).ravel()


def _scratch(x: Array, n_channels: int) -> tuple[Array, Array]:
    """Return room for four factors of the length of a run, and for each block's two sums."""
    length = max(RUN_ELEMENTS // n_channels, 1) * n_channels
    return np.empty((4, length), x.dtype), np.zeros((-(-len(x) // (BLOCK_RUNS * length)), 2, length), x.dtype)


def _in_blocks(work: Any, x: Array, runs: Array, *others: Any) -> None:
    size = BLOCK_RUNS * runs.shape[1]
    in_parts(lambda a, b: work(x, runs, *others, a * size, min(b * size, len(x))), -(-len(x) // size), size)


@kernel
def _repeat(by_channel: Array, run: Array) -> None:
    for k in range(len(run)):
        run[k] = by_channel[k] if k < len(by_channel) else run[k - len(by_channel)]


@kernel
def _sample_mean(positions: Array, run: Array) -> None:
    """Values are summed around this, so that a large mean costs no digits."""
    sample = positions[:: len(positions) // SAMPLED_POSITIONS | 1]
    for c in range(sample.shape[1]):
        total = 0.0
        for p in range(len(sample)):
            total += sample[p, c]
        run[c :: sample.shape[1]] = total / len(sample)


@kernel
def _totals(sums: Array, channel: int, n_channels: int) -> tuple[float, float]:
    first = second = 0.0
    for block in range(len(sums)):
        for k in range(channel, sums.shape[2], n_channels):
            first += sums[block, 0, k]
            second += sums[block, 1, k]
    return first, second


@kernel
def _forward_factors(
    sums: Array, weight: Array, bias: Array, eps: float, n_values: int, moments: Array, runs: Array
) -> None:
    n = len(weight)
    for c in range(n):
        total, squares = _totals(sums, c, n)
        centre, offset = np.float64(runs[0, c]), total / n_values
        variance = squares / n_values - offset * offset
        moments[0, c], moments[1, c] = centre + offset, 0 if variance < 0 else variance
        runs[0, c::n], runs[1, c::n], runs[2, c::n] = moments[0, c], weight[c] / np.sqrt(moments[1, c] + eps), bias[c]


@kernel
def _backward_factors(
    sums: Array,
    weight: Array,
    variance: Array,
    gain: float,
    eps: float,
    n_values: int,
    of_weight: Array,
    of_bias: Array,
    runs: Array,
) -> None:
    n = len(weight)
    for c in range(n):
        (total, along_maps), inverse = _totals(sums, c, n), 1 / np.sqrt(variance[c] + eps)
        of_weight[c], of_bias[c], scale = gain * along_maps * inverse, gain * total, gain * weight[c] * inverse
        runs[1, c::n] = scale * total / n_values
        runs[2, c::n] = scale * along_maps * inverse * inverse / n_values
        runs[3, c::n] = scale


@kernel
def _sum_squares(x: Array, runs: Array, sums: Array, start: int, stop: int) -> None:
    centre, n = runs[0], runs.shape[1]
    for at in range(start, stop, n):
        values, total, squares = x[at : at + n], sums[at // (BLOCK_RUNS * n), 0], sums[at // (BLOCK_RUNS * n), 1]
        for k in range(len(values)):
            value = values[k] - centre[k]
            total[k] += value
            squares[k] += value * value


@kernel
def _sum_gradients(x: Array, runs: Array, upstream: Array, output: Array, sums: Array, start: int, stop: int) -> None:
    mean, n = runs[0], runs.shape[1]
    for at in range(start, stop, n):
        values, given, out = x[at : at + n], upstream[at : at + n], output[at : at + n]
        total, along_maps = sums[at // (BLOCK_RUNS * n), 0], sums[at // (BLOCK_RUNS * n), 1]
        for k in range(len(values)):
            gradient = past_relu(given[k], out[k])
            total[k] += gradient
            along_maps[k] += gradient * (values[k] - mean[k])


@kernel
def _activate(x: Array, runs: Array, added: Array, kept: Array, gain: Any, y: Array, start: int, stop: int) -> None:
    mean, scale, bias, n = runs[0], runs[1], runs[2], runs.shape[1]
    for at in range(start, stop, n):
        values, out, shortcut, mask = x[at : at + n], y[at : at + n], added[at : at + n], kept[at : at + n]
        for k in range(len(values)):
            value = (values[k] - mean[k]) * scale[k] + bias[k]
            value = value + shortcut[k] if len(shortcut) else value
            out[k] = past_relu(value, value)
        for k in range(len(mask)):
            out[k] *= gain if mask[k] else np.float32(0)


@kernel
def _spread(
    x: Array, runs: Array, upstream: Array, output: Array, of_maps: Array, of_shortcut: Array, start: int, stop: int
) -> None:
    mean, shift, slope, scale, n = runs[0], runs[1], runs[2], runs[3], runs.shape[1]
    for at in range(start, stop, n):
        values, given, out = x[at : at + n], upstream[at : at + n], output[at : at + n]
        totals, to_shortcut = of_maps[at : at + n], of_shortcut[at : at + n]
        for k in range(len(values)):
            through_moments = shift[k] + (values[k] - mean[k]) * slope[k]
            totals[k] = past_relu(given[k], out[k]) * scale[k] - through_moments if len(given) else -through_moments
        for k in range(len(to_shortcut)):
            to_shortcut[k] = past_relu(given[k], out[k])


@kernel
def _pool(
    x: Array,
    signs: Array,
    pool_height: int,
    pool_width: int,
    best: Array,
    best_at: Array,
    chosen: Array,
    places: Array,
    start: int,
    stop: int,
) -> None:
    """Pool each column, and then across them. Of equal values the first wins, as in torch."""
    n, n_channels = len(signs), chosen.shape[3]
    for r in range(start, stop):
        b, h = divmod(r, chosen.shape[1])
        for row in range(h * pool_height, (h + 1) * pool_height):
            values, is_first = x[b, row], row == h * pool_height
            for k in range(n):
                value, old, old_at = values[k], best[k], best_at[k]
                wins = is_first | (value * signs[k] > old * signs[k])
                best[k], best_at[k] = value if wins else old, np.int32(row * n + k) if wins else old_at
        for column in range(chosen.shape[2] * pool_width):
            w, is_first = column // pool_width, column % pool_width == 0
            values, indices = best[column * n_channels :], best_at[column * n_channels :]
            out, out_at = chosen[b, h, w], places[b, h, w]
            for c in range(n_channels):
                value, index, old, old_at = values[c], indices[c], out[c], out_at[c]
                ours, theirs = value * signs[c], old * signs[c]
                wins = is_first | (ours > theirs) | ((ours == theirs) & (index < old_at))
                out[c], out_at[c] = value if wins else old, index if wins else old_at


@kernel
def _add_to_chosen(
    upstream: Array, output: Array, places: Array, scale: Array, totals: Array, start: int, stop: int
) -> None:
    for b in range(start, stop):
        for p in range(upstream.shape[1]):
            for c in range(upstream.shape[2]):
                totals[b, np.uint32(places[b, p, c])] += past_relu(upstream[b, p, c], output[b, p, c]) * scale[c]
