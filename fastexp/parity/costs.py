"""The time and the peak memory of two modules' calls, with the backward pass where there is one."""

import time
import tracemalloc
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from fastexp.parity.calls import fresh_copy
from fastexp.parity.values import consumed
from fastexp.support.memory import MIB
from fastexp.support.trees import leaves

WARMUP_ROUNDS, MIN_ROUNDS, MAX_ROUNDS = 2, 5, 1000


@dataclass(frozen=True)
class Costs:
    """Each pair of numbers is the reference's, and then the candidate's."""

    seconds: tuple[float, float]
    """The median time of a call."""
    peak_mb: tuple[float, float]
    speedup: float
    speedup_quartiles: tuple[float, float]
    n_rounds: int

    def __str__(self) -> str:
        rows = [
            f"  {role:10}{1e3 * seconds:12.3f} ms{megabytes:12.2f} MiB"
            for role, seconds, megabytes in zip(("reference", "candidate"), self.seconds, self.peak_mb, strict=True)
        ]
        spread = "quartiles {:.2f} to {:.2f}".format(*self.speedup_quartiles)
        return "\n".join(
            [*rows, f"The candidate is {self.speedup:.2f}x as fast ({spread}, over {self.n_rounds} rounds)."]
        )


def measure(reference: nn.Module, candidate: nn.Module, cases: Sequence[tuple[Any, ...]], budget_s: float) -> Costs:
    """The sides take turns, and take turns at going first, so that a noisy machine disturbs them alike."""
    sides, rounds, deadline = (reference, candidate), list[list[float]](), 0.0
    while len(rounds) < WARMUP_ROUNDS + MIN_ROUNDS or (time.monotonic() < deadline and len(rounds) < MAX_ROUNDS):
        order = (0, 1) if len(rounds) % 2 else (1, 0)
        seconds = {k: sum(_seconds(_work(sides[k], case)) for case in cases) / len(cases) for k in order}
        rounds.append([seconds[0], seconds[1]])
        if len(rounds) == WARMUP_ROUNDS:
            deadline = time.monotonic() + budget_s
    times = np.array(rounds[WARMUP_ROUNDS:])
    low, speedup, high = np.quantile(times[:, 0] / times[:, 1], [0.25, 0.5, 0.75]).tolist()
    before, after = np.median(times, 0).tolist()
    first_mb, second_mb = (max(_peak_mb(_work(side, case)) for case in cases) for side in sides)
    return Costs((before, after), (first_mb, second_mb), speedup, (low, high), len(times))


def _work(side: nn.Module, case: tuple[Any, ...]) -> Callable[[], None]:
    """The inputs are copied now, so that this costs the call nothing."""
    arguments = fresh_copy(case)
    tensors = [leaf for _, leaf in leaves(arguments) if isinstance(leaf, Tensor)]
    sources = [tensor for tensor in (*tensors, *side.parameters()) if tensor.requires_grad]

    def work() -> None:
        with torch.enable_grad():
            output = consumed(side(*arguments))
        if sources and (outputs := [x for _, x in leaves(output) if isinstance(x, Tensor) and x.requires_grad]):
            torch.autograd.grad(outputs, sources, list(map(torch.ones_like, outputs)), allow_unused=True)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return work


def _seconds(work: Callable[[], None]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _peak_mb(work: Callable[[], None]) -> float:
    with _TensorBytes():  # Its first use imports much.
        torch.empty(0)
    was_tracing = tracemalloc.is_tracing()
    tracemalloc.start()
    try:
        with _TensorBytes() as counter:
            work()
        counter.note_peak()
    finally:
        if not was_tracing:
            tracemalloc.stop()
    return float(counter.peak / MIB)


class _TensorBytes(TorchDispatchMode):
    """The most bytes in new tensors, on any device, and in Python's and NumPy's objects at one time.

    The process's resident size would hide whatever the allocator reuses. Scratch inside one operation is not seen.
    """

    def __init__(self) -> None:
        super().__init__()
        self.peak = self._live = 0
        self._traced_before = tracemalloc.get_traced_memory()[0]
        tracemalloc.reset_peak()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.note_peak()
        output = function(*args, **kwargs or {})
        given = set(_storages((args, kwargs)))
        for address, storage in _storages(output).items():
            if address not in given:
                self._count(storage.nbytes())
                weakref.finalize(storage, self._count, -storage.nbytes())
        self.note_peak()
        return output

    def note_peak(self) -> None:
        self.peak = max(self.peak, self._live + tracemalloc.get_traced_memory()[1] - self._traced_before)
        tracemalloc.reset_peak()

    def _count(self, n_bytes: int) -> None:
        self._live += n_bytes


def _storages(tree: Any) -> dict[int, torch.UntypedStorage]:
    dense = (leaf for _, leaf in leaves(tree) if isinstance(leaf, Tensor) and leaf.layout == torch.strided)
    return {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in dense}
