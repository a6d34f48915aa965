"""SALSA in blocks of frames, with no eigensolver, vectorised across frequency bins.

For a covariance R, the traces of its powers give its characteristic polynomial, and Newton's method the
largest root. Dividing that root out leaves a cubic q. The second eigenvalue is below a fifth of the first exactly when
q and its two derivatives are positive there, and q(R) is a multiple of the projection on the first eigenvector.

It agrees with the reference up to rounding, which can flip a cell that lies at a threshold.
"""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from fastexp.features.extractor import POWER_FLOOR, Floats, Samples, Spectra, Stft
from fastexp.features.salsa import NO_DIRECTION_BELOW, SalsaSizes
from fastexp.kernels.jit import CACHE_LINE_BYTES, atan2, kernel, log, reordering_kernel

Work = NDArray[np.float64]
REACH = 3
SPAN = 2 * REACH + 1

# Scratch space for LANES bins is one flat array with fixed offsets, so that the compiler can see that nothing overlaps.
LANES = 32
MATRIX = 16 * LANES  # A Hermitian matrix: four real numbers of the diagonal, and six complex ones above it.
CELLS = 0  # the four channels of one frame, real and imaginary
COVARIANCE = CELLS + 8 * LANES
SQUARE = COVARIANCE + MATRIX
POLYNOMIAL = SQUARE + MATRIX  # four real numbers
SOLUTION = POLYNOMIAL + 4 * LANES  # three complex numbers, which are 0 where no source dominates
DIRECTION = SOLUTION + 6 * LANES  # three real numbers
RING = DIRECTION + 3 * LANES  # the outer products of the last SPAN frames
WORK_SIZE = RING + SPAN * MATRIX


