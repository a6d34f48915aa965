"""The time and the peak memory of two sides' calls, with the backward pass where there is one."""

import cProfile
import math
import os
import re
import sys
import sysconfig
import time
import tracemalloc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

from fastexp.parity.sides import Call, Side, detached, fresh_copy, named_inputs, needs_gradient
from fastexp.parity.traces import Trial, backward_pass, quietly, slightly_changed, variable_inputs
from fastexp.parity.values import consumed
from fastexp.support.devices import Clock, synchronize
from fastexp.support.memory import MIB
from fastexp.support.rendering import TextTable
from fastexp.support.timing import Speedup, turn_order
from fastexp.support.trees import leaves

ROLES = ("reference", "candidate")
WARMUP_ROUNDS, MIN_ROUNDS, MAX_ROUNDS = 2, 6, 1000
MOST_BLOCKS = 10
"""The noise of neighbouring rounds is correlated, so the interval is over blocks of them."""
SHORTEST_S = 1e-7
"""Two events with no work between them may show no time."""
SLOW_ROUND_S, PROGRESS_EVERY_S = 0.5, 10.0
OWN_ALLOCATORS = re.compile(r"\b_?(polars|pyarrow|duckdb|PIL|jax|tensorflow|onnxruntime|faiss|tokenizers)\b")
OTHER_PROCESSES = re.compile(r"multiprocessing.popen|subprocess\.py")


@dataclass(frozen=True)
class Costs:
    """Measured time and memory. `seconds` and `peak_mb` are (reference, candidate)."""

    seconds: tuple[float, float]
    """The median time of a call."""
    peak_mb: tuple[float, float]
    """In MiB, on the GPU if the inputs or weights are on one. NaN if it could not be measured."""
    speedup: float
    speedup_interval: tuple[float, float]
    """A 95% confidence interval, over blocks of rounds."""
    n_rounds: int
    timed: str = ""
    """What was timed, such as "cases 1 to 8"."""
    items_per_s: tuple[float, float] | None = None
    """For datasets and loaders."""
    unseen: tuple[str, ...] = ()
    """The libraries or processes whose memory could not be seen."""

    def table(self) -> TextTable:
        times = [f"{x:,.0f} items/s" for x in self.items_per_s] if self.items_per_s else map(time_text, self.seconds)
        sides = zip(ROLES, times, map(memory_text, self.peak_mb), strict=True)
        return TextTable(["", "speed" if self.items_per_s else "time", "peak memory"], list(sides))

    def figures(self) -> str:
        return self.table().as_text(with_headers=False)

    def summary(self) -> str:
        spread = "95% interval {:.2f} to {:.2f}".format(*self.speedup_interval)
        rounds = f"{self.n_rounds} rounds of {self.timed}" if self.timed else f"{self.n_rounds} rounds"
        unseen = f" The memory of {' and '.join(self.unseen)} cannot be seen." if self.unseen else ""
        return f"The candidate is {self.speedup:.2f}x as fast ({spread}, over {rounds}).{unseen}"

    def __str__(self) -> str:
        return f"{self.figures()}\n{self.summary()}"


class Progress:
    """Says on standard error what a long check is doing. A short one prints nothing."""

    def __init__(self, check: str) -> None:
        self._check = check
        self._began = self._shown = time.monotonic()

    def __call__(self, doing: str) -> None:
        if (now := time.monotonic()) - self._shown > PROGRESS_EVERY_S:
            self._shown = now
            print(f"{self._check}, after {now - self._began:.0f} s: {doing}", file=sys.stderr, flush=True)


def time_text(seconds: float) -> str:
    return f"{1e3 * seconds:,.3f} ms"


def memory_text(peak_mb: float) -> str:
    if math.isnan(peak_mb):
        return "memory not measured"
    return f"{peak_mb:,.2f} MiB" if peak_mb >= 0.1 else f"{1024 * peak_mb:.1f} KiB"


def case_numbers(n_cases: int) -> str:
    return "case 1" if n_cases == 1 else f"cases 1 to {n_cases}"


def measure(sides: tuple[Side, Side], calls: Sequence[Call], trial: Trial, budget_s: float, *, vary: bool) -> Costs:
    """Time the sides alternately, swapping which goes first, so that machine noise affects both equally.

    Args:
        vary: Whether to perturb the inputs in each round, so that caching a result gains nothing.
    """
    variable = [variable_inputs(call, trial) if vary else [] for call in calls]
    rounds: list[list[float]] = []
    deadline, n_warmups = time.monotonic() + budget_s, WARMUP_ROUNDS
    with quietly():
        while len(rounds) < n_warmups + MIN_ROUNDS or (time.monotonic() < deadline and len(rounds) < MAX_ROUNDS):
            seconds = [0.0, 0.0]
            for call, paths in zip(calls, variable, strict=True):
                varied = slightly_changed(call, paths, seed=len(rounds))
                for k in turn_order(len(rounds)):
                    seconds[k] += _seconds(_Work(sides[k], varied, trial)) / len(calls)
            rounds.append(seconds)
            if len(rounds) == 1 and sum(seconds) > SLOW_ROUND_S:
                n_warmups = 0  # The check has warmed it up, and the median is robust.
        peaks = [
            [_peak_mb(_Work(side, slightly_changed(call, paths, seed=-1 - len(rounds)), trial)) for side in sides]
            for call, paths in zip(calls, variable, strict=True)
        ]
        unseen = [
            _unseen_memory(_Work(side, slightly_changed(calls[0], variable[0], seed=-1), trial)) for side in sides
        ]
    times = np.array(rounds[n_warmups:])
    blocks = np.array_split(times, min(len(times), MOST_BLOCKS))
    speedup = Speedup.of([np.median(block, 0).tolist() for block in blocks], "blocks of calls")
    before, after = np.median(times, 0).tolist()
    before_mb, after_mb = np.where(list(map(bool, unseen)), math.nan, np.max(peaks, 0)).tolist()
    return Costs(
        (before, after),
        (before_mb, after_mb),
        speedup.median,
        (speedup.low, speedup.high),
        len(times),
        timed=case_numbers(len(calls)),
        unseen=tuple(sorted(unseen[0] | unseen[1])),
    )


