"""Datasets, loaders and samplers as the two sides: compared block by block, so that neither has to fit in memory."""

import re
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from fastexp.parity.comparison import Comparison, Judge
from fastexp.parity.costs import Costs, Progress, measure
from fastexp.parity.result import PairResult
from fastexp.parity.rounding import Outcome
from fastexp.parity.sides import (
    GENERATORS,
    Call,
    Side,
    Snapshot,
    forked_generators,
    get_random_state,
    reachable,
    set_random_state,
)
from fastexp.parity.traces import Trial, kept
from fastexp.parity.values import Difference, Gap, Place, Tolerance, comparable
from fastexp.parity.weights import match_weights
from fastexp.support.errors import ArgumentError
from fastexp.support.memory import MIB
from fastexp.support.trees import leaves, map_every_leaf

BUDGET_S = 30.0
MAX_BLOCK_ITEMS, MAX_BLOCK_BYTES = 256, 16 * MIB
SAVED_BYTES = 64 * MIB
"""Of a source's arrays, this much is saved to be restored. More than that is its data, and not its state."""


def is_source(value: Any) -> bool:
    if callable(value) or isinstance(value, str | Mapping | Tensor | np.ndarray):
        return False
    if isinstance(value, Iterator) and not isinstance(value, IterableDataset):
        raise ArgumentError(f"A {type(value).__name__} can be read only once. Pass a function that makes one.")
    return isinstance(value, Iterable) or (isinstance(value, Sized) and hasattr(value, "__getitem__"))


def items_of(source: Any, start: int = 0) -> Iterator[Any]:
    if not isinstance(source, Iterable):
        return map(source.__getitem__, range(start, len(source)))
    deque(islice(items := iter(source), start), maxlen=0)
    return items


def saved_state(source: Any) -> Snapshot:
    return Snapshot([source], {}, max_bytes=SAVED_BYTES)


def compare_sources(
    sources: tuple[Any, Any],
    tolerance: Tolerance,
    select: Callable[[Any], Any] | None,
    precision: Any,
    time_s: float,
    read_s: float,
) -> PairResult:
    """Read one epoch of each, from the same state of the random generators."""
    unit = "batch" if isinstance(sources[0], DataLoader) and sources[0].batch_sampler is not None else "item"
    result = PairResult(unit=unit, compared=f"each {unit} of one epoch, in order")
    with ExitStack() as stack, forked_generators():
        readers = [_Reader(source, select) for source in sources]
        for reader in readers:
            stack.callback(reader.close)
        sides = Side(readers[0].function()), Side(readers[1].function())
        comparison = Comparison(*sides, match_weights(*sides, "own"), Judge(tolerance, learns=True), precision)
        result.difference = _other_length(*sources)
        if result.difference is None:
            _compare_blocks(comparison, readers[0], result, read_s)
        if time_s and result.n_cases and not (result.difference and result.difference.kind == "exception"):
            for reader in readers:
                reader.close()
            result.costs = _measure(sources, readers[0], time_s, unit)
    return result


def _length(source: Any) -> int | None:
    try:
        return len(source)
    except TypeError:  # A stream has none, and neither has a loader of one.
        return None


def _other_length(reference: Any, candidate: Any) -> Difference | None:
    expected, found = _length(reference), _length(candidate)
    if expected is None or found is None:
        return None
    sentence = f"the candidate has a length of {found:,}, but the reference of {expected:,}"
    place = Place("output", "length")
    return None if expected == found else Difference(sentence, "shape", place, expected=expected, found=found)


