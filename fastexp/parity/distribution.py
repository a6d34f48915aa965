"""`check_distribution`: whether two random implementations draw alike."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple, get_args

import numpy as np
import torch

from fastexp.parity.comparison import WEIGHTS_RAN, Comparison, Judge
from fastexp.parity.costs import measure
from fastexp.parity.loaders import is_source, items_of, saved_state
from fastexp.parity.result import PairResult, Sampled, allowed_gaps
from fastexp.parity.sides import Call, cases, first_and_all, forked_generators
from fastexp.parity.statistics import Array, Draw, Drawer, Kind, Statistic, Statistics
from fastexp.parity.traces import Trial
from fastexp.parity.values import (
    Difference,
    Gap,
    Place,
    Tolerance,
    coarsest,
    compare_dtypes,
    flatten,
    float_dtypes,
    rounding_size,
)
from fastexp.parity.variants import check_functions, surveyed
from fastexp.parity.weights import Choice, match_weights
from fastexp.support.errors import ArgumentError, check_choice, check_range, describe_fault

# Running sums of both sides' statistics, and the tests on them. Memory does not grow with the draws.

CHUNK_ELEMENTS = 1 << 21
POWER = 0.95
COMBINED = "a weighted sum of many statistics, each of which is only a little off,"


class Finding(NamedTuple):
    p: float
    """Multiplied by the number of tests, so that it bounds the chance of so large a gap in any of them."""
    kind: Kind
    difference: Difference


class _Sums:
    """Of each column on each side."""

    def __init__(self, n_columns: int) -> None:
        self.n = 0
        self._sums, self._squares = np.zeros((2, n_columns)), np.zeros(n_columns)

    def add(self, reference: Array, candidate: Array) -> None:
        self.n += len(reference)
        for k, values in enumerate((reference, candidate)):
            self._sums[k] += values.sum(0)
            self._squares += np.einsum("ij,ij->j", values, values)

    @property
    def means(self) -> Array:
        return self._sums / self.n

    @property
    def deviation(self) -> Array:
        """Over both sides together. That keeps the test valid for rare events, and for a side that never varies."""
        return np.sqrt((self._squares / (2 * self.n) - self.means.mean(0) ** 2).clip(min=0))

    def p_values(self, slack: Array | float) -> Array:
        from scipy import stats  # It takes half a second to import, and most checked runs never need it.

        gap, deviation = (np.abs(self.means[1] - self.means[0]) - slack).clip(min=0), self.deviation + 1e-12
        return stats.ttest_ind_from_stats(0, deviation, self.n, gap, deviation, self.n).pvalue


class RunningSums:
    def __init__(self, pilot: list[Draw], rounding: float) -> None:
        self._statistics = Statistics(pilot, rounding)
        self._families = self._statistics(pilot[:1])
        self._bounds = np.cumsum([0, *(family.values.shape[1] for family in self._families)])
        self.size = self._statistics.size
        self.chunk = max(CHUNK_ELEMENTS // max(self.size, int(self._bounds[-1])), 1)
        """How many draws to add at once."""
        chunks = [pilot[start : start + self.chunk] for start in range(0, len(pilot), self.chunk)]
        # A gap that rounding could cause is not counted.
        moved = (np.abs(self._columns(chunk, 1) - self._columns(chunk, -1)).sum(0) for chunk in chunks if rounding)
        self._slack = sum(moved, np.zeros(self._bounds[-1])) / len(pilot) + 1e-9
        self._centre = self._columns(pilot[:1])[0]
        self._sums, self._combined = _Sums(len(self._centre)), _Sums(1)
        self._weights = np.zeros((len(self._centre), 1))

    @property
    def n(self) -> int:
        return self._sums.n

    def add(self, reference: list[Draw], candidate: list[Draw]) -> None:
        expected, found = (self._columns(draws) - self._centre for draws in (reference, candidate))
        self._sums.add(expected, found)
        self._combined.add(expected @ self._weights, found @ self._weights)

    def learn(self) -> None:
        """Weight each column by its gap so far. Fresh draws then test whether the many small gaps are real."""
        gaps, variances = self._sums.means[1] - self._sums.means[0], self._sums.deviation**2
        self._weights = np.where(self._slack < 1e-8, gaps / (variances + 1 / self.n**2), 0)[:, None]
        self._combined = _Sums(1)

    def findings(self) -> list[Finding]:
        """Return the most significant column of each family, the most telling kinds first."""
        p_values, means = self._sums.p_values(self._slack) * self._n_tests(), self._sums.means + self._centre
        findings = []
        for family, start, stop in zip(self._families, self._bounds[:-1], self._bounds[1:], strict=True):
            if stop > start:
                k = int(p_values[start:stop].argmin())
                findings.append(self._finding(family, k, float(p_values[start + k]), *means[:, start + k].tolist()))
        findings.sort(key=lambda finding: (get_args(Kind).index(finding.kind), finding.p))
        p = float(self._combined.p_values(1e-9)[0]) * self._n_tests().min()
        sentence = f"{COMBINED} differs over {self._combined.n:,} fresh draws (p = {max(p, 1e-300):.1g})"
        return [*findings, Finding(p, "marginal", Difference(sentence, "distribution", Place("output", "output")))]

    def broken_rules(self) -> list[str]:
        """Return the rules that the candidate has broken and the reference has not, however seldom."""
        totals = (self._sums.means * self.n).round()
        return [
            self._broken_rule(family.describe(k), 0, totals[1, start + k])
            for family, start in zip(self._families, self._bounds, strict=False)
            for k in range(family.values.shape[1] if family.kind == "rule" else 0)
            if totals[1, start + k] and not totals[0, start + k]
        ]

    def resolution(self, level: float) -> dict[str, float]:
        """Return the relative change in a common value's frequency that a test at that level finds 95 times in 100."""
        from scipy import stats

        limits = stats.t.isf(level / 2 / self._n_tests(), 2 * self.n - 2) + stats.norm.ppf(POWER)
        gaps = limits * self._sums.deviation * np.sqrt(2 / self.n) + self._slack - 1e-9
        shares, found = self._sums.means[0] + self._centre, dict[str, float]()
        for family, start, stop in zip(self._families, self._bounds[:-1], self._bounds[1:], strict=True):
            if family.kind in ("overall", "stretch", "position"):
                common = start + np.flatnonzero(shares[start:stop] >= min(shares[start:stop].max() / 2, 0.02))
                bias = float(np.quantile(gaps[common] / shares[common], 0.75, method="higher"))
                found[family.kind] = max(found.get(family.kind, 0), round(bias, 6))
        # Where all frequencies are fixed, as in a shuffle, those within a stretch of positions say more.
        return {kind: bias for kind, bias in found.items() if bias and not (kind == "stretch" and found["overall"])}

    def _columns(self, draws: list[Draw], shift: int = 0) -> Array:
        return np.concatenate([family.values for family in self._statistics(draws, shift)], 1, dtype=np.float64)

    def _n_tests(self) -> Array:
        """Count the tests for each column."""
        # The families share the false-alarm rate equally, and so do a family's columns that vary.
        varying = np.concatenate([[0], (self._sums.deviation > 1e-9).cumsum()])
        by_family = np.diff(varying[self._bounds])
        return np.repeat(by_family.clip(min=1), np.diff(self._bounds)) * (np.count_nonzero(by_family) + 1)

    def _finding(self, family: Statistic, column: int, p: float, expected: float, found: float) -> Finding:
        if family.kind == "rule":
            sentence = self._broken_rule(family.describe(column), expected * self.n, found * self.n)
        else:
            numbers = (f"{round(mean, 9) + 0:.4g}" for mean in (found, expected))
            sentence = "{} is {}, but {} in the reference".format(family.describe(column), *numbers)
            sentence += f", over {self.n:,} draws"
        sentence += f" (p = {max(p, 1e-300):.1g})"
        place = Place("output", family.path)
        return Finding(p, family.kind, Difference(sentence, "distribution", place, expected=expected, found=found))

    def _broken_rule(self, words: str, expected: float, found: float) -> str:
        return f"{words} in {found:,.0f} of {self.n:,} draws, but in {expected:,.0f} of the reference's"


