"""Joining clips end to end, and batch norm with ReLU and pooling on their (rows, frames, channels), compiled.

A row of `spans` says where a clip starts, where its frames end, where a convolution stops reaching them, and where the
next clip starts. Beyond that reach a padded batch has zeros, which batch norm needs only to count. Sums are kept for
each clip, and then added in float64, so the number of threads does not change them.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.function import once_differentiable

from fastexp.kernels.jit import kernel, on_threads, past_relu
from fastexp.kernels.tensors import as_array
from fastexp.kernels.threads import Team, team

Array = NDArray[Any]
START, REAL, REACHED, END = range(4)
N_ROWS, LENGTH_STEP = 4, 32
"""Clips are joined into a few rows, for threads to share. oneDNN compiles a convolution for each length of them."""
MEAN, VARIANCE, SCALE, BIAS = range(4)
OF_WEIGHT, OF_BIAS, SHIFT, SLOPE = range(4)


def lay_out(lengths: Tensor, n_frames: list[int], margin: int) -> tuple[Array, int]:
    """Return the (layers, clips, 4) spans and the number of rows, for windows that reach `margin` frames each way."""
    spans, n_rows = np.empty((len(n_frames), len(lengths), 4), np.int64), min(len(lengths), N_ROWS)
    _lay_out(as_array(lengths.long()), np.array(n_frames), margin, n_rows, spans)
    return spans, n_rows


class Join(torch.autograd.Function):
    """Maps a padded batch to (rows, frames, C), with zeros between the clips."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, spans: Array, n_rows: int) -> Tensor:
        ctx.spans, ctx.shape = spans, features.shape
        joined = features.new_zeros(n_rows, spans[-1, END] // n_rows, features.shape[2])
        _copy_clips(spans, _frames(joined), as_array(features), True)
        return joined

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> Any:
        of_features = upstream.new_zeros(ctx.shape)
        _copy_clips(ctx.spans, _frames(upstream), of_features.numpy(), False)
        return of_features, None, None


class NormReLU(torch.autograd.Function):
    """Returns the activations, with zeros between the clips, and factors that start with the mean and variance."""

    @staticmethod
    def forward(ctx: Any, maps: Tensor, weight: Tensor, bias: Tensor, spans: Array, n_values: int, eps: float) -> Any:
        x, output = _frames(maps), maps.new_empty(maps.shape)
        factors = torch.stack([bias, bias, weight, bias])  # The first two are overwritten.
        sums, own = np.zeros((len(spans), 2, x.shape[1]), x.dtype), factors.numpy()
        _normalise(team(x.size), spans, x, sums, n_values, eps, own, _frames(output))
        ctx.settings = spans, own, n_values, eps
        ctx.save_for_backward(maps, output)
        ctx.mark_non_differentiable(factors)
        ctx.set_materialize_grads(False)
        return output, factors

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor, _: None) -> Any:
        spans, factors, n_values, eps = ctx.settings
        x, output, given = map(_frames, (*ctx.saved_tensors, upstream))
        sums, of_maps = np.zeros((len(spans), 2, x.shape[1]), x.dtype), upstream.new_empty(upstream.shape)
        found = np.empty_like(factors)
        _differentiate(team(x.size), (spans, x, factors, given, output), sums, n_values, eps, found, _frames(of_maps))
        return of_maps, torch.from_numpy(found[OF_WEIGHT]), torch.from_numpy(found[OF_BIAS]), None, None, None


