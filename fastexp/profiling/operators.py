"""Two steps under torch's profiler, for what samples cannot tell: backward time by forward line, and the GPU."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch
import torch.fx.traceback
from torch._C._autograd import DeviceType, _get_sequence_nr

from .stacks import Stack, current_stack

NODE_EVENT = "autograd::engine::evaluate_function"


class OperatorTrace:
    def __init__(self) -> None:
        self._made_at: dict[int, tuple[int, Stack]] = {}
        """The traced step and the stack that made each node of the graph."""
        self.n_ended = 0
        self._waits = Counter[Stack]()
        self._undo, self._profile = ExitStack(), None

    def start(self, device: torch.device) -> None:
        if torch._C._autograd._profiler_enabled():  # A second profiler would end the script's own.
            return
        self._is_cuda, stacks = device.type == "cuda", dict[Stack, Stack]()

        def note_node() -> list[str]:
            stack = current_stack()
            self._made_at.setdefault(_get_sequence_nr() - 1, (self.n_ended, stacks.setdefault(stack, stack)))
            return []

        # Anomaly mode calls this function for each new node of the graph.
        self._undo.enter_context(patch.object(torch.fx.traceback, "format_stack", note_node))
        self._undo.enter_context(torch.autograd.set_detect_anomaly(True, check_nan=False))
        if self._is_cuda:
            self._count_waits()
        self._profile = self._undo.enter_context(
            torch.autograd.profiler.profile(use_kineto=True, use_device="cuda" if self._is_cuda else None)
        )

    def _count_waits(self) -> None:
        def show(message: Any, *_: Any) -> None:
            if "synchronizing CUDA operation" in str(message):
                self._waits[current_stack()] += 1

        self._undo.enter_context(warnings.catch_warnings(action="always"))
        warnings.showwarning = show  # type: ignore[assignment]
        self._undo.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
        torch.cuda.set_sync_debug_mode("warn")

    def stop(self) -> dict[str, Any]:
        """Return the backward pass's nanoseconds by forward stack, and on a GPU its busy time and the host's waits."""
        waits = list(self._waits.items())  # Before the profiler's own.
        self._undo.close()
        if self._profile is None:
            return {}
        events, self._profile = self._profile.kineto_results.events(), None
        nodes = {event.sequence_nr(): event for event in events if event.name().startswith(NODE_EVENT)}
        by_step = defaultdict[Stack, Counter[int]](Counter)
        for number in nodes.keys() & self._made_at.keys():
            step, stack = self._made_at[number]
            by_step[stack][step] += nodes[number].duration_ns()
        # The quicker step counts, since a pause of the process would make any line look slow.
        nanoseconds = [(stack, min(steps.values())) for stack, steps in by_step.items()]
        self._made_at.clear()
        if not self._is_cuda:
            return {"backward_by": nanoseconds}
        kernels = (
            (x.start_ns(), x.end_ns())
            for x in events
            if x.device_type() == DeviceType.CUDA and not x.is_user_annotation()
        )
        return {"backward_by": nanoseconds, "busy_s": covered(kernels) / 1e9 / max(self.n_ended, 1), "waits": waits}


def covered(spans: Iterable[tuple[int, int]]) -> int:
    """Return the length of the spans' union. Kernels on several streams overlap."""
    total = reached = 0
    for start, end in sorted(spans):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total