FEWEST_DRAWS, USUAL_DRAWS, MOST_DRAWS, ELEMENTS = 32, 2000, 60_000, 400_000
"""By default a side is drawn from until it has given that many elements, but at least the usual number of times."""
PILOT_DRAWS, PILOT_ELEMENTS, PILOT_S = 512, 1 << 21, 1.0
LOOKS = ((0.5, 4.0), (1.0, 4.0), (4.0, 16.0))
"""The tests are made after these multiples of the draws, or these further seconds. The last only follows a doubt."""
DOUBT = 0.2
COMPARED = "what always holds of the reference, the marginals, and the dependence between positions"
TIMED_CASES = 8


def check_distribution(
    reference: Any,
    candidate: Any,
    inputs: Call | tuple[Any, ...] | Iterable[Any] = (),
    *,
    n_draws: int | None = None,
    false_alarm_rate: float = 0.001,
    seed: int = 0,
    select: Callable[[Any], Any] | None = None,
    weights: Choice = "auto",
    time_s: float = 1.0,
    allow: Iterable[str] = (),
) -> PairResult:
    """Test whether two random implementations are equal in distribution, and measure the time and memory of each.

    One call is one draw, and must not depend on earlier ones. Gradients are not compared.

    Args:
        reference, candidate: Functions or modules. Or samplers, loaders or datasets, of which an epoch is one draw.
        inputs: As for `check_pair`. Each case is tested by itself.
        n_draws: How often to call each side. None takes 2,000 to 60,000, by the size of the output, or as many as fit
            in about ten seconds. A doubtful result gets four times as many.
        false_alarm_rate: The largest chance of reporting a difference between sides that are equal in distribution.
        seed: Of the draws. With `n_draws`, it makes the result repeatable.
        select: Maps each output to what matters, such as its sorted rows if their order does not.
        weights, time_s, allow: As for `check_pair`.

    Returns:
        A `PairResult`, which is truthy only for a pass. Its `resolution` says how small a bias would have shown.
    """
    check_range("n_draws", n_draws, at_least=FEWEST_DRAWS)
    check_range("false_alarm_rate", false_alarm_rate, above=0, below=1)
    check_range("seed", seed, at_least=0)
    check_range("time_s", time_s, at_least=0)
    check_choice("weights", weights, get_args(Choice))
    allowed = allowed_gaps(allow)
    with ExitStack() as stack, forked_generators():
        functions = _as_function(reference, 0, stack), _as_function(candidate, 1, stack)
        check_functions(reference=functions[0], candidate=functions[1], select=select)
        first, others = first_and_all(cases(inputs, functions[0]))
        calls, trial = list(others), Trial(gradients=False)
        if (is_source(reference) or is_source(candidate)) and (first.args or first.kwargs):
            raise ArgumentError("Samplers, loaders and datasets take no inputs.")
        sides = stack.enter_context(surveyed(functions, first, trial))
        matched = match_weights(*sides, weights)
        if matched.relation == "shared":
            Comparison(*sides, matched, Judge(Tolerance())).share_weights()
        for side in sides:
            side.state.restore()

        conditions = [WEIGHTS_RAN[matched.relation]] if matched.relation in WEIGHTS_RAN else []
        result = PairResult(conditions=conditions, compared=COMPARED, allowed=allowed)
        for call in calls:
            result.n_cases += 1
            drawers = (Drawer(f, call, select, (seed, result.n_cases, k)) for k, f in enumerate(functions))
            test = _Test(next(drawers), next(drawers), n_draws, false_alarm_rate / len(calls) / len(LOOKS))
            test.run(result)
            result.draws = Sampled(min(test.n, result.draws.n) if result.draws else test.n, false_alarm_rate)
            if result.difference:
                break
        if time_s and not (result.difference and result.difference.kind == "exception"):
            # The inputs stay as they are, since probabilities must, and a random result cannot be cached.
            result.costs = measure(sides, calls[:TIMED_CASES], trial, time_s, vary=False)
    result.notes, result.not_compared = list(dict.fromkeys(result.notes)), list(dict.fromkeys(result.not_compared))
    return result


