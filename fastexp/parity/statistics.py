"""The numbers that each draw is reduced to. If two sides are equal in distribution, each has the same mean on both.

Each is a function of one draw, so its elements may depend on each other in any way. Which numbers to take is decided
from a first sample of the reference, the pilot, which is not tested itself.
"""

import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import is_dataclass
from itertools import combinations
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastexp.parity.sides import (
    GENERATORS,
    Call,
    Snapshot,
    forked_generators,
    fresh_copy,
    map_inputs,
    named_inputs,
    reachable,
)
from fastexp.parity.traces import contents
from fastexp.parity.values import EXACT, Difference, as_tensor, comparable, find_difference

# Calling one side again and again, and turning each output into a few arrays of numbers.

Array = NDArray[Any]
Draw = dict[str, Array]
"""By path. The items of a list are stacked where they are alike, as the batches of an epoch are."""

ABSENT = -1e300
"""Pads an array that is smaller than others."""


class Drawer:
    """Draws from one side, with a stream of random numbers that is independent of the other side's."""

    def __init__(
        self, function: Callable[..., Any], call: Call, select: Callable[[Any], Any] | None, seed: Sequence[int]
    ) -> None:
        self._function, self._given, self._select = function, call, select
        self._seeds = np.random.default_rng(seed)
        self._own_generators = list(reachable([function, *named_inputs(call).values()], GENERATORS))
        self._inputs = self._copy()
        self.mutation: Difference | None = None
        """How a call was seen to change its inputs. From then on, each call gets a copy."""
        self.example: Any = None

    def draw(self, n: int) -> list[Draw]:
        with self._seeded():
            draws = [self._draw() for _ in range(n)]
        if not self.mutation:
            self.mutation = find_difference("input", contents(self._given), contents(self._inputs), EXACT, "before")
            if self.mutation:
                return self.draw(n)
        return draws

    def _draw(self) -> Draw:
        call = self._copy() if self.mutation else self._inputs
        output = self._function(*call.args, **call.kwargs)
        if output is None and self.mutation:  # As from a shuffle in place.
            output = contents(call)
        output = self._select(output) if self._select else output
        self.example = output if isinstance(output, Tensor | np.ndarray | int | float) else comparable(output)
        return _arrays(self.example, "output")

    def _copy(self) -> Call:
        # A generator among the inputs is not copied, or each call would draw the same numbers.
        given = named_inputs(self._given)
        return map_inputs(lambda x, path: given[path] if isinstance(x, GENERATORS) else x, fresh_copy(self._given))

    @contextmanager
    def _seeded(self) -> Iterator[None]:
        # The sides' own generators are seeded too: from one seed, their draws could be correlated.
        own = Snapshot(self._own_generators, {})
        with forked_generators():
            torch.manual_seed(self._seed())
            np.random.seed(self._seed())
            random.seed(self._seed())
            for generator in self._own_generators:
                _reseed(generator, self._seed())
            try:
                yield
            finally:
                own.restore()

    def _seed(self) -> int:
        return int(self._seeds.integers(2**32))


def _reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    else:
        generator.seed(seed)


def _arrays(value: Any, path: str) -> Draw:
    if isinstance(value, np.ndarray | np.generic | int | float):
        array = np.array(value)
        if array.dtype.kind in "biuf":
            return {path: array}
        if array.dtype.kind != "c":
            return _arrays(array.tolist() if array.ndim else str(array), path)
    if (
        type(value) is Tensor
        and value.dtype in (torch.int64, torch.float32, torch.bool)
        and value.layout == torch.strided
    ):
        return {path: value.numpy(force=True).copy()}
    if (tensor := as_tensor(value)) is not None:
        return {path: (tensor.double() if tensor.is_floating_point() else tensor).numpy(force=True).copy()}
    if isinstance(value, str | bytes):
        return {
            f"the code points of {path}": np.array(list(value if isinstance(value, bytes) else map(ord, value)), int)
        }
    if isinstance(value, Mapping) or is_dataclass(value):
        named = value if isinstance(value, Mapping) else comparable(vars(value))
        return {key: array for name, x in named.items() for key, array in _arrays(x, f"{path}[{name!r}]").items()}
    if isinstance(value, list | Set):
        return _items(sorted(value, key=repr) if isinstance(value, Set) else value, path)
    if hasattr(value, "__array_interface__"):  # Such as a PIL image.
        return _arrays(np.asarray(value), path)
    return {} if value is None else _arrays(str(value), path)


