"""Running sums of both sides' statistics, and the tests on them. Memory does not grow with the draws."""

from typing import NamedTuple, get_args

import numpy as np

from fastexp.parity.difference import Difference, Place
from fastexp.parity.distribution.draws import Array, Draw
from fastexp.parity.distribution.statistics import Kind, Statistic, Statistics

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


class Tally:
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
        """The most significant column of each family, the most telling kinds first."""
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
        """Those that the candidate has broken and the reference has not, however seldom."""
        totals = (self._sums.means * self.n).round()
        return [
            self._broken_rule(family.describe(k), 0, totals[1, start + k])
            for family, start in zip(self._families, self._bounds, strict=False)
            for k in range(family.values.shape[1] if family.kind == "rule" else 0)
            if totals[1, start + k] and not totals[0, start + k]
        ]

    def resolution(self, level: float) -> dict[str, float]:
        """The relative change in a common value's frequency that a test at that level finds 95 times in 100."""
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
        """For each column. The families share the false-alarm rate equally, and so do a family's columns that vary."""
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
