"""One optimizer step: forward and backward for each micro-batch, then the norm, the learning rate and the update.

torch's own clipping refuses sparse gradients, and its GradScaler would make the host wait for the GPU a second time.
"""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fastexp.config.schema import Config
from fastexp.engine.average import MovingAverage
from fastexp.engine.build import Parts
from fastexp.engine.checked import Checks
from fastexp.engine.data import DeviceBatch, GlobalBatch, MicroBatch, Partition, Purpose, seed_generators
from fastexp.engine.device import Device, read_scalars
from fastexp.engine.distributed import GradientSum, Ranks, joining_rows
from fastexp.engine.schedule import Schedule
from fastexp.engine.stopwatch import Stopwatch, time_loss
from fastexp.kernels.tensors import is_table_gradient, merged, own_part, totals_among_zeros
from fastexp.protocols import SKIPPED, StepOutput
from fastexp.support.errors import InputError

FIRST_SCALE, STEPS_TO_DOUBLE = 2.0**16, 2000

Numbers = dict[str | None, Tensor | float]
"""The task's statistics by name, and the loss under None."""


@dataclass
class Stepper:
    config: Config
    parts: Parts
    device: Device
    ranks: Ranks
    checks: Checks | None
    watch: Stopwatch
    vote: Callable[[], Mapping[str, bool]]
    """What this rank would do after the step. Each has its own clock and signals, and all must decide alike."""

    def __post_init__(self) -> None:
        task, ranks = self.parts.task, self.ranks
        self.partition = Partition(ranks.rank, ranks.count, self.config.trainer.accumulate, task.couples_rows)
        self.loss_scale = LossScale() if self.device.precision == "float16" else None
        self._parameters = list(task.parameters())
        self._sum: Any = GradientSum(self._parameters, ranks, is_checked=bool(self.checks)) if ranks.count > 1 else None
        self._next_counts: Mapping[str, float] = {}
        self._votes: Mapping[str, float] = {}
        self._needs_closure = list(map(_needs_closure, self.parts.optimizers))
        if self.loss_scale and any(self._needs_closure):
            raise InputError("An optimizer that needs a closure cannot scale its loss. Use trainer.precision=bfloat16.")
        parts, decay = self.parts, self.config.trainer.ema
        self.schedule = Schedule(
            self.config.schedule, parts.optimizers, parts.total_steps, len(parts.sampler), task.monitor
        )
        self.average = MovingAverage(task, decay) if decay else None
        self._loss = task.get_submodule("loss")
        if not self.parts.components["loss"].is_checked:
            time_loss(self._loss, self.watch)

    def __call__(self, batch: DeviceBatch, prefetch: Callable[[], DeviceBatch | None]) -> dict[str, Any]:
        """Take the step, and return what is logged of it."""
        step, counts, phase = batch.whole.step, batch.counts, self.watch.phase
        scale = self.loss_scale.value if self.loss_scale else 1.0
        if self.checks:
            self.checks.check_data(batch.whole)
        if self._sum:
            with phase("data"):
                counts = self._next_counts or self.ranks.totals(counts)

        def backpropagate() -> Numbers:
            numbers = self._backpropagate(batch, counts, scale)
            return self._sum_over_ranks(self._sum, numbers, prefetch) if self._sum else numbers

        numbers = backpropagate()
        with phase("optimizer"):
            norm = self._gradient_norm()
            if not self.device.is_cpu:
                with phase("data"):
                    prefetch()  # While the GPU works, and before the one wait for it.
            scaled_norm, *read = read_scalars([norm, *numbers.values()])
            stats = dict(zip(numbers, read, strict=True))
            values: dict[str, Any] = {"loss": stats.pop(None), "grad_norm": scaled_norm / scale}
            may_skip = math.isfinite(values["loss"])
            with self.schedule.applied(step, ends_epoch=batch.whole.ends_epoch) as rates:
                if self.loss_scale and may_skip and self.loss_scale.overflowed(values["grad_norm"]):
                    self.parts.task.zero_grad()
                else:
                    _stop_unless_finite(values, step)
                    self._update(values, scale, lambda: backpropagate()[None])
            if self.average:
                self.average.update()

        values |= rates
        if self.loss_scale:
            values["loss_scale"] = scale
        if skipped := {key.removeprefix(SKIPPED): int(n) for key, n in counts.items() if key.startswith(SKIPPED) and n}:
            values["skipped"] = skipped
        return values | {"stats": stats}

    def _backpropagate(self, batch: DeviceBatch, counts: Mapping[str, float], scale: float) -> Numbers:
        # Each term's sum is divided by its count in the global batch, so the micro-batches' gradients add up.
        n_rows, numbers = len(batch.whole.indices), Numbers()
        for part in batch.micro_batches:
            with self.watch.phase("forward"), self.device.autocast():
                sums, stats = self._forward(batch.whole, part)
                first, *others = (_scalar(total) / (counts[term] or 1) for term, total in sums.items())
                loss = sum(others, first)
            with self.watch.phase("backward"):
                scaled = loss * scale if self.loss_scale else loss
                if self._sum:
                    self._sum.backward(scaled, is_last=part is batch.micro_batches[-1])
                else:
                    scaled.backward()
            if len(part.rows) == n_rows:
                return Numbers({None: loss}) | dict(stats)
            weighted = {name: value * (len(part.rows) / n_rows) for name, value in stats.items()}
            for name, value in (Numbers({None: loss}) | weighted).items():
                numbers[name] = numbers.get(name, 0.0) + (value.detach() if isinstance(value, Tensor) else value)
        return numbers

    def _sum_over_ranks(
        self, gradients: GradientSum, numbers: Numbers, prefetch: Callable[[], DeviceBatch | None]
    ) -> Numbers:
        """Finish summing the gradients. With them go the step's numbers, the next step's counts, and the votes."""
        with self.watch.phase("data"):
            upcoming = prefetch()
        with self.watch.phase("backward"):
            own: dict[str, Mapping[Any, float]] = {
                "numbers": dict(zip(numbers, read_scalars([*numbers.values()]), strict=True)),
                "counts": upcoming.counts if upcoming else {},
                "votes": self.vote(),
            }
            totals: dict[str, dict[Any, Any]] = {kind: {} for kind in own}
            flat = {(kind, key): value for kind, values in own.items() for key, value in values.items()}
            for (kind, key), total in gradients.finish(flat).items():
                totals[kind][key] = total
            self.ranks.copy_from_first(self._buffers())
        self._next_counts, self._votes = totals["counts"], totals["votes"]
        return totals["numbers"]

    def _gradient_norm(self) -> Tensor | float:
        return gradient_norm(self._parameters)

    def _buffers(self) -> Iterable[Tensor]:
        return self.parts.task.buffers()

    def votes(self) -> Mapping[str, float]:
        """Return the results of `vote` after the last step, summed over the ranks."""
        return self._votes if self._sum else self.vote()

    def _forward(self, whole: GlobalBatch, part: MicroBatch) -> StepOutput:
        seed_generators(self.config.seed, Purpose.STEP, whole.step, *part.stream)
        with ExitStack() as stack:
            if self.checks:
                stack.enter_context(self.checks.checking_calls())
            if self.partition.couples_rows and len(part.rows) < len(whole.indices):
                stack.enter_context(joining_rows(self._loss, self.partition.sizes(len(whole.indices)), self.ranks))
            output: StepOutput = self.parts.task(part.data, whole.step)
        return output

    def _update(self, values: Mapping[str, float], scale: float, backpropagate: Callable[[], Tensor | float]) -> None:
        known = [values["loss"]]

        def closure() -> float:
            """Return the loss, and set the gradients, for L-BFGS and its like."""
            # Their first call asks for the loss and the gradients that are there already.
            if known:
                return known.pop()
            self.parts.task.zero_grad()
            loss, norm = read_scalars([backpropagate(), gradient_norm(self._parameters)])
            self._clip(norm, scale)
            return loss

        self._clip(values["grad_norm"], scale)
        if self.checks:
            self.checks.check_updates()
        for optimizer, needs_closure in zip(self.parts.optimizers, self._needs_closure, strict=True):
            if needs_closure:
                optimizer.step(closure)
            else:
                optimizer.step()
            optimizer.zero_grad()

    def _clip(self, norm: float, scale: float) -> None:
        limit = self.config.trainer.clip_norm
        clipping = limit / norm if limit is not None and norm > limit else 1
        scale_gradients(self._parameters, clipping / scale)


