"""Reading a stack as a part of the training loop: its phase, and the line to charge."""

import re
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from fastexp.profiling import source
from fastexp.profiling.stacks import CLOCK_FILE, HOOKS_FILE, Frame, Stack, as_stack, is_users, without_hooks

PHASES = ("data", "forward", "loss", "backward", "optimizer", "evaluation", "rest")
AFTERWARDS = "afterwards"
LOSS = re.compile(r"loss|criterion|cross_entropy", re.I)
DATA = re.compile(r"__getitems?__|collate|fetch|(get|next|load|make|sample)_(batch|data)")
EVALUATION = re.compile(r"eval|valid", re.I)
OF_OPTIMIZERS = ("/torch/optim/", "/torch/nn/utils/clip_grad.py", "/torch/amp/grad_scaler.py")
PLUMBING = re.compile(r"/(torch|numpy)/|/lib/python3[^/]*/(?!.*-packages/)|/compiled-by-ab/|^<")


def is_import(stack: Stack) -> bool:
    """Return whether a library is being imported. What a user's own module does on import is charged to its lines."""
    last = max((k for k, frame in enumerate(stack) if is_users(frame.file)), default=-1)
    return any(frame.function == "_find_and_load" for frame in stack[last + 1 :])


class Loop:
    """A script's loop, known by the stacks from which it calls the model and the backward pass."""

    def __init__(self, sites: Mapping[str, Sequence[Any]]) -> None:
        self._forward, self._backward, evaluation = (
            list(map(as_stack, sites.get(name, ()))) for name in ("forward", "backward", "evaluation")
        )
        self._training = self._forward or self._backward
        self._evaluation = [self._root(site) for site in evaluation if self._training and site not in self._training]
        self._entry = {frame for x in self._training for y in self._backward for frame in x[: _shared(x, y)]}
        """The lines that merely lead to the loop, such as `trainer.train()`."""

    def _root(self, site: Stack) -> tuple[Stack, range]:
        """Return the frame that starts an evaluation, under its callers, and the lines there that belong to it."""
        training = max(self._training, key=lambda other: _shared(site, other))
        k = min(_shared(site, training), len(site) - 1, len(training) - 1)
        if is_users(site[k].file):
            return site[: k + 1], source.block_without(site[k], training[k].line)
        # A library may log and save under the same call.
        below = [n for n in range(k, len(site) - 1) if EVALUATION.search(site[n + 1].function)]
        k = next((n for n in below if not re.search("log|save", site[n + 1].function)), k)
        return site[: k + 1], range(site[k].line, site[k].line + 1)

    def span(self, stack: Stack) -> str:
        """Return what the clock counts the sample as: data, module, evaluation, backward, optimizer or gap."""
        span = "gap"
        for file, _, function in stack:
            if (file, function) == (CLOCK_FILE, "_loading"):
                return "data"
            if (file, function) == (HOOKS_FILE, "_backward"):
                return "backward"
            if (file, function) == (HOOKS_FILE, "call") and span == "gap":
                return "evaluation" if self._is_evaluation(without_hooks(stack)) else "module"
            if (file, function) == (HOOKS_FILE, "observed"):  # An optimizer's closure.
                span = "gap"
            elif function == "wrapper" and file.endswith("/torch/optim/optimizer.py"):
                span = "optimizer"
        return span

    def phase(self, stack: Stack) -> str:
        span, stack = self.span(stack), without_hooks(stack)
        if span in ("backward", "optimizer"):
            return span
        if self._is_evaluation(stack):
            return "evaluation"
        if span == "data":
            return span
        site = max(self._training, key=lambda site: _shared(stack, site), default=())
        k = _shared(stack, site)
        if span == "module" and k == len(site) and self._forward:
            return "loss" if _is_loss(stack[k:]) else "forward"
        return self._between(stack, site, k)

    def _between(self, stack: Stack, site: Stack, k: int) -> str:
        """Return the phase of what the loop does between its calls. The stack leaves the model's at frame k."""
        if any(part in frame.file for frame in stack[k:] for part in OF_OPTIMIZERS):
            return "optimizer"
        if any(DATA.search(frame.function) for frame in stack[k + 1 :]):
            return "data"
        if site and k == len(site):  # As in `loss = criterion(model(x), y)`.
            return "loss" if self._forward and LOSS.search(source.text(site[-1])) else "forward"
        if k >= min(len(stack), len(site)) or stack[k].file != site[k].file:
            return "rest"
        if not self._forward:  # Without modules, all that feeds the backward pass is the model.
            return "forward" if stack[k].line < site[k].line else "rest"
        if stack[k].line in source.feeding(site[k]):
            return "data"
        if _is_loss(stack[k + 1 :]):
            return "loss"
        if stack[k].function == "forward":
            return "forward"
        for backward in self._backward:
            parting = _shared(site, backward)
            is_before_it = k > parting or (k == parting < len(backward) and stack[k].line <= backward[k].line)
            if stack[k].line > site[k].line and is_before_it:
                return "loss"
        return "rest"

    def _is_evaluation(self, stack: Stack) -> bool:
        for root, lines in self._evaluation:
            k = len(root) - 1
            if len(stack) > k and stack[:k] == root[:k] and stack[k].file == root[k].file and stack[k].line in lines:
                return True
        return False

    def is_outside(self, stack: Stack) -> bool:
        """Return whether the stack lies in none of the loops that train."""
        stack = without_hooks(stack)
        for site in self._backward:
            k = next((k for k, frame in enumerate(site) if source.outer_loop(frame)), None)
            if k is None:
                return False
            is_there = len(stack) > k and stack[:k] == site[:k] and stack[k].file == site[k].file
            if is_there and stack[k].line in source.outer_loop(site[k]):
                return False
        return bool(self._backward)

    def place(self, stack: Stack) -> Frame:
        """Return the user's innermost line, or if that only starts a library's loop, the library's innermost."""
        stack = without_hooks(stack) or stack
        own = next((frame for frame in reversed(stack) if is_users(frame.file)), None)
        if own and own not in self._entry:
            return own
        below = takewhile(lambda frame: frame != own, reversed(stack))
        return next((frame for frame in below if not PLUMBING.search(frame.file)), own or stack[-1])


def _shared(one: Stack, other: Stack) -> int:
    return next((k for k, (x, y) in enumerate(zip(one, other, strict=False)) if x != y), min(len(one), len(other)))


def _is_loss(frames: Stack) -> bool:
    """Return whether the innermost module, or a function below it, is named as a loss."""
    start = max((k for k, frame in enumerate(frames) if frame.function == "_call_impl"), default=0)
    return any(LOSS.search(f"{x.function} {getattr(source.owner(x), 'name', '')}") for x in frames[start:])
