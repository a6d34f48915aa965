"""The step of a sharded run, in which every rank must make the same calls."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fastexp.engine.data import DeviceBatch, GlobalBatch, MicroBatch
from fastexp.engine.distributed import GradientSum, Ranks, noticing_loss
from fastexp.engine.sharding import Sharding
from fastexp.engine.step import Numbers, Stepper
from fastexp.protocols import StepOutput
from fastexp.support.devices import moved
from fastexp.support.errors import InputError

COUNTING = "micro-batches of rank "


class ShardedSum:
    """Takes the place of `GradientSum`. FSDP2 sums the gradients in the backward pass."""

    def __init__(self, sharding: Sharding, ranks: Ranks) -> None:
        self._sharding, self._ranks = sharding, ranks
        self.norm = 0.0
        """Of the dense gradients, after `finish`."""

    def backward(self, loss: Tensor, *, is_last: bool) -> None:
        loss.backward()

    def finish(self, numbers: Mapping[Any, float]) -> dict[Any, float]:
        dense, used = self._sharding.dense, self._sharding.used
        with torch.no_grad():
            shards = [weight.grad.to_local() for weight in dense.values() if weight.grad is not None]  # type: ignore[attr-defined]
            squares = float(torch.nn.utils.get_total_norm([x for x in shards if x.numel()])) ** 2
        unused = {("unused", name): 1 for name, weight in dense.items() if weight.requires_grad and name not in used}
        totals = self._ranks.totals({**numbers, **unused, "squares": squares})
        used.clear()
        self.norm = math.sqrt(totals.pop("squares"))
        for key in [key for key in totals if key[0] == "unused"]:
            if totals.pop(key) == self._ranks.count:  # FSDP2 gives it zeros, with which a weight would still decay.
                dense[key[1]].grad = None
        return totals


class ShardedStepper(Stepper):
    def __post_init__(self) -> None:
        assert self.parts.sharding
        self.sharding = self.parts.sharding
        super().__post_init__()
        if any(self._needs_closure):
            raise InputError("An optimizer that needs a closure, such as L-BFGS, cannot be used with trainer.shard.")
        self._parameters = list(self.sharding.dense.values())
        if self.sharding.uses_fsdp:
            self._sum = ShardedSum(self.sharding, self.ranks)
        elif self._sum:
            self._sum = GradientSum(self._parameters, self.ranks, is_checked=False)

    def __call__(self, batch: DeviceBatch, prefetch: Callable[[], DeviceBatch | None]) -> dict[str, Any]:
        if self.sharding.tables:
            self.sharding.tables.set_rates(self.schedule.rates(batch.whole.step))
        with noticing_loss():
            values = super().__call__(self._counted(batch), lambda: self._counted(prefetch()))
        if self.sharding.tables:  # Their gradient never exists, so the whole norm is not known.
            values |= {"grad_norm": math.nan, "dense_grad_norm": values["grad_norm"]}
        return values

    def _counted(self, batch: Any) -> Any:
        """Add this rank's number of micro-batches to the counts, which the ranks exchange anyway."""
        if batch is None:
            return None
        n_parts = sum(not part.is_void for part in batch.micro_batches)
        return batch._replace(counts={**batch.counts, f"{COUNTING}{self.ranks.rank}": n_parts})

    def _backpropagate(self, batch: DeviceBatch, counts: Mapping[str, float], scale: float) -> Numbers:
        # A task may skip its model for a micro-batch in which nothing counts, so ranks run those only if all are so.
        n_parts = [int(counts[f"{COUNTING}{rank}"]) for rank in range(self.ranks.count)]
        own, lent = [part for part in batch.micro_batches if not part.is_void], None
        if not any(n_parts):
            own = batch.micro_batches
            n_parts = [int(n) for (n,) in self.ranks.gather_numbers([len(own)])]
        if min(n_parts) < max(n_parts):  # A rank with fewer runs another's, and gives it no weight.
            donor = n_parts.index(max(n_parts))
            lent = self.ranks.gather(moved(own[0], torch.device("cpu")) if self.ranks.rank == donor else None)[donor]
        numbers = super()._backpropagate(batch._replace(micro_batches=own), counts, scale)
        for _ in range(max(n_parts) - len(own)):
            with self.watch.phase("forward"), self.device.autocast():
                sums, _ = self._forward(batch.whole, self.device.move(lent))
            with self.watch.phase("backward"):
                self._sum.backward(0 * sum(total.float().sum() for total in sums.values()), is_last=True)
        return numbers

    def _forward(self, whole: GlobalBatch, part: MicroBatch) -> StepOutput:
        with self.sharding.in_step_with_others():
            return super()._forward(whole, part)

    def _gradient_norm(self) -> Tensor | float:
        return self._sum.norm if isinstance(self._sum, ShardedSum) else super()._gradient_norm()

    def _buffers(self) -> list[Tensor]:
        return self.sharding.buffers
