"""Bins and counts that are fitted to a first sample of the reference, and then applied to both sides."""

import numpy as np

from fastexp.parity.distribution.draws import ABSENT, Array

HUGE = 1e299
"""Stands for infinity, and twice it for NaN."""
QUANTILES = (0.01, *(k / 12 for k in range(1, 12)), 0.99)
MAX_ATOMS, ATOM_SHARE = 64, 0.01
N_COARSE = 7
MAX_SAMPLE = 1 << 17


def is_ordinary(values: Array) -> Array:
    return np.abs(values) < HUGE


def thinned(values: Array) -> Array:
    flat = values.ravel()
    return flat if len(flat) <= MAX_SAMPLE else flat[np.random.default_rng(0).integers(len(flat), size=MAX_SAMPLE)]


def counts(codes: Array, n_codes: int) -> Array:
    """(draws, n_codes): how often each draw has each code."""
    flat = codes.reshape(len(codes), -1) + n_codes * np.arange(len(codes))[:, None]
    return np.bincount(flat.ravel(), minlength=len(codes) * n_codes).reshape(len(codes), n_codes)


class Bins:
    """One for each frequent value, and the rest by quantiles. Absent, infinite and unseen values have their own.

    Args:
        margin: How far an edge keeps from a frequent value, which rounding must not move into another bin.
    """

    def __init__(self, pilot: Array, margin: float) -> None:
        sample = thinned(pilot)
        values = sample[is_ordinary(sample)] if is_ordinary(sample).any() else np.zeros(1)
        distinct, n = np.unique(values, return_counts=True)
        frequent = np.argsort(-n, kind="stable")[:MAX_ATOMS]
        atoms = distinct[frequent[(n[frequent] >= ATOM_SHARE * len(values)) & (n[frequent] > 3)]]
        ordinary = is_ordinary(pilot)
        self.low, self.high = pilot.min(initial=values[0], where=ordinary), pilot.max(initial=values[0], where=ordinary)
        quantiles = np.quantile(values, QUANTILES, method="lower")
        inner = [atoms - margin, atoms + margin, quantiles + margin, [self.low - margin, self.high + margin]]
        self._edges = np.unique(np.concatenate([*inner, [ABSENT / 2, -HUGE / 2, HUGE / 2, 1.5 * HUGE]]))
        self._margin = margin
        self.n = len(self._edges) + 1
        shares = np.bincount(self.codes(sample[sample > ABSENT]), minlength=self.n) / max((sample > ABSENT).sum(), 1)
        ranks = shares.cumsum() - shares / 2
        self.scores = np.concatenate([[0], ranks[1:] - 0.5])
        """Of each code: its rank, from -0.5 to 0.5."""
        self.coarse = np.concatenate([[0], 1 + (ranks[1:] * (N_COARSE - 1)).clip(0, N_COARSE - 2).astype(int)])

    def codes(self, values: Array) -> Array:
        return np.searchsorted(self._edges, values)

    def upper_edge(self, code: int) -> float:
        return float(self._edges[code] - self._margin)

    def describe(self, code: int) -> str:
        if special := {0: "absent", 1: "-inf", self.n - 2: "inf", self.n - 1: "NaN"}.get(code):
            return special
        low, high = self._edges[code - 1 : code + 1]
        if code in (2, self.n - 3):
            return f"below {self.low:.6g}" if code == 2 else f"above {self.high:.6g}"
        if high - low < 2.001 * self._margin:
            return f"{(low + high) / 2:.6g}"
        return f"between {low:.4g} and {high:.4g}"


class Familiarity:
    """How often the first sample held each of a draw's keys. It learns structure that no fixed bins would show."""

    BITS = 20

    def __init__(self, *keys: Array) -> None:
        self._weights = np.log1p(np.bincount(self._slots(keys).ravel(), minlength=1 << self.BITS), dtype=np.float32)

    def __call__(self, *keys: Array) -> Array:
        weights = self._weights[self._slots(keys)]
        return weights.reshape(len(weights), -1).mean(1, np.float64, keepdims=True)

    def _slots(self, keys: tuple[Array, ...]) -> Array:
        return hashed(*keys, bits=self.BITS)


def hashed(*keys: Array, bits: int) -> Array:
    mixed = np.zeros(1, np.uint64)
    for key in keys:
        mixed = (mixed ^ mixed >> np.uint64(29) ^ key.astype(np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
    return (mixed >> np.uint64(64 - bits)).astype(np.int64)
