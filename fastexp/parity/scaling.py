"""`check_scaling`: a check at each of several sizes, and how the costs grow."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from numbers import Real
from typing import Any

from fastexp.parity.pair import check_pair
from fastexp.parity.result import Growth, PairResult
from fastexp.parity.sides import forked_generators
from fastexp.support.errors import ArgumentError, check_range


def check_scaling(
    reference: Callable[..., Any],
    candidate: Callable[..., Any],
    make_inputs: Callable[[Any], Any],
    sizes: Iterable[float],
    *,
    check: Callable[..., PairResult] = check_pair,
    **options: Any,
) -> PairResult:
    """Compare two implementations at each of several sizes, and measure how their time and memory grow.

    Args:
        reference, candidate: As for `check_pair`.
        make_inputs: Takes a size, and returns the `inputs` for it.
        sizes: At least two positive numbers. Doubling from one to the next works well.
        check: `check_pair`, or `check_distribution` for random code.
        **options: Keyword arguments for each check, such as `select` or `allow`.

    Returns:
        A `PairResult`, which is truthy only if every size passes. Its `costs` are those of the largest size,
        `growth` has every size's, and `plot` draws them.
    """
    ascending = _ascending(sizes)
    if not callable(make_inputs):
        raise ArgumentError(f"make_inputs must be a function of the size, not a {type(make_inputs).__name__}.")
    with forked_generators():
        results = {size: check(reference, candidate, make_inputs(size), **options) for size in ascending}

    total = _merged(list(results.values()))
    for size, result in results.items():
        if result.difference:
            difference = result.difference.reworded(f"at size {size:,}, {result.difference}")
            total = replace(result, difference=difference, n_cases=ascending.index(size) + 1)
            break
    timed = {size: result.costs for size, result in results.items() if result.costs}
    growth = Growth(list(timed), list(timed.values()), [bool(results[size]) for size in timed]) if timed else None
    return replace(total, unit="size", costs=results[ascending[-1]].costs, growth=growth)


def _ascending(sizes: Iterable[Any]) -> list[float]:
    numbers = [size.item() if hasattr(size, "item") else size for size in sizes]
    if not all(isinstance(size, Real) for size in numbers) or len(set(numbers)) < 2:
        raise ArgumentError(f"sizes must be at least two different numbers, not {numbers!r}.")
    check_range("sizes", min(numbers), above=0)
    return sorted(set(numbers))


def _merged(results: list[PairResult]) -> PairResult:
    """Return what holds of them all: each one's remarks, the coarsest resolution and the fewest draws."""
    lists: dict[str, Any] = {
        name: list(dict.fromkeys(item for result in results for item in getattr(result, name)))
        for name in ("gradients_of", "notes", "conditions", "not_compared")
    }
    names = dict.fromkeys(name for result in results for name in result.resolution)
    draws = [result.draws for result in results if result.draws]
    return PairResult(
        n_cases=len(results),
        n_ties=sum(result.n_ties for result in results),
        resolution={name: max(result.resolution.get(name, 0.0) for result in results) for name in names},
        compared=results[-1].compared,
        allowed=results[-1].allowed,
        is_exact=all(result.is_exact for result in results),
        draws=min(draws)._replace(false_alarm_rate=sum(each.false_alarm_rate for each in draws)) if draws else None,
        **lists,
    )