class Pool(torch.autograd.Function):
    """Returns the (clips, 2, C) sums and maxima of activations. Equal maxima share their gradient, as in `amax`."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, spans: Array) -> Tensor:
        ctx.spans, pooled = spans, states.new_zeros(len(spans), 2, states.shape[2])
        _pool_all(team(states.numel()), spans, _frames(states), pooled.numpy())
        ctx.save_for_backward(states, pooled)
        return pooled

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> Any:
        states, pooled = ctx.saved_tensors
        of_states, found = states.new_zeros(states.shape), as_array(pooled)
        arrays = ctx.spans, _frames(states), found, as_array(upstream), np.zeros_like(found), _frames(of_states)
        _unpool_all(team(states.numel()), arrays)
        return of_states, None


def _frames(rows: Tensor) -> Array:
    return as_array(rows).reshape(-1, rows.shape[2])


@kernel
def _normalise(
    threads: Team, spans: Array, x: Array, sums: Array, n_values: int, eps: float, factors: Array, y: Array
) -> None:
    on_threads(threads, _sum_squares, len(spans), (spans, x, sums))
    _forward_factors(spans, sums, n_values, eps, factors)
    on_threads(threads, _activate, len(spans), (spans, x, factors, y))


@kernel
def _differentiate(
    threads: Team, arrays: tuple[Array, ...], sums: Array, n_values: int, eps: float, found: Array, of_maps: Array
) -> None:
    spans, x, factors, upstream, output = arrays
    on_threads(threads, _sum_gradients, len(spans), (spans, x, factors, upstream, output, sums))
    _backward_factors(sums, factors, n_values, eps, found)
    on_threads(threads, _spread, len(spans), (spans, x, factors, found, upstream, output, of_maps))


@kernel
def _pool_all(threads: Team, spans: Array, states: Array, pooled: Array) -> None:
    on_threads(threads, _pool, len(spans), (spans, states, pooled))


@kernel
def _unpool_all(threads: Team, arrays: tuple[Array, ...]) -> None:
    on_threads(threads, _unpool, len(arrays[0]), arrays)


@kernel
def _lay_out(lengths: Array, n_frames: Array, margin: int, n_rows: int, spans: Array) -> None:
    """Fill the rows in order, and lengthen them until all clips fit. Each layer but the first halves the frames."""
    unit = 1 << len(n_frames) - 1  # The frames behind one of the last layer.
    gap, step, total = (margin if unit > 1 else 2 * margin) * unit, max(LENGTH_STEP, unit), 0
    for clip in range(len(lengths)):
        total += min(max(lengths[clip], 0), n_frames[0])
    length, at = total // (n_rows * step) * step, total + 1
    while at > n_rows * length:
        length, at = length + step, 0
        for clip in range(len(lengths)):
            size = min(max(lengths[clip], 0), n_frames[0])
            slot = size + -size % unit + gap  # No window of any layer then reaches two clips.
            at += -at % length if at % length + slot > length else 0
            spans[0, clip, START], spans[0, clip, REAL] = at, size
            at += slot if slot <= length else n_rows * length + 1
    for clip in range(len(lengths)):
        start, size = spans[0, clip, START], spans[0, clip, REAL]
        end = spans[0, clip + 1, START] if clip + 1 < len(lengths) else n_rows * length
        for k in range(len(n_frames)):
            reach, size = ((size + margin + 1) // 2, (size + 1) // 2) if k else (size + margin, size)
            own = spans[k, clip]
            own[START], own[END] = start >> k, end >> k
            own[REAL], own[REACHED] = own[START] + size, own[START] + min(reach, n_frames[k])


@kernel
def _copy_clips(spans: Array, joined: Array, padded: Array, joins: bool) -> None:
    for clip in range(len(spans)):
        for frame in range(spans[clip, REAL] - spans[clip, START]):
            own, other = joined[spans[clip, START] + frame], padded[clip, frame]
            source, target = (other, own) if joins else (own, other)
            for c in range(len(source)):
                target[c] = source[c]


@kernel
def _sum_squares(spans: Array, x: Array, sums: Array, first: int, stop: int) -> None:
    """Find each clip's mean, and its squares around that, so that a large mean costs no digits."""
    for clip in range(first, stop):
        rows, mean, squares = x[spans[clip, START] : spans[clip, REACHED]], sums[clip, 0], sums[clip, 1]
        for frame in range(len(rows)):  # Loops over the rows themselves are five times as slow.
            row = rows[frame]
            for c in range(len(row)):
                mean[c] += row[c]
        for c in range(len(mean)):
            mean[c] /= max(len(rows), 1)
        for frame in range(len(rows)):
            row = rows[frame]
            for c in range(len(row)):
                squares[c] += (row[c] - mean[c]) * (row[c] - mean[c])