def _needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def gradient_norm(parameters: Sequence[nn.Parameter]) -> Tensor:
    """Return the L2 norm, left on the device. A sparse gradient's repeated rows are summed before they are squared."""
    values: list[Tensor] = []
    for parameter in parameters:
        if (gradient := parameter.grad) is None:
            continue
        if not gradient.is_cpu and is_table_gradient(gradient):
            values.append(totals_among_zeros(gradient)[0])
        elif gradient.is_sparse:
            parameter.grad = merged(gradient)
            values.append(parameter.grad.values())
        else:
            values.append(gradient)
    return torch.nn.utils.get_total_norm(values)


def scale_gradients(parameters: Sequence[nn.Parameter], factor: float) -> None:
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    if factor != 1 and gradients:
        torch._foreach_mul_([g._values() if g.is_sparse else own_part(g) for g in gradients], factor)


@dataclass
class LossScale:
    """Multiplies the loss, so that small gradients survive float16. It halves at an overflow, and grows back slowly."""

    value: float = FIRST_SCALE
    good_steps: int = 0

    def overflowed(self, norm: float) -> bool:
        """Adapt to a step's gradient norm. If even a scale of 1 overflows, the scale is not the cause."""
        if not math.isfinite(norm) and self.value > 1:
            self.value, self.good_steps = self.value / 2, 0
            return True
        self.good_steps += 1
        if self.good_steps == STEPS_TO_DOUBLE:
            self.value, self.good_steps = self.value * 2, 0
        return False


def _scalar(values: Tensor) -> Tensor:
    return values.sum() if values.ndim else values


def _stop_unless_finite(values: dict[str, float], step: int) -> None:
    for name, value in values.items():
        if not math.isfinite(value):
            raise InputError(
                f"The {name} is non-finite ({value}) at step {step}, so the run stopped before the optimizer. "
                "Try a lower optimizer.lr, or look for an overflow in the loss."
            )