def salsa(audio: Samples, stft: Stft, plan: SalsaSizes) -> Iterator[Floats]:
    n_frames = stft.n_frames(audio.shape[1])
    floors, countdowns, work = None, np.full(len(plan.bins), 3.0), np.zeros(WORK_SIZE + CACHE_LINE_BYTES // 8)
    work = work[-work.ctypes.data % CACHE_LINE_BYTES // 8 :]  # Aligned, so no vector straddles two cache lines.
    for start, stop in stft.spans(n_frames):
        spectra = _wrapped(audio, stft, start - REACH, stop + REACH, n_frames)
        if floors is None:
            floors = _first_floors(spectra[0, REACH - 2 : REACH + min(5, n_frames), plan.bins.start : plan.bins.stop])
        features = np.zeros((7, stop - start, plan.n_whole + plan.n_averaged), np.float32)
        _write_levels(spectra, plan.n_whole, features)
        passes = np.empty((stop - start, len(plan.bins)), np.bool_)
        _track_floors(spectra[0], plan.bins.start, floors, countdowns, passes)
        _write_directions(spectra, plan.bins.start, passes, plan.is_foa, plan.radians_per_metre, work, features)
        yield features


def _wrapped(audio: Samples, stft: Stft, start: int, stop: int, n_frames: int) -> Spectra:
    if start >= 0 and stop <= n_frames:
        return stft(audio, start, stop)
    frames = np.arange(start, stop) % n_frames
    runs = np.split(frames, np.flatnonzero(np.diff(frames) != 1) + 1)
    return np.concatenate([stft(audio, run[0], run[-1] + 1) for run in runs], axis=1)


def _first_floors(cells: Spectra) -> Work:
    powers = np.square(cells.real, dtype=np.float64) + np.square(cells.imag, dtype=np.float64)
    floors: Work = 0.5 * np.sqrt((powers[:-2] + powers[1:-1] + powers[2:]) / 3).mean(0)
    return floors


@kernel
def _write_levels(spectra: Spectra, n_whole: int, features: Floats) -> None:
    for channel in range(4):
        for t in range(features.shape[1]):
            cells, powers = spectra[channel, t + REACH, 1:-1], features[channel, t]
            for k in range(n_whole):
                powers[k] = cells[k].real * cells[k].real + cells[k].imag * cells[k].imag
            for k in range(np.uint64(len(cells) - n_whole)):
                cell = cells[np.uint64(n_whole) + k]
                powers[np.uint64(n_whole) + k // np.uint64(8)] += (cell.real**2 + cell.imag**2) * np.float32(0.125)
            for k in range(len(powers)):
                power = np.float32(POWER_FLOOR) if powers[k] < np.float32(POWER_FLOOR) else powers[k]
                powers[k] = np.float32(10 / math.log(10)) * log(power)


@kernel
def _square(value: complex) -> float:
    return float(np.float64(value.real) * value.real + np.float64(value.imag) * value.imag)


@kernel
def _track_floors(cells: Spectra, first_bin: int, floors: Work, countdowns: Work, passes: NDArray[np.bool_]) -> None:
    for t in range(len(passes)):
        older, old = cells[t + REACH - 2, first_bin:], cells[t + REACH - 1, first_bin:]
        now, row = cells[t + REACH, first_bin:], passes[t]
        for k in range(len(floors)):
            level = math.sqrt((_square(older[k]) + _square(old[k]) + _square(now[k])) / 3)
            is_rising = level > floors[k]
            countdown = countdowns[k] - 1 if is_rising else 3.0
            floor = floors[k] * ((1.02 if countdown >= 0 else 1.002) if is_rising else 0.98)
            floor = floor if floor > 1e-6 else 1e-6
            countdowns[k], floors[k], row[k] = countdown, floor, level > 1.5 * floor


@kernel
def _get(work: Work, place: int) -> complex:
    return complex(work[np.uint64(place)], work[np.uint64(place + LANES)])


@kernel
def _put(work: Work, place: int, value: complex) -> None:
    work[np.uint64(place)], work[np.uint64(place + LANES)] = value.real, value.imag


@reordering_kernel
def _outer_products(work: Work) -> None:
    """Write the outer products of CELLS into COVARIANCE."""
    for k in range(LANES):
        a, b = _get(work, CELLS + k), _get(work, CELLS + 2 * LANES + k)
        c, d = _get(work, CELLS + 4 * LANES + k), _get(work, CELLS + 6 * LANES + k)
        _put(work, COVARIANCE + k, complex(_square(a), _square(b)))
        _put(work, COVARIANCE + 2 * LANES + k, complex(_square(c), _square(d)))
        _put(work, COVARIANCE + 4 * LANES + k, a * b.conjugate())
        _put(work, COVARIANCE + 6 * LANES + k, a * c.conjugate())
        _put(work, COVARIANCE + 8 * LANES + k, a * d.conjugate())
        _put(work, COVARIANCE + 10 * LANES + k, b * c.conjugate())
        _put(work, COVARIANCE + 12 * LANES + k, b * d.conjugate())
        _put(work, COVARIANCE + 14 * LANES + k, c * d.conjugate())


@kernel
def _times(factor: float, value: complex) -> complex:
    """Multiply real by complex. With `*`, numba would make the factor complex and multiply by its zero part too."""
    return complex(factor * value.real, factor * value.imag)


@kernel
def _dot(a: complex, b: complex) -> float:
    return a.real * b.real + a.imag * b.imag


@kernel
def _diagonal(work: Work, at: int) -> tuple[float, float, float, float]:
    return work[at], work[at + LANES], work[at + 2 * LANES], work[at + 3 * LANES]


@kernel
def _above(work: Work, at: int, row: int) -> tuple[complex, complex, complex]:
    """Three entries above the diagonal: (01, 02, 03) if `row` is 0, and (12, 13, 23) if it is 1."""
    at += (4 + 6 * row) * LANES
    return _get(work, at), _get(work, at + 2 * LANES), _get(work, at + 4 * LANES)


@kernel
def _trace(work: Work, lane: int) -> float:
    r0, r1, r2, r3 = _diagonal(work, COVARIANCE + lane)
    return r0 + r1 + r2 + r3


# The steps below are separate branch-free loops. In one long loop, each bin's divisions would wait for each other.


@reordering_kernel
def _traces_of_powers(work: Work) -> None:
    """Square COVARIANCE (r) into SQUARE (s), and write the traces of r², r³ and r⁴ into POLYNOMIAL."""
    for k in range(LANES):
        r0, r1, r2, r3 = _diagonal(work, COVARIANCE + k)
        (r01, r02, r03), (r12, r13, r23) = _above(work, COVARIANCE + k, 0), _above(work, COVARIANCE + k, 1)
        s0 = r0 * r0 + _square(r01) + _square(r02) + _square(r03)
        s1 = r1 * r1 + _square(r01) + _square(r12) + _square(r13)
        s2 = r2 * r2 + _square(r02) + _square(r12) + _square(r23)
        s3 = r3 * r3 + _square(r03) + _square(r13) + _square(r23)
        s01 = _times(r0 + r1, r01) + r02 * r12.conjugate() + r03 * r13.conjugate()
        s02 = _times(r0 + r2, r02) + r01 * r12 + r03 * r23.conjugate()
        s03 = _times(r0 + r3, r03) + r01 * r13 + r02 * r23
        s12 = _times(r1 + r2, r12) + r01.conjugate() * r02 + r13 * r23.conjugate()
        s13 = _times(r1 + r3, r13) + r01.conjugate() * r03 + r12 * r23
        s23 = _times(r2 + r3, r23) + r02.conjugate() * r03 + r12.conjugate() * r13
        work[SQUARE + k] = s0  # Only the first row is needed again.
        _put(work, SQUARE + 4 * LANES + k, s01)
        _put(work, SQUARE + 6 * LANES + k, s02)
        _put(work, SQUARE + 8 * LANES + k, s03)

        work[POLYNOMIAL + k] = s0 + s1 + s2 + s3
        crossed = _dot(r01, s01) + _dot(r02, s02) + _dot(r03, s03) + _dot(r12, s12) + _dot(r13, s13) + _dot(r23, s23)
        work[POLYNOMIAL + LANES + k] = r0 * s0 + r1 * s1 + r2 * s2 + r3 * s3 + 2 * crossed
        crossed = _square(s01) + _square(s02) + _square(s03) + _square(s12) + _square(s13) + _square(s23)
        work[POLYNOMIAL + 2 * LANES + k] = s0 * s0 + s1 * s1 + s2 * s2 + s3 * s3 + 2 * crossed


@reordering_kernel
def _largest_root(work: Work) -> None:
    """Replace POLYNOMIAL with the characteristic polynomial's last three coefficients and its largest root."""
    for k in range(LANES):
        e1, (p2, p3, p4, _) = _trace(work, k), _diagonal(work, POLYNOMIAL + k)
        e2 = (e1 * e1 - p2) / 2
        e3 = (e1 * (e2 - p2) + p3) * (1 / 3)
        _put(work, POLYNOMIAL + k, complex(e2, e3))
        _put(work, POLYNOMIAL + 2 * LANES + k, complex((e1 * (e3 + p3) - e2 * p2 - p4) / 4, math.sqrt(math.sqrt(p4))))
    for _ in range(3):
        for k in range(LANES):
            e1, (e2, e3, e4, root) = _trace(work, k), _diagonal(work, POLYNOMIAL + k)
            value = (((root - e1) * root + e2) * root - e3) * root + e4
            work[POLYNOMIAL + 3 * LANES + k] = root - value / (((4 * root - 3 * e1) * root + 2 * e2) * root - e3)


@reordering_kernel
def _first_eigenvector(work: Work) -> None:
    for k in range(LANES):
        e1, (e2, e3, _, root) = _trace(work, k), _diagonal(work, POLYNOMIAL + k)
        q2 = root - e1
        q1 = e2 + root * q2
        q0, x = root * q1 - e3, root * 0.2
        is_above = (((x + q2) * x + q1) * x + q0 > 0) & ((3 * x + 2 * q2) * x + q1 > 0) & (3 * x + q2 > 0)
        could_dominate = e2 <= 18 / 64 * e1 * e1  # Above this, three steps of Newton's method need not have converged.
        scale = 1 / (((root + q2) * root + q1) * root + q0) if could_dominate & is_above else 0.0
        _put(work, POLYNOMIAL + k, complex(q1, q2))
        work[POLYNOMIAL + 2 * LANES + k] = scale
    for k in range(LANES):
        (q1, q2, scale, _), (_, r1, r2, r3) = _diagonal(work, POLYNOMIAL + k), _diagonal(work, COVARIANCE + k)
        (r01, r02, r03), (r12, r13, r23) = _above(work, COVARIANCE + k, 0), _above(work, COVARIANCE + k, 1)
        s0, (s01, s02, s03) = work[SQUARE + k], _above(work, SQUARE + k, 0)
        # The first row of q(R), whose conjugate is its first column.
        v1 = _times(s0 + q1, r01) + _times(r1 + q2, s01) + s02 * r12.conjugate() + s03 * r13.conjugate()
        v2 = _times(s0 + q1, r02) + _times(r2 + q2, s02) + s01 * r12 + s03 * r23.conjugate()
        v3 = _times(s0 + q1, r03) + _times(r3 + q2, s03) + s01 * r13 + s02 * r23
        _put(work, SOLUTION + k, _times(scale, v1.conjugate()))
        _put(work, SOLUTION + 2 * LANES + k, _times(scale, v2.conjugate()))
        _put(work, SOLUTION + 4 * LANES + k, _times(scale, v3.conjugate()))


@reordering_kernel
def _unit_vectors(work: Work) -> None:
    for k in range(LANES):
        y, z, x = work[SOLUTION + k], work[SOLUTION + 2 * LANES + k], work[SOLUTION + 4 * LANES + k]
        size = np.sqrt(np.float32(y * y + z * z + x * x))
        is_found, scale = size > NO_DIRECTION_BELOW, np.float32(1) / size  # A silent cell's solution is NaN.
        y, z, x = (scale * y, scale * z, scale * x) if is_found else (0.0, 0.0, 0.0)
        work[DIRECTION + k], work[DIRECTION + LANES + k], work[DIRECTION + 2 * LANES + k] = y, z, x


@reordering_kernel
def _path_differences(work: Work, first_bin: int, radians_per_metre: float) -> None:
    for m in range(3):
        for k in range(LANES):
            v = _get(work, SOLUTION + 2 * m * LANES + k)
            metres = atan2(v.imag, v.real) / (radians_per_metre * np.int32(first_bin + k))
            work[DIRECTION + m * LANES + k] = metres if _square(v) > NO_DIRECTION_BELOW**2 else 0.0


@kernel
def _take_frame(spectra: Spectra, t: int, first_bin: int, n_lanes: int, work: Work) -> None:
    """Replace the oldest outer products in the ring buffer with those of frame `t`."""
    for channel in range(4):
        cells, parts = spectra[channel, t, first_bin:], work[CELLS + 2 * channel * LANES :]
        for k in range(n_lanes):
            parts[k], parts[k + LANES] = cells[k].real, cells[k].imag
    _outer_products(work)
    slot = work[RING + t % SPAN * MATRIX :]
    for k in range(MATRIX):
        slot[k] = work[COVARIANCE + k]


@kernel
def _sum_ring(work: Work) -> None:
    """Sum the ring buffer from scratch. A running sum would carry a loud frame's rounding error into quiet ones."""
    for k in range(MATRIX):
        total = 0.0
        for slot in range(SPAN):
            total += work[RING + slot * MATRIX + k]
        work[COVARIANCE + k] = total


@kernel
def _write_directions(
    spectra: Spectra,
    first_bin: int,
    passes: NDArray[np.bool_],
    is_foa: bool,
    radians_per_metre: float,
    work: Work,
    features: Floats,
) -> None:
    for column in range(0, passes.shape[1], LANES):
        n_lanes = min(LANES, passes.shape[1] - column)
        for t in range(SPAN - 1):
            _take_frame(spectra, t, first_bin + column, n_lanes, work)
        for t in range(len(passes)):
            _take_frame(spectra, t + SPAN - 1, first_bin + column, n_lanes, work)
            passing = passes[t, column : column + n_lanes]
            if not passing.any():
                continue
            _sum_ring(work)
            _traces_of_powers(work)
            _largest_root(work)
            _first_eigenvector(work)
            if is_foa:
                _unit_vectors(work)
            else:
                _path_differences(work, first_bin + column, radians_per_metre)
            for m in range(3):
                found, row = work[DIRECTION + m * LANES :], features[4 + m, t, column:]
                for k in range(n_lanes):
                    row[k] = found[k] if passing[k] else 0.0
