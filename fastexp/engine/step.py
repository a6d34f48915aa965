"""One step of the optimizer, from a rank's shares of a global batch."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fastexp.config.schema import Config
from fastexp.engine.checked import Checks
from fastexp.engine.device import Device, read_scalars
from fastexp.engine.exchange import joining_rows, sum_gradients
from fastexp.engine.feed import Delivery
from fastexp.engine.gradients import LossScale, gradient_norm, scale_gradients
from fastexp.engine.parts import Parts
from fastexp.engine.ranks import Ranks
from fastexp.engine.schedule import lr_factor
from fastexp.engine.seeds import Stream, seed_generators
from fastexp.engine.shares import Sharing
from fastexp.engine.stopwatch import Stopwatch
from fastexp.protocols import SKIPPED
from fastexp.support.errors import InputError

Numbers = dict[str | None, Tensor | float]
"""The task's statistics by name, and the loss under None."""


@dataclass
class Stepper:
    config: Config
    parts: Parts
    device: Device
    ranks: Ranks
    checks: Checks
    watch: Stopwatch

    def __post_init__(self) -> None:
        task, ranks = self.parts.task, self.ranks
        self.sharing = Sharing(ranks.rank, ranks.count, self.config.trainer.accumulate, task.couples_rows)
        self.loss_scale = LossScale() if self.device.precision == "float16" else None
        self._parameters = list(task.parameters())
        self._peak_lrs = [group["lr"] for group in self._groups()]

    def __call__(self, delivery: Delivery, prefetch: Callable[[], None]) -> dict[str, Any]:
        """Returns what is logged of the step."""
        step, phase = delivery.draw.step, self.watch.phase
        scale = self.loss_scale.value if self.loss_scale else 1.0
        self.checks.check_data(delivery.draw)
        with phase("data"):
            counts = self._over_ranks(delivery.counts)
        numbers = self._backpropagate(delivery, counts, scale)
        if self.ranks.count > 1:
            with phase("backward"):
                sum_gradients(self._parameters, self.ranks)
                self.ranks.copy_from_first(self.parts.task.buffers())
                numbers = self._over_ranks(dict(zip(numbers, read_scalars([*numbers.values()]), strict=True)))

        with phase("optimizer"):
            norm = gradient_norm(self._parameters)
            with phase("data"):
                prefetch()
            scaled_norm, *read = read_scalars([norm, *numbers.values()])
            stats = dict(zip(numbers, read, strict=True))
            values = {"loss": stats.pop(None), "grad_norm": scaled_norm / scale}
            lr = self._set_learning_rates(step)
            if self.loss_scale and math.isfinite(values["loss"]) and self.loss_scale.overflowed(values["grad_norm"]):
                self.parts.task.zero_grad()
            else:
                _stop_unless_finite(values, step)
                self._update(values["grad_norm"], scale)
        skipped = {name.removeprefix(SKIPPED): n for name, n in counts.items() if name.startswith(SKIPPED) and n}
        if_any = {"loss_scale": self.loss_scale and scale, "skipped": skipped}
        return {**values, "lr": lr, **{key: value for key, value in if_any.items() if value}, "stats": stats}

    def _backpropagate(self, delivery: Delivery, counts: Mapping[str, int], scale: float) -> Numbers:
        """Each term's sum is divided by its count in the global batch, so the shares' gradients simply add up."""
        draw, numbers = delivery.draw, Numbers()
        for share, batch in delivery.shares:
            with self.watch.phase("forward"), self.device.autocast(), self.checks.checking_calls():
                seed_generators(self.config.seed, Stream.STEP, draw.step, *share.stream)
                with self._joining_rows(len(draw.indices)):
                    sums, stats = self.parts.task(batch, draw.step)
                first, *others = (_scalar(total) / max(counts[term], 1) for term, total in sums.items())
                loss = sum(others, first)
            with self.watch.phase("backward"):
                (loss * scale if self.loss_scale else loss).backward()
            if share.size == len(draw.indices):
                return {None: loss, **stats}
            weighted = {name: value * (share.size / len(draw.indices)) for name, value in stats.items()}
            for name, value in (Numbers({None: loss}) | weighted).items():
                numbers[name] = numbers.get(name, 0.0) + (value.detach() if isinstance(value, Tensor) else value)
        return numbers

    def _joining_rows(self, n_rows: int) -> AbstractContextManager[None]:
        if self.sharing.couples_rows and len(sizes := self.sharing.sizes(n_rows)) > 1:
            return joining_rows(self.parts.task.get_submodule("loss"), sizes, self.ranks)
        return nullcontext()

    def _over_ranks(self, own: Mapping[Any, Any]) -> dict[Any, Any]:
        if self.ranks.count == 1:
            return dict(own)
        totals: Counter[Any] = Counter()
        for values in self.ranks.gather(own):
            totals.update(values)
        return dict(totals)

    def _set_learning_rates(self, step: int) -> float:
        factor = lr_factor(self.config.schedule, step, self.parts.total_steps)
        for group, peak in zip(self._groups(), self._peak_lrs, strict=True):
            group["lr"] = peak * factor
        return float(self._peak_lrs[0] * factor)

    def _update(self, norm: float, scale: float) -> None:
        limit = self.config.trainer.clip_norm
        scale_gradients(self._parameters, (limit / norm if limit is not None and norm > limit else 1) / scale)
        self.checks.check_updates()
        for optimizer in self.parts.optimizers:
            optimizer.step()
            optimizer.zero_grad()

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.parts.optimizers for group in optimizer.param_groups]


def _scalar(values: Tensor) -> Tensor:
    return values.sum() if values.ndim else values


def _stop_unless_finite(values: dict[str, float], step: int) -> None:
    for name, value in values.items():
        if not math.isfinite(value):
            raise InputError(
                f"The {name} is non-finite ({value}) at step {step}, so the run stopped before the optimizer. "
                "Try a lower optimizer.lr, or look for an overflow in the loss."
            )
