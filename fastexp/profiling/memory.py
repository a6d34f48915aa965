"""From memray's files to the lines that hold the peak, and those that leak."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from fastexp.profiling import source
from fastexp.profiling.allocations import SUFFIX, Variable
from fastexp.profiling.loop import Loop, is_import
from fastexp.profiling.stacks import Frame, Stack, as_stack

LIBRARIES = "libraries"
KINDS = {"forward": "activations", "loss": "activations", "backward": "gradients", "optimizer": "optimizer state"}
MAKING_WEIGHTS = ("_apply", "from_pretrained", "load_state_dict")
LEAST_LEAK = 1 << 14
"""Bytes a step. A list of the losses as floats stays far below it."""


class Leak(NamedTuple):
    bytes_a_step: float
    kept_by: Frame | None
    graphs_kept_by: Frame | None
    allocated_by: Frame | None


def _held(file: Path, *, at_peak: bool) -> Iterator[tuple[Stack, int]]:
    from memray import AllocatorType, FileReader

    with FileReader(file) as reader:
        records = reader.get_high_watermark_allocation_records if at_peak else reader.get_leaked_allocation_records
        for record in records(merge_threads=True):
            stack = as_stack((file, line, function) for function, file, line in reversed(record.stack_trace()))
            # Mapped files are not held, and most of what libraries map is only reserved. Python's objects lie in maps.
            is_reserved = record.allocator == AllocatorType.MMAP and record.size > record.n_allocations << 20
            if stack and not is_reserved:
                yield stack, record.size


def at_peak(folder: Path, pid: int | None, loop: Loop) -> Counter[tuple[str, Frame | None]]:
    """Return the bytes by kind and line. Without a process that trains, the largest is taken."""
    found = [Counter[tuple[str, Frame | None]]()]
    for file in folder.glob(f"{pid or '*'}-0{SUFFIX}"):
        found.append(Counter())
        with suppress(OSError):  # That of a process which was killed.
            for stack, n_bytes in _held(file, at_peak=True):
                found[-1][(LIBRARIES, None) if is_import(stack) else (kind(stack, loop), loop.place(stack))] += n_bytes
    return max(found, key=Counter.total)


def kind(stack: Stack, loop: Loop) -> str:
    span = loop.span(stack)
    if span in ("module", "evaluation"):
        return "activations"
    if span in KINDS:
        return KINDS[span]
    if any("/torch/optim/" in frame.file for frame in stack):
        return KINDS["optimizer"]
    if any(x.function in MAKING_WEIGHTS or (x.function == "__init__" and source.is_in_module_class(x)) for x in stack):
        return "weights"
    return "arrays" if loop.is_outside(stack) else KINDS.get(loop.phase(stack), "arrays")


def leak(folder: Path, pid: int, loop: Loop, n_steps: int, growing: Iterable[Sequence[Any]]) -> Leak | None:
    """Compare what outlives a stretch of `n_steps` with what outlives one three times as long."""
    short, long = (folder / f"{pid}-{k}{SUFFIX}" for k in (1, 2))
    if not long.exists():
        return None
    held = Counter[Frame](), Counter[Frame]()
    for file, counter in zip((short, long), held, strict=True):
        for stack, n_bytes in _held(file, at_peak=False):
            counter[loop.place(stack)] += n_bytes
    # What only the long stretch saw, such as a first evaluation, or a cache that has grown once, is no leak.
    steady = Counter(
        {x: min((held[1][x] - n) / 2, 2 * n) / n_steps for x, n in held[0].items() if held[1][x] > 1.05 * n}
    )
    variables = sorted((Variable(*fields) for fields in growing), key=lambda variable: -variable.item_bytes)
    keepers = [(x, line) for x in variables for file in x.files for line in source.adding_to(x.name, file)[-1:]]
    of_graphs = next((line for x, line in keepers if x.has_graph), None)
    if steady.total() < LEAST_LEAK and not of_graphs:
        return None
    # A graph's size is not known, so it is blamed unless arrays explain a good part of the growth.
    least = steady.total() / 4 if of_graphs else 0
    kept_by = next((line for x, line in keepers if x.item_bytes > least), of_graphs)
    return Leak(steady.total(), kept_by, of_graphs, max(steady, key=steady.__getitem__, default=None))
