"""Warnings for the two silent failures of triplet training: collapsed embeddings, and batches with no triplet."""

import torch
from torch import Tensor

from fastexp.losses.triplet.rule import Rule
from fastexp.support.terminal import log

COLLAPSED_BELOW = 1e-3
"""The mean Euclidean distance that counts as collapse. The matching cosine distance is half its square."""


class Watch:
    """Logs each warning once. On a GPU the statistics are copied asynchronously, and checked in a later call."""

    def __init__(self) -> None:
        self._warned: set[str] = set()
        self._pending: tuple[Tensor, torch.cuda.Event] | None = None

    def __reduce__(self) -> tuple[type["Watch"], tuple[()]]:
        return Watch, ()

    def see(self, tally: Tensor, rule: Rule) -> None:
        if not tally.is_cuda:
            self._judge(tally, rule)
        elif self._pending is None or self._pending[1].query():
            if self._pending is not None:
                self._judge(self._pending[0], rule)
            self._pending = tally.to("cpu", non_blocking=True), torch.cuda.current_stream(tally.device).record_event()

    def _judge(self, tally: Tensor, rule: Rule) -> None:
        n_mined, _, near, far = tally.tolist()
        limit = COLLAPSED_BELOW**2 / 2 if rule.distance == "cosine" else COLLAPSED_BELOW
        if n_mined == 0 and rule.mining == "semihard":
            self._warn("A batch has no semi-hard triplet: its classes are far apart, collapsed, or lack pairs.")
        elif n_mined == 0:
            self._warn(
                "A batch has no triplet, so its loss is 0. A triplet needs two items of one label and one of another, "
                "which a balanced sampler provides."
            )
        elif max(near, far) / n_mined < limit:
            self._warn(
                "The embeddings have collapsed: positives and negatives alike are at a distance near 0. "
                "Try a lower learning rate, or mining all or semihard triplets."
            )

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning(message)
