"""From the clock's spans and py-spy's samples to seconds by phase and by line."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fastexp.profiling.loop import AFTERWARDS, Loop, is_import
from fastexp.profiling.sampler import Samples
from fastexp.profiling.stacks import CLOCK_FILE, Frame, Stack, as_stack, is_users

Charges = dict[tuple[str, Frame | None], float]
"""Seconds, by phase and line. None stands for time without a line."""
GROUPS = {"forward": "module", "plain": "module", "loss": "gap", "rest": "gap"}
"""Where samples cannot tell the clock's spans apart."""
STARTUP, IMPORTS, FIRST_STEP = "start-up", "imports", "first step"


def phases_by_clock(spans: Mapping[str, float]) -> dict[str, float]:
    phases: dict[str, float] = defaultdict(float)
    for span, seconds in spans.items():
        phases["loss" if span == "plain" else span] += seconds
    return phases


def in_steps(record: Mapping[str, Any], samples: Samples) -> Charges:
    """The clock says how long each kind of span took, and the samples how to divide that."""
    loop, by_group = Loop(record["sites"]), defaultdict[str, dict[Stack, int]](dict)
    for stack, count in samples.get(record["pid"], {}).items():
        if not _is_ours(stack):
            by_group[loop.span(stack)][stack] = count
    charges: Charges = defaultdict(float)
    workers = _workers_lines(samples, loop)
    backward = [(loop.place(as_stack(stack)), ns) for stack, ns in record.get("backward_by", ()) if stack]
    for span, seconds in record["spans"].items():
        stacks = by_group[GROUPS.get(span, span)]
        if span == "backward" and any(ns for _, ns in backward):
            for place, share in _shares(backward):
                charges[span, place] += share * seconds
            continue
        if not stacks:
            charges["loss" if span == "plain" else span, None] += seconds
        for stack, share in _shares(list(stacks.items())):
            phase = AFTERWARDS if not record["was_cut"] and loop.is_outside(stack) else loop.phase(stack)
            for place, part in _places(stack, loop, workers):
                charges[phase, place] += part * share * seconds
    return charges


def loading_share(record: Mapping[str, Any], samples: Samples) -> float:
    """Return the share of the time that more loader workers could take over. They take no sampler's."""
    stacks = samples.get(record.get("pid", 0), Counter())
    n_loading = sum(n for stack, n in stacks.items() if _waits_for_workers(stack) or _fetches(stack))
    return n_loading / max(stacks.total(), 1)


def in_startup(seconds: float, pid: int | None, sites: Mapping[str, Any], samples: Samples) -> Charges:
    """Without a process that trains, the one that ran most of the user's code is taken."""

    def own_samples(pid: int) -> int:
        return sum(
            n for stack, n in samples[pid].items() if not _is_worker(stack) and any(is_users(x.file) for x in stack)
        )

    stacks = samples.get(pid or max(samples, key=own_samples, default=0), Counter())
    loop, charges = Loop(sites), defaultdict[tuple[str, Frame | None], float](float)
    workers = _workers_lines(samples, loop)
    for stack, share in _shares([(stack, n) for stack, n in stacks.items() if not _is_ours(stack)]):
        if is_import(stack):
            charges[IMPORTS, None] += share * seconds
        elif sites and not loop.is_outside(stack) and loop.phase(stack) in ("forward", "loss", "backward", "optimizer"):
            charges[FIRST_STEP, None] += share * seconds
        else:
            for place, part in _places(stack, loop, workers):
                charges[STARTUP, place] += part * share * seconds
    return charges


def _places(stack: Stack, loop: Loop, workers: Sequence[tuple[Frame | None, float]]) -> list[tuple[Frame, float]]:
    """Return the lines to charge, with their shares. A wait for loader workers goes to what those were doing."""
    own = loop.place(stack)
    return [(line or own, share) for line, share in workers] if workers and _waits_for_workers(stack) else [(own, 1)]


def _workers_lines(samples: Samples, loop: Loop) -> list[tuple[Frame | None, float]]:
    """Return the shares of the workers' busy time. None is their own start, which takes long if they are spawned."""
    busy = Counter[Frame | None]()
    for stack, count in (item for stacks in samples.values() for item in stacks.items()):
        starts = [k for k, frame in enumerate(stack) if frame.function == "_worker_loop"]
        if starts and _fetches(stack[starts[-1] :]):
            busy[loop.place(stack[starts[-1] :])] += count
        elif not starts and is_import(stack) and any(frame.function == "spawn_main" for frame in stack):
            busy[None] += count
    return list(_shares(list(busy.items())))


def _shares(weighted: list[tuple[Any, Any]]) -> Iterator[tuple[Any, float]]:
    total = sum(weight for _, weight in weighted)
    return ((item, weight / total) for item, weight in weighted)


def _is_worker(stack: Stack) -> bool:
    return any(frame.function == "_worker_loop" for frame in stack)


def _fetches(stack: Stack) -> bool:
    return any(frame.file.endswith("_utils/fetch.py") for frame in stack)


def _waits_for_workers(stack: Stack) -> bool:
    return any(frame.function == "_try_get_data" and frame.file.endswith("dataloader.py") for frame in stack)


def _is_ours(stack: Stack) -> bool:
    """Return whether the process is waiting for the command, outside the time that is measured."""
    return any(frame.file == CLOCK_FILE and frame.function in ("on_step", "finish") for frame in stack)