def _as_function(side: Any, number: int, stack: ExitStack) -> Any:
    """Make a source give its next epoch at each call. The two sides never get the same one."""
    if not is_source(side):
        return side
    stack.callback(saved_state(side).restore)
    samplers = [side, getattr(side, "sampler", None), getattr(side, "batch_sampler", None)]
    epochs = count(number, 2)

    def epoch() -> list[Any]:
        k = next(epochs)
        for sampler in samplers:
            getattr(sampler, "set_epoch", lambda _: None)(k)
        return list(items_of(side))

    return epoch


class _CandidateFailed(Exception):
    pass


@dataclass
class _Test:
    """Of one case. `level` is the false-alarm rate of each look."""

    reference: Drawer
    candidate: Drawer
    n_draws: int | None
    level: float
    n: int = 0

    def run(self, result: PairResult) -> None:
        pilot = self._pilot()
        try:
            self._draw_candidate(8)
            result.difference = self._other_form(result) or self._compare(pilot, result)
        except _CandidateFailed as failure:
            error = failure.args[0]
            sentence = f"the candidate raised {describe_fault(error)}"
            result.difference = Difference(sentence, "exception", found=type(error).__name__)

    def _pilot(self) -> list[Draw]:
        pilot, deadline = self.reference.draw(1), time.monotonic() + PILOT_S
        size = sum(array.size for array in pilot[0].values())
        while len(pilot) < FEWEST_DRAWS // 2 or (
            len(pilot) < min(PILOT_DRAWS, PILOT_ELEMENTS / max(size, 1), self.n_draws or PILOT_DRAWS)
            and (self.n_draws or time.monotonic() < deadline)
        ):
            pilot += self.reference.draw(len(pilot))
        return pilot

    def _draw_candidate(self, n: int) -> list[Draw]:
        try:
            return self.candidate.draw(n)
        except Exception as error:
            raise _CandidateFailed(error) from error

    def _other_form(self, result: PairResult) -> Difference | None:
        """Return what one draw shows: a change to the inputs, or another dtype."""
        for name, own, other in [
            ("reference", self.reference, self.candidate),
            ("candidate", self.candidate, self.reference),
        ]:
            if own.mutation and not other.mutation:
                return own.mutation.reworded(f"the {name} changes its inputs: afterwards {own.mutation}", "mutation")
        expected, found = (flatten("output", "output", side.example) for side in (self.reference, self.candidate))
        difference, notes = compare_dtypes(expected, found)
        result.notes += notes[:2]
        return difference

    def _compare(self, pilot: list[Draw], result: PairResult) -> Difference | None:
        dtypes = float_dtypes([self.reference.example, self.candidate.example])
        has_floats = any(array.dtype.kind == "f" for draw in pilot for array in draw.values())
        tally = RunningSums(pilot, _rounding(coarsest(dtypes or [torch.float64])) if has_floats else 0.0)
        planned = self.n_draws or int(np.clip(ELEMENTS // max(tally.size, 1), USUAL_DRAWS, MOST_DRAWS))
        for share, seconds in LOOKS:
            for n in self._chunks(tally, int(share * planned), seconds):
                tally.add(self.reference.draw(n), self._draw_candidate(n))
            self.n, findings = tally.n, tally.findings()
            if found := next((finding for finding in findings if finding.p < self.level), None):
                result.notes += _advice(pilot, self._draw_candidate(8), found.kind)
                return found.difference
            if share >= 1 and min(finding.p for finding in findings) > DOUBT and not tally.broken_rules():
                break
            tally.learn()

        resolution = tally.resolution(self.level)
        for name, bias in resolution.items():
            if bias < 1:
                result.resolution[name] = max(bias, result.resolution.get(name, 0))
        gaps, more = result.not_compared, "Pass a larger n_draws."
        gaps += [Gap(f"events as rare as this: {rule}", "rare_events", more) for rule in tally.broken_rules()[:1]]
        if not tally.size:
            gaps.append(Gap("any result, since the reference's output is empty or None", "no_output"))
        elif _is_constant(pilot):
            gaps.append(Gap("small errors, since the reference is not random", "small_bias", "Use check_pair."))
        elif min(resolution.values(), default=0) >= 1:
            gaps.append(Gap("any but a gross bias", "small_bias", "Pass a larger n_draws, or a smaller output."))
        return None

    def _chunks(self, tally: RunningSums, n_draws: int, seconds: float) -> Iterator[int]:
        """Yield the numbers of draws to add next."""
        # They start small, so that a slow side cannot run far past the time.
        deadline, fewest, n = time.monotonic() + seconds, tally.n + FEWEST_DRAWS // 2, 4
        while tally.n < fewest or (tally.n < n_draws and (self.n_draws or time.monotonic() < deadline)):
            began = time.monotonic()
            yield min(n, tally.chunk, max(n_draws, fewest) - tally.n)
            if self.n_draws or time.monotonic() - began < seconds / 32:
                n = min(4 * n, tally.chunk)


def _rounding(dtype: torch.dtype) -> float:
    # A float32 result may have been through many operations.
    return rounding_size(dtype) * (4 if dtype.itemsize > 2 else 1)


def _is_constant(draws: list[Draw]) -> bool:
    first = draws[0]
    return all(draw.keys() == first.keys() and all(np.array_equal(draw[k], first[k]) for k in first) for draw in draws)


def _are_whole(draw: Draw) -> bool:
    return all((array == array.round()).all() for array in draw.values() if array.dtype.kind == "f")


def _advice(reference: list[Draw], candidate: list[Draw], kind: Kind) -> list[str]:
    constant = [name for name, draws in {"reference": reference, "candidate": candidate}.items() if _is_constant(draws)]
    if constant:
        return [f"The {' and the '.join(constant)} gave the same result at every call, as code with a fixed seed does."]
    if kind != "overall" and [array.ndim for array in reference[0].values()] == [2] and _are_whole(reference[0]):
        return ["If the order within a row or a batch does not matter, pass a `select` that sorts each."]
    return []
