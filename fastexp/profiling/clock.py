"""Timing a training loop's phases from outside it."""

import os
import time
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.utils import counters
from torch.optim import Optimizer
from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

from ..support.devices import Clock
from ..support.step_hooks import StepHooks, replace, watch_modules
from .operators import OperatorTrace
from .stacks import Stack, current_stack

WARMUP_STEPS, FEWEST_STEPS = 4, 5
"""The first step belongs to start-up, the next two are traced, and the fourth recovers from that."""
PATCHED = (
    (torch.autograd, "backward"),
    (torch.autograd, "grad"),
    (nn.Module, "__call__"),
    (Optimizer, "__init__"),
    (DataLoader, "__iter__"),
    (_BaseDataLoaderIter, "__next__"),
)


class PhaseClock(StepHooks):
    """Counts steps, and gives each moment to a span. A step ends with the first optimizer's update.

    The spans are data (a DataLoader), forward, evaluation and plain (an outermost module call, the last without
    weights), backward, optimizer, loss (what lies between forward and backward) and rest.
    """

    def __init__(self, *, ends_steps: bool = True) -> None:
        super().__init__()
        self.n_steps, self.pid = 0, os.getpid()
        self.totals: dict[str, float] = defaultdict(float)
        self.sites: dict[str, set[Stack]] = defaultdict(set)
        """The stacks from which the forward pass, the backward pass and evaluation have been called."""
        self.facts: dict[str, Any] = {}
        self.device, self._clock = torch.device("cpu"), Clock(torch.device("cpu"))
        self._marks = deque([("rest", self._clock.mark())])
        self._ends_steps, self._has_optimizer, self._leader = ends_steps, False, 0
        self._gap, self._is_loading, self._in_module = "rest", False, False
        self._has_weights: dict[int, bool] = {}
        self._trained: set[int] = set()
        self._without_gradient: tuple[set[int], set[int]] = set(), set()
        """The modules that have been called so in the step before, and in this one."""

    def install(self) -> None:
        self._originals = [getattr(owner, name) for owner, name in PATCHED]
        super().install()
        watch_modules(self._call, lambda: False, lambda: self.n_steps < 2 or bool(counters["frames"]["total"]))
        replace(torch.autograd, "grad", self._grad, traceable=True)
        replace(Optimizer, "__init__", self._new_optimizer)
        replace(DataLoader, "__iter__", self._loading)
        replace(_BaseDataLoaderIter, "__next__", self._loading)

    def uninstall(self) -> None:
        for (owner, name), original in zip(PATCHED, self._originals, strict=True):
            setattr(owner, name, original)
        for handle in self._handles:
            handle.remove()

    def on_step(self) -> None: ...

    def end_step(self) -> None:
        self.n_steps, self.pid = self.n_steps + 1, os.getpid()
        self._without_gradient = self._without_gradient[1], set()
        self.collect(wait=False)
        self.on_step()

    def restart(self) -> None:
        self._clock = Clock(self.device)
        self._marks = deque([("rest", self._clock.last_mark())])
        self.totals.clear()

    def collect(self, *, wait: bool) -> None:
        """Add the spans to `totals`, as far as the device has come."""
        self._enter(self._marks[-1][0])
        while len(self._marks) > 1 and self._clock.has_passed(self._marks[1][1], wait=wait):
            span, start = self._marks.popleft()
            self.totals[span] += self._clock.seconds(start, self._marks[0][1])

    def _enter(self, span: str) -> None:
        self._marks.append((span, self._clock.mark()))

    def _leave(self, gap: str) -> None:
        self._gap = gap
        self._enter(gap)

    def _grad(self, original: Any, outputs: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self._in_module or self._is_loading:
            return original(outputs, *args, **kwargs)
        found = []
        self._backward(lambda _: found.append(original(outputs, *args, **kwargs)), outputs)
        return found[0]

    def _new_optimizer(self, original: Any, *args: Any, **kwargs: Any) -> None:
        self._has_optimizer = True
        original(*args, **kwargs)

    def _loading(self, original: Any, loader: Any) -> Any:
        if self._is_loading or self._in_module or self.is_busy:
            return original(loader)
        if isinstance(loader, DataLoader):
            self.facts["workers"] = max(self.facts.get("workers", 0), int(loader.num_workers))
        self._is_loading = True
        self._enter("data")
        try:
            return original(loader)
        finally:
            self._is_loading = False
            self._enter(self._gap)

    def _call(self, module: nn.Module, *_: Any) -> Callable[[Any], None] | None:
        if self._is_loading or self._in_module or self.is_busy:
            return None
        span = self._span_of(module)
        self._in_module = True
        self._enter(span)

        def finish(_: Any) -> None:
            self._in_module = False
            self._leave({"forward": "loss", "evaluation": "rest"}.get(span, self._gap))

        return finish

    def _span_of(self, module: nn.Module) -> str:
        key, (before, now) = id(module), self._without_gradient
        if key not in self._has_weights:
            self._has_weights[key] = next(module.parameters(), None) is not None
        if not self._has_weights[key]:
            return "plain"
        if torch.is_grad_enabled():
            self._trained.add(key)
            if self.n_steps < WARMUP_STEPS:
                self.sites["forward"].add(current_stack())
            return "forward"
        is_first = key not in now
        now.add(key)
        if key in before and key not in self._trained:  # A teacher, or a frozen encoder.
            if self.n_steps < WARMUP_STEPS:
                self.sites["forward"].add(current_stack())
            return "forward"
        if is_first:
            self.sites["evaluation"].add(current_stack())
        return "evaluation"

    def before_backward(self, tensors: Any) -> None:
        if self.n_steps < WARMUP_STEPS:
            self.sites["backward"].add(current_stack())
            self.device = getattr(tensors if isinstance(tensors, Tensor) else tensors[0], "device", self.device)
        self._enter("backward")

    def after_backward(self) -> None:
        self._leave("rest")
        if self._ends_steps and not self._has_optimizer:
            self.end_step()

    def before_update(self, optimizer: Optimizer) -> None:
        if not self._leader:
            self._leader, kind = id(optimizer), type(optimizer)
            can_fuse = kind.__module__.startswith("torch.optim") and "fused" in optimizer.defaults
            is_sparse = any(x.grad is not None and x.grad.is_sparse for x in optimizer.param_groups[0]["params"])
            if can_fuse and not is_sparse and not optimizer.defaults["fused"]:
                self.facts["unfused"] = kind.__name__
        self._enter("optimizer")

    def after_update(self, optimizer: Optimizer) -> None:
        self._leave("rest")
        if self._ends_steps and id(optimizer) == self._leader:
            self.end_step()


class StepWindow(PhaseClock):
    """Times `n_steps` steps after the first few, or with None those of so many seconds."""

    def __init__(self, n_steps: int | None, seconds: float = 0, *, traces: bool, ends_steps: bool = True) -> None:
        super().__init__(ends_steps=ends_steps)
        self._n_wanted, self._seconds = n_steps, seconds
        self._trace = OperatorTrace() if traces else None
        self._ends: list[float] = []
        self.is_over = False

    def on_started(self) -> None: ...
    def on_window(self, busy_cores: float) -> None: ...
    def on_end(self, record: dict[str, Any]) -> None: ...

    def on_step(self) -> None:
        if self._trace:
            self._trace.n_ended = self.n_steps - 1
        if self.n_steps == 1:
            self.on_started()
            if self._trace:
                self._trace.start(self.device)
        elif self.n_steps == WARMUP_STEPS - 1:
            self.facts |= self._trace.stop() if self._trace else {}
            self._processor_s = time.process_time()
        elif self.n_steps == WARMUP_STEPS:
            self.on_window((time.process_time() - self._processor_s) / (time.time() - self._ends[-1]))
            self.restart()
        self._ends.append(time.time())
        n_timed = self.n_steps - WARMUP_STEPS
        has_lasted = n_timed >= FEWEST_STEPS and self._ends[-1] - self._ends[WARMUP_STEPS - 1] > self._seconds
        if n_timed == self._n_wanted or (self._n_wanted is None and has_lasted):
            self.finish(was_cut=True)

    def finish(self, *, was_cut: bool) -> None:
        if self.is_over:
            return
        self.is_over = True
        self.collect(wait=True)
        if self._trace and 1 <= self.n_steps < WARMUP_STEPS - 1:
            self._trace.stop()
        n_timed = max(self.n_steps - WARMUP_STEPS, 0)
        record = {"pid": self.pid, "n_timed": n_timed, "ends": self._ends, "spans": self.totals if n_timed else {}}
        record |= {"sites": {name: sorted(stacks) for name, stacks in self.sites.items()}, "was_cut": was_cut}
        if self.device.type == "cuda":
            record["peak_device_mb"] = torch.cuda.max_memory_allocated(self.device) / 2**20
        self.on_end(self.facts | record)
