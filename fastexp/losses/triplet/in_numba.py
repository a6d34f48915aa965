"""The triplet loss on the CPU: one matrix product of the centred rows, one compiled sweep, and no list of triplets.

A product loses digits on rows that are near each other. So it only narrows the search for the hardest triplets, and
near pairs are always measured again from their differences. The result agrees with the reference to rounding.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.function import once_differentiable

from fastexp.losses.triplet import kernels_numba as kernels
from fastexp.losses.triplet.rule import Rule, Sums, Triplets
from fastexp.support.buffers import empty


class _Batch(NamedTuple):
    geometry: kernels.Geometry
    centred: Tensor
    products: Tensor
    labels: NDArray[Any]

    @classmethod
    def of(cls, points: Tensor, labels: Tensor, rule: Rule, dtype: torch.dtype) -> "_Batch":
        rows = points.detach().contiguous()
        centred = (rows - rows.mean(0)).to(dtype)
        products = torch.mm(centred, centred.T, out=empty((len(rows), len(rows)), centred))  # No autocast with `out`.
        is_cosine = rule.distance == "cosine"
        shortfalls = (~rows.any(1)).to(dtype).numpy() if is_cosine else np.zeros(len(rows), products.numpy().dtype)
        error = (rows.shape[1] + 8) * torch.finfo(dtype).eps
        geometry = kernels.Geometry(rows.numpy(), products.numpy().diagonal().copy(), shortfalls, is_cosine, error)
        return cls(geometry, centred, products, labels.contiguous().numpy())

    def hardest(self) -> NDArray[np.int64]:
        """(B, 2): each anchor's positive and negative, or -1."""
        chosen = np.empty((len(self.labels), 2), np.int64)
        kernels.find_hardest(self.geometry, self.products.numpy(), self.labels, chosen)
        return chosen


def triplet_sums(embeddings: Tensor, labels: Tensor, rule: Rule) -> Sums:
    return Sums(*_Triplets.apply(_points(embeddings, rule), labels, rule, embeddings.dtype))


def mine_hardest(embeddings: Tensor, labels: Tensor, rule: Rule) -> Triplets:
    chosen = torch.from_numpy(_Batch.of(_points(embeddings, rule), labels, rule, embeddings.dtype).hardest())
    anchors = (chosen >= 0).all(1).nonzero()[:, 0]
    return Triplets(anchors, *chosen[anchors].T.contiguous())


def _points(embeddings: Tensor, rule: Rule) -> Tensor:
    """In float32, unit rows far from the origin would round to a few distinct ones."""
    return F.normalize(embeddings.double()) if rule.distance == "cosine" else embeddings


class _Triplets(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, points: Tensor, labels: Tensor, rule: Rule, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        batch = _Batch.of(points, labels, rule, dtype)
        gradient, sums = torch.zeros_like(batch.centred), np.zeros(5)
        margin = math.nan if rule.margin is None else float(rule.margin)
        if not np.isfinite(batch.geometry.lengths).all():
            gradient.fill_(math.nan)
            sums[0] = math.nan
        elif rule.mining == "hard":
            kernels.score_hardest(batch.geometry, batch.hardest(), margin, gradient.numpy(), sums)
        else:
            pulls = batch.products.numpy()
            scratch = np.empty((4, len(pulls)), pulls.dtype)
            is_semihard = rule.mining == "semihard"
            kernels.score_all(batch.geometry, pulls, batch.labels, margin, is_semihard, scratch, gradient.numpy(), sums)
            kernels.to_laplacian(pulls)
            gradient.addmm_(batch.products, batch.centred)
        ctx.save_for_backward(gradient)
        ctx.mark_non_differentiable(tally := torch.from_numpy(sums[1:]))
        return torch.tensor(sums[0], dtype=dtype), tally

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.saved_tensors[0] * upstream, None, None, None
