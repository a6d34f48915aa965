"""The time and the peak memory of two sides' calls, with the backward pass where there is one."""

import math
import os
import time
import tracemalloc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from fastexp.parity.running.calls import Call, detached, fresh_copy, named_inputs, needs_gradient
from fastexp.parity.running.sides import Side
from fastexp.parity.running.traces import Trial, backward_pass, quietly
from fastexp.parity.running.variations import slightly_changed, variable_inputs
from fastexp.parity.values import consumed
from fastexp.support.memory import MIB
from fastexp.support.trees import leaves

WARMUP_ROUNDS, MIN_ROUNDS, MAX_ROUNDS = 2, 5, 1000


@dataclass(frozen=True)
class Costs:
    """Measured time and memory. `seconds` and `peak_mb` are (reference, candidate)."""

    seconds: tuple[float, float]
    """The median time of a call."""
    peak_mb: tuple[float, float]
    """In MiB, on the GPU if the inputs or weights are on one. NaN if it could not be measured."""
    speedup: float
    speedup_quartiles: tuple[float, float]
    n_rounds: int

    def table(self) -> str:
        rows = zip(("reference", "candidate"), self.seconds, self.peak_mb, strict=True)
        return "\n".join(
            f"  {role:10}{1e3 * seconds:12.3f} ms"
            + ("    memory not measured" if math.isnan(mb) else f"{mb:12.2f} MiB")
            for role, seconds, mb in rows
        )

    def __str__(self) -> str:
        spread = "quartiles {:.2f} to {:.2f}".format(*self.speedup_quartiles)
        return f"{self.table()}\nThe candidate is {self.speedup:.2f}x as fast ({spread}, over {self.n_rounds} rounds)."


def measure(sides: tuple[Side, Side], calls: Sequence[Call], trial: Trial, budget_s: float, *, vary: bool) -> Costs:
    """Time the sides alternately, swapping which goes first, so that machine noise affects both equally.

    Args:
        vary: Whether to perturb the inputs in each round, so that caching a result gains nothing.
    """
    variable = [variable_inputs(call) if vary else [] for call in calls]
    rounds: list[list[float]] = []
    deadline = time.monotonic() + budget_s
    with quietly():
        while len(rounds) < WARMUP_ROUNDS + MIN_ROUNDS or (time.monotonic() < deadline and len(rounds) < MAX_ROUNDS):
            seconds = [0.0, 0.0]
            for call, paths in zip(calls, variable, strict=True):
                varied = slightly_changed(call, paths, seed=len(rounds))
                for k in (0, 1) if len(rounds) % 2 else (1, 0):
                    seconds[k] += _seconds(_Work(sides[k], varied, trial)) / len(calls)
            rounds.append(seconds)
        peaks = [
            [_peak_mb(_Work(side, slightly_changed(call, paths, seed=-1 - len(rounds)), trial)) for side in sides]
            for call, paths in zip(calls, variable, strict=True)
        ]
    times = np.array(rounds[WARMUP_ROUNDS:])
    low, speedup, high = np.quantile(times[:, 0] / times[:, 1], [0.25, 0.5, 0.75]).tolist()
    (before, after), (before_mb, after_mb) = np.median(times, 0).tolist(), np.max(peaks, 0).tolist()
    return Costs((before, after), (before_mb, after_mb), speedup, (low, high), len(times))


class _Work:
    """One call to measure. Its inputs are copied beforehand, outside the measurement."""

    def __init__(self, side: Side, call: Call, trial: Trial) -> None:
        side.state.restore_for_a_call()
        getattr(side.function, "cache_clear", lambda: None)()  # Clears a functools.cache.
        self._function, self._trial = side.function, trial
        given = detached(call, gradients=trial.gradients)
        self._call = fresh_copy(given)
        tensors = [x for x in (*named_inputs(given).values(), *side.parameters().values()) if isinstance(x, Tensor)]
        self._sources = [tensor for tensor in tensors if tensor.requires_grad and trial.gradients]
        self._is_reentrant = side.is_reentrant
        self.devices = {tensor.device for tensor in tensors if tensor.device.type not in ("cpu", "meta")}
        self.synchronize()

    def __call__(self) -> None:
        with torch.inference_mode() if self._trial.inference_mode else torch.set_grad_enabled(self._trial.gradients):
            output = consumed(self._function(*self._call.args, **self._call.kwargs))
        if self._sources and (outputs := [leaf for _, leaf in leaves(output) if needs_gradient(leaf)]):
            upstreams = list(map(torch.ones_like, outputs))
            backward_pass(outputs, self._sources, upstreams, is_reentrant=self._is_reentrant)
        self.synchronize()

    def synchronize(self) -> None:
        for device in self.devices:
            torch.accelerator.synchronize(device)
        if torch.cuda.is_initialized():  # A side may move its inputs to the GPU itself.
            torch.cuda.synchronize()


def _seconds(work: Callable[[], None]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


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
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or it prints a line at each start and stop.
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile, _python_peak() as peak:
        work()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    in_torch = max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"), default=0)
    return float(max(in_torch, 0) + peak[0]) / MIB


@contextmanager
def _python_peak() -> Iterator[list[int]]:
    """The most bytes that the block held in new Python objects and NumPy arrays, once it has ended."""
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