def _items(items: list[Any], path: str) -> Draw:
    parts = [_arrays(item, f"{path}[:]") for item in items]
    forms = {tuple((key, array.ndim) for key, array in part.items()) for part in parts}
    kinds = {(key, array.dtype.kind == "f") for part in parts for key, array in part.items() if array.size}
    if len(forms) != 1 or len(kinds) > len(parts[0]):
        return {key: array for k, item in enumerate(items) for key, array in _arrays(item, f"{path}[{k}]").items()}
    names = {key: key.removesuffix("[:]") if key.endswith(f"{path}[:]") else key for key in parts[0]}
    return {name: stacked([part[key] for part in parts]) for key, name in names.items()}


def largest_shape(arrays: Sequence[Array]) -> tuple[int, ...]:
    shapes = {array.shape for array in arrays}
    ndim = max(map(len, shapes))
    return tuple(map(max, zip(*(shape for shape in shapes if len(shape) == ndim), strict=True)))


def stacked(arrays: Sequence[Array], shape: tuple[int, ...] | None = None) -> Array:
    """Stack the arrays, each padded or cut to the shape, which by default holds them all."""
    shape = largest_shape(arrays) if shape is None else shape
    if all(array.shape == shape for array in arrays):
        return np.array(arrays)
    result = np.full((len(arrays), *shape), ABSENT)
    for k, array in enumerate(arrays):
        if array.ndim == len(shape):
            corner = tuple(map(slice, map(min, array.shape, shape)))
            result[k][corner] = array[corner]
        else:
            row = result.reshape(len(arrays), -1)[k]
            row[: array.size] = array.ravel()[: len(row)]
    return result


# Bins and counts that are fitted to a first sample of the reference, and then applied to both sides.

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
    """Return (draws, n_codes): how often each draw has each code."""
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


Kind = Literal["rule", "overall", "position", "stretch", "marginal", "dependence"]
"""In the order in which they are reported. A rule is 1 in a draw that breaks it, and no draw of the pilot did."""

POSITION_COLUMNS = 8192
MAX_IDS, MAX_GROUPS, MAX_PAIRED, MAX_LINKED = 1024, 16, 24, 4
N_PROJECTIONS, OUTCOME_BITS = 3, 6


class Statistic(NamedTuple):
    kind: Kind
    path: str
    values: Array
    """(draws, columns)"""
    describe: Callable[[int], str]
    """A column in words. Those of a rule say what breaks it."""


class Seen(NamedTuple):
    """One array of some draws: (draws, *shape) each."""

    values: Array
    keys: Array
    """Whole numbers as they are, and the bins of others."""
    scores: Array
    """Ranks, less the pilot's mean at each position."""
    margin: float
    """Values that are this close count as equal."""