class _Work:
    """One call to measure. Its inputs are copied beforehand, outside the measurement."""

    def __init__(self, side: Side, call: Call, trial: Trial) -> None:
        side.state.restore_for_a_call()
        getattr(side.function, "cache_clear", lambda: None)()  # Clears a functools.cache.
        self._function, self._trial = side.function, trial
        given = detached(call, gradients=trial.gradients)
        self._call = fresh_copy(given)
        tensors = [x for x in (*named_inputs(given).values(), *side.parameters().values()) if isinstance(x, Tensor)]
        self._sources = [
            tensor for tensor in tensors if tensor.requires_grad and trial.gradients and trial.backward != "none"
        ]
        self._is_reentrant = side.is_reentrant
        self.devices = {tensor.device for tensor in tensors if tensor.device.type not in ("cpu", "meta")}
        self.synchronize()  # Or the copies, and the other side's work, would hide this side's time on the host.

    def __call__(self) -> Any:
        with torch.inference_mode() if self._trial.inference_mode else torch.set_grad_enabled(self._trial.gradients):
            output = consumed(self._function(*self._call.args, **self._call.kwargs))
        if self._sources and (outputs := [leaf for _, leaf in leaves(output) if needs_gradient(leaf)]):
            upstreams = list(map(torch.ones_like, outputs))
            backward_pass(outputs, self._sources, upstreams, is_reentrant=self._is_reentrant)
        return output

    def synchronize(self) -> None:
        for device in self.devices:
            synchronize(device)
        if not self.devices and torch.cuda.is_initialized():  # A side may move its inputs to the GPU itself.
            torch.cuda.synchronize()


def _seconds(work: _Work) -> float:
    is_on_one_gpu = len(work.devices) == 1
    clock = Clock(next(iter(work.devices)) if is_on_one_gpu else torch.device("cpu"))
    start = clock.mark()
    work()
    if not is_on_one_gpu:
        work.synchronize()
    return max(clock.seconds(start, clock.last_mark()), SHORTEST_S)


def _unseen_memory(work: _Work) -> set[str]:
    """Return what the call runs whose memory neither torch nor Python counts."""
    if work.devices or sys.getprofile():  # A second profiler would stop the caller's.
        return set()
    profile = cProfile.Profile()
    output = profile.runcall(work)
    places = [getattr(entry.code, "co_filename", str(entry.code)) for entry in profile.getstats()]
    # Only installed code counts, since the user's own folders could have any name.
    places = [place.rpartition("-packages")[2] for place in places if "-packages" in place or _is_pythons(place)]
    text = " ".join([*places, *{type(leaf).__module__ for _, leaf in leaves(output)}])
    return {*OWN_ALLOCATORS.findall(text), *(["other processes"] if OTHER_PROCESSES.search(text) else [])}


def _is_pythons(place: str) -> bool:
    return place.startswith(("<", sysconfig.get_path("stdlib")))


def _peak_mb(work: _Work) -> float:
    """Measure a call's peak memory. A dispatch mode would make compiled code run eagerly, so none is used."""
    if gpus := [device for device in work.devices if device.type == "cuda"]:
        before = sum(map(torch.cuda.memory_allocated, gpus))
        for gpu in gpus:
            torch.cuda.reset_peak_memory_stats(gpu)
        work()
        return (sum(map(torch.cuda.max_memory_allocated, gpus)) - before) / MIB
    if work.devices or torch._C._autograd._profiler_enabled():  # A second profiler would empty the caller's.
        return math.nan
    with (
        patch.dict(os.environ, {"KINETO_LOG_LEVEL": "6"} | dict(os.environ)),  # Or it prints at each start and stop.
        torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile,
        _python_peak() as peak,
    ):
        work()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    in_torch = max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"), default=0)
    return float(max(in_torch, 0) + peak[0]) / MIB


@contextmanager
def _python_peak() -> Iterator[list[int]]:
    """Yield the most bytes that the block held in new Python objects and NumPy arrays, once it has ended."""
    was_tracing, peak = tracemalloc.is_tracing(), list[int]()
    tracemalloc.start()
    try:
        tracemalloc.reset_peak()
        before = tracemalloc.get_traced_memory()[0]
        yield peak
        peak.append(tracemalloc.get_traced_memory()[1] - before)
    finally:
        if not was_tracing:
            tracemalloc.stop()
