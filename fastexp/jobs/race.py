"""Timing two runs of a sweep against each other.

In each round, both get a fresh process, and take a few steps in turns while the other is paused. Taking turns removes
the machine's drift. Each process keeps a bias of its own, so the interval is over the rounds.
"""

import gc
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib import import_module
from itertools import count
from multiprocessing.connection import Connection, Listener
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import psutil
from hydra.utils import get_object

from fastexp.jobs.processes import POLL_S, started
from fastexp.runs.comparison import Race
from fastexp.runs.folder import RunFolder
from fastexp.runs.reading import Run
from fastexp.runs.verdicts import differing_parts
from fastexp.support.config_keys import named_targets
from fastexp.support.memory import available_mb
from fastexp.support.timing import CONFIDENCE, Speedup, turn_order

FEWEST_ROUNDS, MOST_ROUNDS = 4, 16
TURN_S, ROUND_S = 0.03, 1.5
"""A turn's timed steps take about this long, or longer. A round has as many turns as fit in the second."""
FEWEST_TURNS, MOST_TURNS = 4, 8
WARMUP_STEPS = 3
SLOW_STEP_S = 0.05
"""A turn's first step is not timed, since its caches are cold, unless a step takes longer than this."""
MARGIN, MARGIN_OF_GAIN = 0.06, 0.15
"""A race goes on until its interval is within ±6%, or within 15% of the gain."""
SURE = 0.995
"""A difference that is not clear at this confidence is tested in more rounds, so that few claims are false."""
MOST_MEMORY = 0.8


class RaceFailed(Exception):
    """A side could not be timed. The message says why."""