def _compare_blocks(comparison: Comparison, reference: "_Reader", result: PairResult, read_s: float) -> None:
    total, start, size = Outcome(), 0, 1
    deadline, progress = time.monotonic() + read_s, Progress("check_pair")
    while not total.difference and reference.n_items == start:
        if time.monotonic() > deadline and start != reference.length:
            total.gaps.append(Gap(f"what follows those, after {read_s:g} s", "time_limit", "Pass a larger read_s."))
            break
        progress(f"{result.unit} {start:,}")
        outcome = comparison.compare(Call(start, start + size), Trial(gradients=False), in_full=False)
        renumber = partial(_renumber, unit=result.unit, start=start)
        outcome.difference = outcome.difference and outcome.difference.renumbered(renumber)
        # A note on a type holds for every item, and is given once.
        outcome.notes = [_renumber(note, result.unit, 0) for note in outcome.notes if not start]
        total.absorb(outcome)
        start += size
        if reference.n_bytes * 2 * size <= MAX_BLOCK_BYTES * reference.n_items:
            size = min(2 * size, MAX_BLOCK_ITEMS)
    result.n_cases, result.difference, result.notes = reference.n_items, total.difference, total.notes
    result.not_compared, result.is_exact = list({gap.name: gap for gap in total.gaps}.values()), total.is_exact
    if not total.has_result and not total.difference:
        result.not_compared.append(Gap("any result, since the reference is empty", "no_output"))


def _renumber(text: str, unit: str, start: int) -> str:
    """Return the text with positions that count from the epoch's start, and not from the block's."""
    return re.sub(r"\boutput\[(\d+)", lambda match: f"{unit}[{start + int(match[1])}", text)


def _measure(sources: tuple[Any, Any], reference: "_Reader", time_s: float, unit: str) -> Costs:
    """Time rounds that each start an epoch, and read as much as the reference does in a quarter of `time_s`."""
    n_items = max(int(reference.n_items * min(time_s / 4 / reference.seconds, 1)), 1)
    n_rows = reference.n_rows / reference.n_items * n_items if unit == "batch" else n_items

    def reading(source: Any) -> Side:
        return Side(lambda: deque(islice(items_of(source), n_items), maxlen=0))

    costs = measure((reading(sources[0]), reading(sources[1])), [Call()], Trial(gradients=False), time_s, vary=False)
    timed = f"the first {n_items:,} {'batches' if unit == 'batch' else 'items'}"
    return replace(costs, timed=timed, items_per_s=(n_rows / costs.seconds[0], n_rows / costs.seconds[1]))


class _Reader:
    """Reads any stretch of a source's epoch, with the same result each time. In order, nothing is read twice."""

    def __init__(self, source: Any, select: Callable[[Any], Any] | None) -> None:
        self._source, self._select = source, select or (lambda item: item)
        self._untouched = saved_state(source)
        self._own_generators = list(reachable(source, GENERATORS))
        self._states = {0: self._generator_states()}
        self._items: Iterator[Any] = iter(())
        self._position: int | None = None
        self.n_items = self.n_rows = self.n_bytes = 0
        self.seconds, self.length = 0.0, _length(source)

    def function(self) -> Callable[[int, int], list[Any]]:
        """Return a closure, since a `Side` would put a method's object back before each call."""
        return lambda start, stop: self._read(start, stop)

    def close(self) -> None:
        self._items, self._position = iter(()), None  # This ends a loader's workers.
        self._untouched.restore()

    def _read(self, start: int, stop: int) -> list[Any]:
        if self._position != start:
            self.close()
            self._restore_generators(0)
            self._items = items_of(self._source, start)
        if start:
            self._restore_generators(start)
        block, began = [], time.perf_counter()
        for item in islice(self._items, stop - start):
            block.append(map_every_leaf(kept, comparable(self._select(item))))  # A loader may reuse its buffer.
        # A stretch is read again only with other arithmetic, which must not reach the next one.
        self._position = None if stop in self._states else stop
        if stop not in self._states:
            self._states[stop] = self._generator_states()
            self._count(block, time.perf_counter() - began)
        return block

    def _count(self, block: list[Any], seconds: float) -> None:
        self.seconds += seconds
        for item in block:
            arrays = [leaf for _, leaf in leaves(item) if isinstance(leaf, Tensor | np.ndarray) and leaf.ndim]
            self.n_items += 1
            self.n_rows += len(arrays[0]) if arrays else len(item) if isinstance(item, list) else 1
            self.n_bytes += sum(array.itemsize * int(np.prod(array.shape)) for array in arrays)

    def _generator_states(self) -> tuple[dict[str, Any], Snapshot]:
        return get_random_state(), Snapshot(self._own_generators, {})

    def _restore_generators(self, position: int) -> None:
        # The sides take turns, and may share a dataset, so each has to go on from its own state.
        shared, own = self._states[position]
        set_random_state(shared)
        own.restore()