@kernel
def _forward_factors(spans: Array, sums: Array, n_values: int, eps: float, factors: Array) -> None:
    for c in range(sums.shape[2]):
        mean, squares, n_zeros = 0.0, 0.0, n_values
        for clip in range(len(spans)):
            mean += (spans[clip, REACHED] - spans[clip, START]) * np.float64(sums[clip, 0, c])
        mean /= n_values
        for clip in range(len(spans)):
            n_rows, offset = spans[clip, REACHED] - spans[clip, START], sums[clip, 0, c] - mean
            squares += sums[clip, 1, c] + n_rows * offset * offset
            n_zeros -= n_rows
        factors[MEAN, c], factors[VARIANCE, c] = mean, (squares + n_zeros * mean * mean) / n_values
        factors[SCALE, c] /= np.sqrt(factors[VARIANCE, c] + eps)


@kernel
def _backward_factors(sums: Array, factors: Array, n_values: int, eps: float, found: Array) -> None:
    for c in range(sums.shape[2]):
        total, along_maps, inverse = 0.0, 0.0, 1 / np.sqrt(factors[VARIANCE, c] + eps)
        for clip in range(len(sums)):
            total += sums[clip, 0, c]
            along_maps += sums[clip, 1, c]
        found[OF_WEIGHT, c], found[OF_BIAS, c] = along_maps * inverse, total
        found[SHIFT, c] = factors[SCALE, c] * total / n_values
        found[SLOPE, c] = factors[SCALE, c] * along_maps * inverse * inverse / n_values


@kernel
def _activate(spans: Array, x: Array, factors: Array, y: Array, first: int, stop: int) -> None:
    mean, scale, bias = factors[MEAN], factors[SCALE], factors[BIAS]
    for clip in range(first, stop):
        for frame in range(spans[clip, START], spans[clip, REAL]):
            row, out = x[frame], y[frame]
            for c in range(len(row)):
                value = (row[c] - mean[c]) * scale[c] + bias[c]
                out[c] = past_relu(value, value)
        y[spans[clip, REAL] : spans[clip, END]] = 0


@kernel
def _sum_gradients(
    spans: Array, x: Array, factors: Array, upstream: Array, output: Array, sums: Array, first: int, stop: int
) -> None:
    for clip in range(first, stop):
        mean, total, along_maps = factors[MEAN], sums[clip, 0], sums[clip, 1]
        for frame in range(spans[clip, START], spans[clip, REAL]):
            row, given, out = x[frame], upstream[frame], output[frame]
            for c in range(len(row)):
                gradient = past_relu(given[c], out[c])
                total[c] += gradient
                along_maps[c] += gradient * (row[c] - mean[c])


@kernel
def _spread(
    spans: Array,
    x: Array,
    factors: Array,
    found: Array,
    upstream: Array,
    output: Array,
    of_maps: Array,
    first: int,
    stop: int,
) -> None:
    mean, scale, shift, slope = factors[MEAN], factors[SCALE], found[SHIFT], found[SLOPE]
    for clip in range(first, stop):
        for frame in range(spans[clip, START], spans[clip, REACHED]):
            row, given, out, totals = x[frame], upstream[frame], output[frame], of_maps[frame]
            for c in range(len(row)):
                totals[c] = past_relu(given[c], out[c]) * scale[c] - (shift[c] + (row[c] - mean[c]) * slope[c])
        of_maps[spans[clip, REACHED] : spans[clip, END]] = 0


@kernel
def _pool(spans: Array, states: Array, pooled: Array, first: int, stop: int) -> None:
    for clip in range(first, stop):
        total, peak = pooled[clip, 0], pooled[clip, 1]
        for frame in range(spans[clip, START], spans[clip, REAL]):
            row = states[frame]
            for c in range(len(row)):
                value, old = row[c], peak[c]
                total[c] += value
                peak[c] = old if value <= old else value


@kernel
def _unpool(
    spans: Array, states: Array, pooled: Array, upstream: Array, scratch: Array, of_states: Array, first: int, stop: int
) -> None:
    for clip in range(first, stop):
        peak, of_total, share = pooled[clip, 1], upstream[clip, 0], scratch[clip, 0]
        for frame in range(spans[clip, START], spans[clip, REAL]):
            row = states[frame]
            for c in range(len(row)):
                share[c] += np.float32(row[c] == peak[c])
        for c in range(len(share)):
            share[c] = upstream[clip, 1, c] / share[c]
        for frame in range(spans[clip, START], spans[clip, REAL]):
            row, out = states[frame], of_states[frame]
            for c in range(len(row)):
                of_peak = share[c]
                out[c] = of_total[c] + (of_peak if row[c] == peak[c] else np.float32(0))
