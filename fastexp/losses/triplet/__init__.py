"""The triplet loss with its miners.

A positive of an anchor is another row with its label, and a negative has another label. With z = d(a, p) - d(a, n), a
triplet costs max(0, z + margin), or log(1 + exp(z)) in the soft form. The mining decides which triplets count:

    hard      for each anchor its farthest positive and nearest negative; ties go to the first row
    all       every triplet
    semihard  those with 0 < d(a, n) - d(a, p) <= margin, or with no upper bound in the soft form
"""

from typing import Any

import torch
from torch import Tensor, nn

from fastexp.kernels.backends import BackendWithoutTriton, check_backend, choose_backend
from fastexp.losses.batches import check_embeddings
from fastexp.losses.precision import working_dtype
from fastexp.losses.triplet import in_torch, reference
from fastexp.losses.triplet.rule import Distance, Mining, Reduction, Result, Rule, Triplets
from fastexp.losses.triplet.watch import Watch
from fastexp.protocols import Side
from fastexp.support.errors import ArgumentError
from fastexp.support.errors import check_choice as check_choice


def triplet_loss(
    embeddings: Tensor,
    labels: Any,
    *,
    margin: float | None = 0.2,
    mining: Mining = "hard",
    distance: Distance = "euclidean",
    reduction: Reduction = "mean",
    impl: Side = "optimized",
    backend: BackendWithoutTriton = "auto",
) -> Tensor:
    """A scalar, which is 0 if the batch has no triplet and NaN if an embedding is not finite.

    Args:
        embeddings: (B, D), taken as they are. Half precision is scored, and returned, in float32.
        labels: (B,) integers, floats or strings.
        margin: None is the soft form.
        distance: "cosine" is 1 - cos.
        reduction: "mean" over the mined triplets, "mean_active" over those with a loss, or "sum".
        backend: Of the optimized form. "auto" is numba on the CPU and torch elsewhere.
    """
    chosen = choose_backend(impl, backend, embeddings.device, BackendWithoutTriton)
    return _triplet(embeddings, labels, Rule(mining, margin, distance, reduction), impl, chosen).loss


@torch.no_grad()
def mine_triplets(
    embeddings: Tensor,
    labels: Any,
    *,
    mining: Mining = "hard",
    margin: float | None = 0.2,
    distance: Distance = "euclidean",
    impl: Side = "optimized",
    backend: BackendWithoutTriton = "auto",
) -> Triplets:
    """The rows of the anchors, positives and negatives that `triplet_loss` would use, sorted in that order."""
    rule, labels = Rule(mining, margin, distance), check_embeddings(embeddings, labels)
    chosen = choose_backend(impl, backend, embeddings.device, BackendWithoutTriton)
    if not (finite := embeddings.isfinite().all(1)).all():
        raise ArgumentError(f"embeddings[{int(finite.byte().argmin())}] is not finite, so it is at no distance.")
    points = embeddings.to(working_dtype(embeddings))
    if impl == "reference" or not len(labels):
        return reference.mine(reference.pairwise_distances(points, distance), labels, rule)
    if chosen == "numba" and mining == "hard":
        from fastexp.losses.triplet import in_numba

        return in_numba.mine_hardest(points, labels, rule)
    return in_torch.mine(points, labels, rule)


class TripletLoss(nn.Module):
    """`triplet_loss` as a module. It warns, once, of a collapse and of a batch with no triplet."""

    head = "embedding"

    def __init__(
        self,
        *,
        margin: float | None = 0.2,
        mining: Mining = "hard",
        distance: Distance = "euclidean",
        reduction: Reduction = "mean",
        impl: Side = "optimized",
        backend: BackendWithoutTriton = "auto",
    ) -> None:
        super().__init__()
        check_backend(impl, backend, BackendWithoutTriton)
        self.rule = Rule(mining, margin, distance, reduction)
        self.impl = impl
        self.backend = backend
        self.backend_used: str | None = None
        self._tally = torch.zeros(4)
        self._watch = Watch()

    @property
    def stats(self) -> dict[str, Tensor]:
        """Of the last call's mined triplets."""
        means = self._tally[1:] / self._tally[0].clamp(min=1)
        names = ("active_share", "positive_distance", "negative_distance")
        return {"triplets": self._tally[0], **dict(zip(names, means, strict=True))}

    def forward(self, embeddings: Tensor, labels: Any) -> Tensor:
        self.backend_used = choose_backend(self.impl, self.backend, embeddings.device, BackendWithoutTriton)
        loss, self._tally = _triplet(embeddings, labels, self.rule, self.impl, self.backend_used)
        self._watch.see(self._tally, self.rule)
        return loss


def _triplet(embeddings: Tensor, labels: Any, rule: Rule, impl: Side, backend: str) -> Result:
    labels, points = check_embeddings(embeddings, labels), embeddings.to(working_dtype(embeddings))
    if backend == "numba" and len(labels):
        from fastexp.losses.triplet import in_numba  # A GPU run need not load numba.

        return in_numba.triplet(points, labels, rule)
    loss, tally = (reference.triplet if impl == "reference" or not len(labels) else in_torch.triplet)(
        points, labels, rule
    )
    return Result(loss + (points * 0).sum(), tally)  # A row that is not finite may be in no triplet.