class Pace(NamedTuple):
    """The steps that each side takes in a round."""

    n_warmup: int
    n_turns: int
    n_cold: int
    n_timed: int

    @classmethod
    def of(cls, runs: Sequence[Run]) -> "Pace":
        fast_s, slow_s = sorted(map(_step_s, runs))
        workers = max(run.config["trainer"]["workers"] for run in runs)
        n_cold = int(fast_s < SLOW_STEP_S)
        burst = max(workers, 1)  # Starved workers deliver their batches together.
        n_timed = burst * math.ceil(max(TURN_S / math.sqrt(fast_s * slow_s), 1 + n_cold) / burst)
        n_turns = min(max(2 * int(ROUND_S / (2 * n_timed * slow_s)), FEWEST_TURNS), MOST_TURNS)
        # The warm-up also uses up what the workers read ahead during the slow first step.
        pace = cls(WARMUP_STEPS + 2 * workers, n_turns, n_cold, n_timed)
        if any(part.startswith("dataset") for part in differing_parts(*runs)):
            return pace.within(min(run.n_steps for run in runs))
        return pace

    def within(self, n_steps: int) -> "Pace":
        """Return a pace that repeats no batch of a short run, since a dataset with a cache would gain by that."""
        n_left = max(n_steps - self.n_warmup, 1)
        n_timed = min(self.n_timed, max(n_left // 2 - self.n_cold, 1))
        return self._replace(n_turns=min(self.n_turns, max(n_left // (self.n_cold + n_timed), 1)), n_timed=n_timed)

    @property
    def n_steps(self) -> int:
        return self.n_warmup + self.n_turns * (self.n_cold + self.n_timed)


def race(baseline: Run, candidate: Run) -> Race:
    """Time the two runs' steps, within the candidate's `compare.budget_s`."""
    runs, budget_s = (baseline, candidate), candidate.config["compare"]["budget_s"]
    pace = Pace.of(runs)
    least_s = 2 * pace.n_steps * sum(map(_step_s, runs))
    if least_s > budget_s:
        return Race(
            [], True, f"A race would take at least {math.ceil(least_s):,} s. Raise compare.budget_s to run one."
        )
    if sum(run.footprint.peaks_mb.get("host", 0) for run in runs) < MOST_MEMORY * available_mb():
        with suppress(RaceFailed):  # They may not both fit on the GPU, or need the same lock or port.
            return Race(_rounds(lambda number: _together(runs, pace, number), budget_s), True)
    try:
        return Race(_rounds(lambda number: _one_at_a_time(runs, pace, number), budget_s), False)
    except RaceFailed as error:
        return Race([], False, f"The race failed: {error}")


def _step_s(run: Run) -> float:
    return run.step_s or float(run.curves.time_s.sum(1).min())  # A run of one step has only its warm-up.


def _rounds(time_round: Callable[[int], list[float]], budget_s: float) -> list[list[float]]:
    times, began = [time_round(0)], time.monotonic()
    for number in range(1, MOST_ROUNDS):
        times.append(time_round(number))
        round_s = (time.monotonic() - began) / number
        if round_s * (number + 2) > budget_s or (len(times) >= FEWEST_ROUNDS and is_settled(times)):
            break
    return times


def is_settled(times: Sequence[Sequence[float]]) -> bool:
    """Return whether the interval is narrow enough, and either contains 1 or is far from it."""
    speedup, sure = (Speedup.of(times, "pairs of processes", confidence) for confidence in (CONFIDENCE, SURE))
    margin, gain = math.log(speedup.high / speedup.median), abs(math.log(speedup.median))
    return margin <= max(MARGIN, MARGIN_OF_GAIN * gain) and (speedup.allows(1) or not sure.allows(1))


def _together(runs: Sequence[Run], pace: Pace, number: int) -> list[float]:
    """Return each side's seconds a step in that round."""
    with _racing([runs[k] for k in turn_order(number)], pace, number) as racers:
        times = _take_turns(racers, pace)
    return [times[k] for k in turn_order(number)]


def _one_at_a_time(runs: Sequence[Run], pace: Pace, number: int) -> list[float]:
    times = [0.0, 0.0]
    for k in turn_order(number):
        with _racing([runs[k]], pace, number) as racers:
            (times[k],) = _take_turns(racers, pace)
    return times


def _take_turns(racers: Sequence["Racer"], pace: Pace) -> list[float]:
    """Return each racer's mean seconds a step, over the turns in which none compiled."""
    kept: list[list[float]] = []
    for turn in count():
        times = {k: racers[k].step_s(pace.n_cold, pace.n_timed) for k in turn_order(turn) if k < len(racers)}
        if None not in times.values():
            kept.append([times[k] or 0 for k in sorted(times)])
        if len(kept) == pace.n_turns:
            break
        if turn >= 4 * pace.n_turns:
            raise RaceFailed("torch.compile compiled in most steps.")
    return [statistics.fmean(side) for side in zip(*kept, strict=True)]


@contextmanager
def _racing(runs: Sequence[Run], pace: Pace, number: int) -> Iterator[list["Racer"]]:
    """Yield warm racers. Each round goes on in the batches where the one before it ended."""
    with ExitStack() as stack:
        racers = [stack.enter_context(Racer(run)) for run in runs]  # They set up side by side.
        for racer in racers:
            racer.connect(first_batch=number * pace.n_steps % max(runs[0].n_steps - pace.n_steps + 1, 1))
        for racer in racers:
            racer.step_s(pace.n_warmup - 1, 1)
        yield racers


def _preload(targets: Sequence[str], uses_numba: bool) -> None:
    """Import fastexp's own parts in the fork server, once for all rounds. Other code may not be safe to fork."""
    for target in targets:
        if target.startswith("fastexp."):
            with suppress(ImportError):  # The racer then says why.
                get_object(target)
    if uses_numba:
        import_module("numba.core.registry").cpu_target.target_context.refresh()
    gc.freeze()


def address_file(folder: RunFolder) -> Path:
    return folder.path / "address"


def ready_file(folder: RunFolder, rank: int) -> Path:
    return folder.path / f"ready-{rank}"


class Racer(ExitStack):
    """Fresh processes that take a run's steps on request. `rehearsal.take_turns` is the other end."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self._run, self._n_ranks = run, run.config["trainer"]["ranks"]
        self._ranks: list[Connection] = []
        self._is_warm = False
        self._processes: list[psutil.Process] = []
        """The ranks, and what they have started, such as loader workers."""

    def __enter__(self) -> "Racer":
        self._folder = RunFolder(Path(self.enter_context(TemporaryDirectory(prefix="fastexp-"))))
        self._folder.write_config(self._run.folder.read_saved_config())
        self._folder.mark_created(command="train", overrides=[], hardware={}, in_sweep=True, data=self._run.data)
        self._listener = self.enter_context(Listener(backlog=self._n_ranks))
        address_file(self._folder).write_text(str(self._listener.address))
        preload = partial(_preload, named_targets(self._run.config), "numba" in self._run.result.get("libraries", {}))
        self._workers = self.enter_context(started("race", self._folder, self._n_ranks, preload))
        self.callback(self._each, psutil.Process.kill)
        return self

    def connect(self, first_batch: int) -> None:
        while not all(ready_file(self._folder, rank).exists() for rank in range(self._n_ranks)):
            if any(worker.poll() is not None for worker in self._workers):
                raise self._failure()
            time.sleep(POLL_S)
        self._ranks = [self.enter_context(self._listener.accept()) for _ in range(self._n_ranks)]
        for pid, device in self._ask(first_batch):
            self._processes.append(psutil.Process(pid))
            if device != self._run.result.get("device", device):
                raise RaceFailed(f"the runs trained on {self._run.result['device']}, and this is {device}.")

    def step_s(self, n_cold: int, n_timed: int) -> float | None:
        """Take a turn, and return its seconds a step, or None if a step compiled."""
        self._each(psutil.Process.resume)
        times = self._ask((n_cold, n_timed))
        if not self._is_warm:  # Its loader workers have now started.
            self._processes += [child for rank in self._processes for child in rank.children(recursive=True)]
            self._is_warm = True
        self._each(psutil.Process.suspend)  # Or its loader workers would read ahead, and hide a slow loader.
        return None if None in times else max(times)

    def _ask(self, request: object) -> list[Any]:
        try:
            for rank in self._ranks:
                rank.send(request)
            return [rank.recv() for rank in self._ranks]
        except (EOFError, ConnectionError) as error:
            raise self._failure() from error

    def _each(self, action: Callable[[psutil.Process], object]) -> None:
        for process in self._processes:
            with suppress(psutil.NoSuchProcess):
                action(process)

    def _failure(self) -> RaceFailed:
        return RaceFailed(self._folder.read_result()["error"] or "a process was killed, perhaps for lack of memory.")