class Statistics:
    """All that is measured of a draw.

    Args:
        rounding: The relative error that floats are allowed.
    """

    def __init__(self, pilot: list[Draw], rounding: float) -> None:
        paths = dict.fromkeys(path for draw in pilot for path in draw)
        self._fields = {path: _Field(path, pilot, rounding) for path in paths}
        filled = [field for field in self._fields.values() if field.size]
        self._linked = sorted(filled, key=lambda field: -field.size)[:MAX_LINKED]
        self._links = [_Link(a, b, pilot) for a, b in combinations(self._linked, 2)]
        self.size = sum(field.size for field in filled)

    def __call__(self, draws: list[Draw], shift: int = 0) -> list[Statistic]:
        """Reduce draws to statistics. `shift` moves every float up or down by its rounding error."""
        found, seen = list[Statistic](), {}
        for path, field in self._fields.items():
            found += field.of_shape(draws)
            if field.size:
                seen[path] = field.see(draws, shift)
                found += field.of_values(seen[path])
        unknown = np.array([[not draw.keys() <= self._fields.keys()] for draw in draws])
        found.append(Statistic("rule", "output", unknown, lambda _: "output has another structure"))
        found += [link(seen[link.a.path], seen[link.b.path]) for link in self._links]
        if self.size > 1:
            found.append(self._projections([field.project(seen[field.path]) for field in self._linked]))
        return found

    def _projections(self, projections: list[Array]) -> Statistic:
        """Return products of random sums. They show a common cause, such as one flip for an image and its mask."""
        joined = np.concatenate(projections, 1)
        first, second = np.triu_indices(joined.shape[1])

        def describe(k: int) -> str:
            paths = dict.fromkeys(self._linked[side[k] // N_PROJECTIONS].path for side in (first, second))
            return f"the covariance of two random sums over {' and '.join(paths)}"

        return Statistic("dependence", self._linked[0].path, joined[:, first] * joined[:, second], describe)


class _Field:
    """One array of the output, in the largest shape that the pilot showed."""

    def __init__(self, path: str, pilot: list[Draw], rounding: float) -> None:
        arrays = [draw[path] for draw in pilot if path in draw]
        self.path, self.shape = path, largest_shape(arrays)
        self.size = math.prod(self.shape)
        self._has_fixed_shape = len(arrays) == len(pilot) and all(array.shape == self.shape for array in arrays)
        if not self.size:
            return
        values = self._values(pilot)
        ordinary = is_ordinary(values)
        numbers, sample = np.where(ordinary, values, 0), thinned(values[ordinary])
        self._is_whole = bool((numbers == numbers.round()).all())
        self._error = 0.0 if self._is_whole else rounding * float(np.abs(sample).mean() + np.abs(sample).max() / 8)
        self._bins = Bins(values, 0.5 if self._is_whole else 4 * self._error)
        distinct, n = np.unique(values[ordinary], return_counts=True)
        self._is_discrete = self._is_whole or len(distinct) < ordinary.sum() / 4
        self._ids = np.sort(distinct[np.argsort(-n, kind="stable")[:MAX_IDS]]) if self._is_whole else distinct[:0]
        # Bins for all positions at once would hide a little noise on top of values that differ by position.
        self._mean = numbers.sum(0) / np.maximum(ordinary.sum(0), 1)
        self._spread = np.sqrt(np.where(ordinary, (numbers - self._mean) ** 2, 0).mean(0))
        self._spread += 0.1 if self._is_whole else 64 * self._error
        has_levels = self.size > 1 and self._spread.mean() < 0.9 * sample.std() and len(distinct) > 2
        self._own_bins = Bins(self._standardised(values), 1 / 16) if has_levels else None

        chance = np.random.default_rng(0)
        self._positions = np.sort(chance.permutation(self.size)[: POSITION_COLUMNS // self._local_bins.n])
        self._directions = chance.choice([-1.0, 1.0], (self.size, N_PROJECTIONS)) / math.sqrt(self.size)
        self.multipliers = chance.integers(2**62, size=self.shape) | 1
        self._mean_scores = 0.0
        seen = self.see(pilot)
        self._mean_scores = seen.scores.mean(0)
        self._at_position, self._after = Familiarity(*self._placed(seen)), Familiarity(*self._neighbours(seen))
        self._first_sorted, self._first_sums = np.sort(values[0], None), self._row_sums(values[:1])
        self._rules = [name for name, broken in self._broken(values).items() if not broken.any()]

    @property
    def _local_bins(self) -> Bins:
        return self._own_bins or self._bins

    def of_shape(self, draws: list[Draw]) -> list[Statistic]:
        shapes = [draw[self.path].shape if self.path in draw else None for draw in draws]
        if self._has_fixed_shape:
            broken = np.array([[shape != self.shape] for shape in shapes])
            return [Statistic("rule", self.path, broken, lambda _: f"{self.path} lacks the shape {self.shape}")]
        sizes = np.array([[0, 0] if shape is None else [math.prod(shape), len(shape)] for shape in shapes])
        words = ["size", "number of dimensions"]
        return [Statistic("marginal", self.path, sizes, lambda k: f"the mean {words[k]} of {self.path}")]

    def see(self, draws: list[Draw], shift: int = 0) -> Seen:
        values = self._values(draws) + shift * self._error
        codes = self._local_bins.codes(self._standardised(values) if self._own_bins else values)
        keys = values.clip(-(2.0**62), 2.0**62).astype(np.int64) if self._is_whole else self._bins.codes(values)
        return Seen(values, keys, self._local_bins.scores[codes] - self._mean_scores, (1 + shift) * self._error)

    def project(self, seen: Seen) -> Array:
        return seen.scores.reshape(-1, self.size) @ self._directions

    def of_values(self, seen: Seen) -> Iterator[Statistic]:
        if self._rules:
            broken = self._broken(seen.values)
            yield Statistic(
                "rule", self.path, np.stack([broken[name] for name in self._rules], 1), self._rules.__getitem__
            )
        codes = self._bins.codes(seen.values) if self._is_whole else seen.keys
        yield from self._frequencies(self._bins, codes, self.path, "overall")
        if len(self._ids) > self._bins.n:
            places = np.searchsorted(self._ids, seen.values).clip(max=len(self._ids) - 1)
            shares = counts(np.where(self._ids[places] == seen.values, places, len(self._ids)), len(self._ids) + 1)
            yield self._named(
                "marginal", shares[:, :-1] / self.size, lambda k: f"the share of {{}} that is {self._ids[k]:.0f}"
            )
        if self._own_bins:
            codes = self._own_bins.codes(self._standardised(seen.values))
            yield from self._frequencies(self._own_bins, codes, f"{self.path}, standardised by position,", "marginal")
        if self.size > 1:
            yield from self._positional(seen, codes)
            yield from self._dependence(seen, self._local_bins.coarse[codes].reshape(-1, self.size))

    def _frequencies(self, bins: Bins, codes: Array, name: str, kind: Kind) -> Iterator[Statistic]:
        shares = counts(codes, bins.n) / self.size
        yield Statistic(kind, self.path, shares, lambda k: f"the share of {name} that is {bins.describe(k)}")
        below = shares.cumsum(1)[:, 2:-3]
        yield Statistic(
            "marginal", self.path, below, lambda k: f"the share of {name} that is at most {bins.upper_edge(k + 2):.4g}"
        )

    def _positional(self, seen: Seen, codes: Array) -> Iterator[Statistic]:
        bins, how = self._local_bins, ", standardised," * bool(self._own_bins)
        chosen = codes.reshape(-1, self.size)[:, self._positions]

        def describe(k: int) -> str:
            place = self._place(self._positions[k // bins.n])
            return f"the share of draws in which {place}{how} is {bins.describe(k % bins.n)}"

        yield Statistic(
            "position",
            self.path,
            counts(chosen + bins.n * np.arange(chosen.shape[1]), chosen.shape[1] * bins.n),
            describe,
        )
        for axis, length in enumerate(self.shape):
            if 1 < length < self.size or length > MAX_GROUPS:
                yield self._along(axis, bins.coarse[codes])
        yield self._named(
            "marginal",
            self._at_position(*self._placed(seen)),
            lambda _: "how usual each value of {} is at its position",
        )

    def _along(self, axis: int, coarse: Array) -> Statistic:
        length, n_groups = self.shape[axis], min(self.shape[axis], MAX_GROUPS)
        groups = np.arange(length) * n_groups // length
        shares = counts(
            coarse + N_COARSE * groups.reshape(-1, *[1] * (len(self.shape) - axis - 1)), N_COARSE * n_groups
        )

        def describe(k: int) -> str:
            members = np.flatnonzero(groups == k // N_COARSE)
            part = f"{{}}[{':, ' * axis}{members[0]}:{members[-1] + 1}]"
            return f"the share of {part} that lies in sixth {k % N_COARSE} of the values"

        return self._named("stretch", shares / (self.size / n_groups), describe)

    def _dependence(self, seen: Seen, coarse: Array) -> Iterator[Statistic]:
        flat, scores = seen.values.reshape(-1, self.size), seen.scores.reshape(-1, self.size)
        strides = (math.prod(self.shape[axis:]) for axis in range(1, len(self.shape)))
        lags = sorted(lag for lag in {1, 2, 3, *strides} if lag < self.size)
        if self._is_discrete:
            repeats = np.stack([_repeats(flat, seen.margin), _repeats(seen.values, seen.margin)], 1)
            yield self._named(
                "dependence", repeats, lambda k: f"the number of repeats in {['{}', 'the rows of {}'][k]}"
            )
            equal = np.stack([(np.abs(flat[:, lag:] - flat[:, :-lag]) <= seen.margin).mean(1) for lag in lags], 1)
            yield self._named(
                "dependence", equal, lambda k: f"the share of {{}} that equals the value {lags[k]} before"
            )
        sums = [scores.sum(1, keepdims=True), *(seen.scores.sum(axis + 1) for axis in range(len(self.shape)))]
        spreads = np.stack([(x.reshape(len(x), -1) ** 2).sum(1) / self.size for x in sums], 1)
        yield self._named(
            "dependence",
            spreads,
            lambda k: f"the variance of rank sums {f'along axis {k - 1} of' if k else 'over'} {{}}",
        )
        pairs = [counts(coarse[:, :-lag] * N_COARSE + coarse[:, lag:], N_COARSE**2) / (self.size - lag) for lag in lags]
        yield self._named(
            "dependence",
            np.concatenate(pairs, 1),
            lambda k: f"the share of one pairing of values that lie {lags[k // N_COARSE**2]} apart in {{}}",
        )
        yield self._named(
            "dependence",
            self._after(*self._neighbours(seen)),
            lambda _: "how usual each value of {} is after the one before",
        )
        if self.size <= MAX_PAIRED:
            first, second = np.triu_indices(self.size, 1)
            products = scores[:, first] * scores[:, second]
            yield self._named(
                "dependence",
                products,
                lambda k: f"the rank covariance of {self._place(first[k])} and {self._place(second[k])}",
            )
        if self._is_whole:
            rows = hashed((seen.keys * self.multipliers[(0,) * (len(self.shape) - 1)]).sum(-1), bits=OUTCOME_BITS)
            yield self._named(
                "dependence",
                counts(rows, 2**OUTCOME_BITS),
                lambda _: "the number of rows of {} in one group of outcomes",
            )

    def _broken(self, values: Array) -> dict[str, Array]:
        """Return whether each draw breaks each rule."""
        flat, path, margin = values.reshape(len(values), -1), self.path, 4 * self._error
        broken: dict[str, Any] = {f"{path} has NaN or infinity": ((np.abs(flat) >= HUGE) & (flat > ABSENT)).any(1)}
        if self._is_discrete:
            low, high = self._bins.low, self._bins.high
            outside = is_ordinary(flat) & ((flat < low - margin) | (flat > high + margin))
            broken[f"{path} leaves the range from {low:.6g} to {high:.6g}"] = outside.any(1)
        if self._is_whole:
            broken[f"{path} has a fraction"] = (np.abs(flat - flat.round()) > 1e-3).any(1)
        if self._is_discrete and self.size > 1:
            broken[f"{path} repeats a value"] = _repeats(flat, margin) > 0
            broken[f"a row of {path} repeats a value"] = _repeats(values, margin) > 0
            broken[f"{path} is no permutation of the usual values"] = (
                np.abs(np.sort(flat) - self._first_sorted) > margin
            ).any(1)
        if self.size > 1:
            falls = (np.diff(values) < -margin) & (values[..., 1:] > ABSENT)
            broken[f"a row of {path} is not sorted"] = falls.reshape(len(values), -1).any(1)
            gaps = np.abs(self._row_sums(values) - self._first_sums)
            broken[f"a row of {path} has another sum"] = (gaps > margin * self.shape[-1]).any(1)
        return broken

    def _values(self, draws: list[Draw]) -> Array:
        nothing = np.zeros(0)
        values = stacked([draw.get(self.path, nothing) for draw in draws], self.shape).astype(np.float64)
        return np.nan_to_num(values, copy=False, nan=2 * HUGE, posinf=HUGE, neginf=-HUGE)

    def _standardised(self, values: Array) -> Array:
        with np.errstate(over="ignore"):
            return np.where(is_ordinary(values), (values - self._mean) / self._spread, values)

    def _row_sums(self, values: Array) -> Array:
        return np.where(is_ordinary(values), values, 0).sum(-1).reshape(len(values), -1) if self.shape else values

    def _placed(self, seen: Seen) -> tuple[Array, Array]:
        return np.arange(self.size), seen.keys.reshape(-1, self.size)

    def _neighbours(self, seen: Seen) -> tuple[Array, Array]:
        flat = seen.keys.reshape(-1, self.size)
        return flat[:, :-1], flat[:, 1:]

    def _place(self, position: int) -> str:
        return f"{self.path}{[int(k) for k in np.unravel_index(position, self.shape)]}"

    def _named(self, kind: Kind, values: Array, describe: Callable[[int], str]) -> Statistic:
        """Put the path in place of {} in the description."""
        return Statistic(kind, self.path, values, lambda k: describe(k).replace("{}", self.path))


class _Link:
    """Whether two arrays go together item by item, as inputs and their labels do."""

    def __init__(self, a: _Field, b: _Field, pilot: list[Draw]) -> None:
        self.a, self.b, self._n_items = a, b, 1
        for first, second in zip(a.shape, b.shape, strict=False):
            if first != second:
                break
            self._n_items *= first
        self._familiarity = Familiarity(self._keys(a, a.see(pilot)), self._keys(b, b.see(pilot)))

    def __call__(self, a: Seen, b: Seen) -> Statistic:
        first, second = (seen.scores.reshape(len(seen.scores), self._n_items, -1).mean(2) for seen in (a, b))
        usual = self._familiarity(self._keys(self.a, a), self._keys(self.b, b))
        words = ["the rank covariance of {} and {}", "how usual the pairs of items of {} and {} are"]
        values = np.concatenate([(first * second).mean(1, keepdims=True), usual], 1)
        return Statistic("dependence", self.a.path, values, lambda k: words[k].format(self.a.path, self.b.path))

    def _keys(self, field: _Field, seen: Seen) -> Array:
        items = seen.keys.reshape(len(seen.keys), self._n_items, -1)
        return (items * field.multipliers.reshape(self._n_items, -1)[0]).sum(2)


def _repeats(values: Array, margin: float) -> Array:
    """Return how many values of each draw have an equal before them in their row."""
    ordered = np.sort(values)
    return ((np.diff(ordered) <= margin) & (ordered[..., 1:] > ABSENT)).reshape(len(values), -1).sum(1)
