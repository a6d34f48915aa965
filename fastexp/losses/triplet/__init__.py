"""The triplet loss and its miners."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from fastexp.kernels.backends import BackendWithoutTriton, check_backend, choose_backend
from fastexp.kernels.operators import Operator
from fastexp.losses.batches import check_embeddings
from fastexp.losses.precision import working_dtype
from fastexp.losses.triplet import in_torch, reference
from fastexp.losses.triplet.rule import Distance, Mining, Reduction, Result, Rule, Triplets
from fastexp.losses.triplet.watch import Watch
from fastexp.protocols import Side
from fastexp.support.errors import ArgumentError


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
    """Compute the triplet loss over the triplets mined from a batch.

    A triplet is an anchor a, another row p with the same label, and a row n with a different label. With
    z = d(a, p) - d(a, n), it costs max(0, z + margin).

    Args:
        embeddings: (B, D) floats. They are not normalised for the Euclidean distance.
        labels: (B,) integers, floats or strings.
        margin: The margin. None selects the soft-margin loss, log(1 + exp(z)).
        mining: "hard" takes each anchor's farthest positive and nearest negative, with ties going to the first row.
            "semihard" takes the triplets with 0 < -z <= margin, or all with 0 < -z if it is None. "all" takes all.
        distance: "euclidean", or "cosine" for 1 - cos.
        reduction: "mean" over the mined triplets, "mean_active" over those with a nonzero loss, or "sum".
        impl: "reference" is plain torch on `cdist`, which loses digits on rows that are close together. "optimized"
            does not, and needs no table of triplets.
        backend: The optimized implementation's: "numba", "torch", or "auto" for numba on the CPU and torch elsewhere.

    Returns:
        A scalar: 0 if the batch has no triplet, and NaN if an embedding is not finite. Half precision is computed, and
        returned, in float32.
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
    """List the triplets that `triplet_loss` would use with the same arguments.

    Returns:
        `anchors`, `positives` and `negatives`: equally long int64 vectors of row indices, sorted in that order.
    """
    rule, labels = Rule(mining, margin, distance), check_embeddings(embeddings, labels)
    chosen = choose_backend(impl, backend, embeddings.device, BackendWithoutTriton)
    if not (finite := embeddings.isfinite().all(1)).all():
        raise ArgumentError(f"embeddings[{int(finite.byte().argmin())}] is not finite, so it has no distances.")
    points = embeddings.to(working_dtype(embeddings))
    if impl == "reference" or not len(labels):
        return reference.mine(points, labels, rule)
    if chosen == "numba" and mining == "hard":
        from fastexp.losses.triplet import in_numba

        return in_numba.mine_hardest(_rows(points, rule), labels, rule, points.dtype)
    return in_torch.mine(points, labels, rule)


class TripletLoss(nn.Module):
    """The triplet loss as a module. Its arguments are those of `triplet_loss`.

    It logs a warning the first time that the embeddings collapse, and the first time that a batch has no triplet.
    Under `torch.compile` it cannot, and `stats` shows both.
    """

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
        """The last call's number of triplets, fraction with a nonzero loss, and mean d(a, p) and d(a, n)."""
        means = self._tally[1:] / self._tally[0].clamp(min=1)
        names = ("active_share", "positive_distance", "negative_distance")
        return {"triplets": self._tally[0], **dict(zip(names, means, strict=True))}

    def forward(self, embeddings: Tensor, labels: Any, indices_tuple: None = None) -> Tensor:
        """Return the scalar loss of (B, D) embeddings with (B,) labels. pytorch-metric-learning passes the third."""
        if indices_tuple is not None:
            raise ArgumentError("indices_tuple must be None, since this loss mines its own triplets. Use no miner.")
        self.backend_used = choose_backend(self.impl, self.backend, embeddings.device, BackendWithoutTriton)
        loss, self._tally = _triplet(embeddings, labels, self.rule, self.impl, self.backend_used)
        if not torch.compiler.is_compiling():
            self._watch.see(self._tally, self.rule)
        return loss


def _triplet(embeddings: Tensor, labels: Any, rule: Rule, impl: Side, backend: str) -> Result:
    labels, points = check_embeddings(embeddings, labels), embeddings.to(working_dtype(embeddings))
    if backend == "numba" and len(labels):
        options = rule.mining, None if rule.margin is None else float(rule.margin), rule.distance, rule.reduction
        return Result(*IN_NUMBA(_rows(points, rule), labels, points.dtype, *options)[:2])
    compute = reference.triplet if impl == "reference" or not len(labels) else in_torch.triplet
    loss, tally = compute(points, labels, rule)
    return Result(loss + (points * 0).sum(), tally)  # NaN for a non-finite row, even if it is in no triplet.


def _rows(embeddings: Tensor, rule: Rule) -> Tensor:
    """Normalise in float64 for the cosine distance. In float32, nearly parallel rows would round to equal ones."""
    return F.normalize(embeddings.double()) if rule.distance == "cosine" else embeddings


def _in_numba(rows: Tensor, labels: Tensor, dtype: torch.dtype, *options: Any) -> tuple[Tensor, Tensor, Tensor]:
    from fastexp.losses.triplet import in_numba  # A GPU run need not load numba.

    return in_numba.triplet(rows, labels, Rule(*options), dtype)


def _fake(rows: Tensor, labels: Tensor, dtype: torch.dtype, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return (
        rows.new_empty((), dtype=dtype),
        rows.new_empty(4, dtype=torch.float64),
        rows.new_empty(rows.shape, dtype=dtype),
    )


IN_NUMBA = Operator(
    "triplet",
    "(Tensor rows, Tensor labels, ScalarType dtype, str mining, float? margin, str distance, str reduction)"
    " -> (Tensor loss, Tensor tally, Tensor gradient)",
    _in_numba,
    _fake,
    keep=lambda ctx, inputs, output: ctx.save_for_backward(output[2]),
    differentiate=once_differentiable(lambda ctx, upstream: (ctx.saved_tensors[0] * upstream, None)),
)
