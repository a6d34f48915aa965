"""The triplet loss on any device, with no list of triplets and no host synchronisation.

A distance's slope, the loss's derivative with respect to it, sums over the triplets that use it as d(a, p), minus those
that use it as d(a, n). With a margin the slopes are triplet counts, which come from sorted rows in O(B² log B). The
soft-margin loss has to visit all B³ combinations, a few anchors at a time.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastexp.losses.batches import pair_masks
from fastexp.losses.triplet.rule import Distance, Result, Rule, Triplets

BLOCK_ELEMENTS = 1 << 22
N_MEASURED = 32
ROUNDING_ULPS = 4
"""A squared distance within this many ulps of the two rows' squared norms is rounding error, and is set to 0."""


def triplet(embeddings: Tensor, labels: Tensor, rule: Rule) -> Result:
    distances = pairwise_distances(embeddings, rule.distance)
    values, masks = distances.detach(), pair_masks(labels)
    find_slopes = _hardest if rule.mining == "hard" else _soft if rule.margin is None else _counted
    loss, slopes, tally = find_slopes(values, *masks, rule)
    loss = loss + (slopes * (distances - values)).sum()  # The second term is 0, and carries the gradient.
    return Result.of(loss.to(embeddings.dtype), tally, rule)


def mine(embeddings: Tensor, labels: Tensor, rule: Rule) -> Triplets:
    distances, (positive, negative) = pairwise_distances(embeddings, rule.distance), pair_masks(labels)
    if rule.mining == "hard":
        usable, (_, farthest), (_, nearest) = _extremes(distances, positive, negative)
        return Triplets(usable.nonzero()[:, 0], farthest[usable], nearest[usable])
    anchors, positives = positive.nonzero().T
    chosen = negative[anchors]
    if rule.mining == "semihard":
        near, far = distances[anchors, positives, None], distances[anchors]
        chosen &= (far > near) & (far <= near + (torch.inf if rule.margin is None else rule.margin))
    pairs, negatives = chosen.nonzero().T
    return Triplets(anchors[pairs], positives[pairs], negatives)


def pairwise_distances(embeddings: Tensor, distance: Distance) -> Tensor:
    """(B, B) distances from one product. It loses digits on close rows, so each row's nearest are measured again."""
    subtract = _between_directions if distance == "cosine" else torch.sub
    # Centring on a row, not the mean, keeps ties between integers exact.
    products: Tensor = _Products.apply(subtract(embeddings, embeddings[:1].detach()))
    lengths = products.diagonal()[:, None] + products.diagonal()
    squares = lengths - 2 * products
    squares = squares.where(squares > ROUNDING_ULPS * torch.finfo(squares.dtype).eps * lengths, 0)
    nearest = squares.topk(min(N_MEASURED, len(embeddings)), largest=False, sorted=False).indices
    squares = squares.scatter(1, nearest, subtract(embeddings[:, None], embeddings[nearest]).square().sum(2))
    if distance == "cosine":
        is_zero = ~embeddings.any(1)  # Half a squared distance equals 1 - cos only between unit rows.
        return (squares + is_zero[:, None] + is_zero) / 2
    coincide = squares == 0
    return squares.masked_fill(coincide, 1).sqrt().masked_fill(coincide, 0)


def _between_directions(a: Tensor, b: Tensor) -> Tensor:
    """a / |a| - b / |b|. For close rows it is derived from a - b, since normalising first would round that away."""
    length_a, length_b = (torch.linalg.vector_norm(rows, dim=-1, keepdim=True).clamp(min=1e-12) for rows in (a, b))
    gap, units_b = a - b, b / length_b
    longer_by = (gap * (a + b)).sum(-1, keepdim=True) / (length_a + length_b)
    is_close = torch.linalg.vector_norm(gap, dim=-1, keepdim=True) < length_a / 2
    return torch.where(is_close, (gap - units_b * longer_by) / length_a, a / length_a - units_b)


class _Products(torch.autograd.Function):
    """rows @ rows.T, at their own precision even if the backward pass runs under autocast."""

    @staticmethod
    def forward(rows: Tensor) -> Tensor:
        with torch.autocast(rows.device.type, enabled=False):
            return rows @ rows.T

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        with torch.autocast(upstream.device.type, enabled=False):
            return (upstream + upstream.T) @ ctx.saved_tensors[0]


def _extremes(
    distances: Tensor, positive: Tensor, negative: Tensor
) -> tuple[Tensor, tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
    usable = positive.any(1) & negative.any(1)
    return usable, distances.where(positive, -1).max(1), distances.where(negative, torch.inf).min(1)


def _hardest(distances: Tensor, positive: Tensor, negative: Tensor, rule: Rule) -> tuple[Tensor, Tensor, Tensor]:
    usable, (near, farthest), (far, nearest) = _extremes(distances, positive, negative)
    if rule.margin is None:
        losses, slope, active = F.softplus(near - far, threshold=40), (near - far).sigmoid() * usable, usable
    else:
        losses = (near - far + rule.margin).relu()
        slope = active = (losses > 0) & usable
    columns = torch.arange(len(distances), device=distances.device)
    slopes = slope[:, None] * (
        (columns == farthest[:, None]).to(near.dtype) - (columns == nearest[:, None]).to(near.dtype)
    )
    sums = torch.stack([losses, usable, active, near, far]).where(usable, 0).sum(1)
    return sums[0], slopes, sums[1:]


def _counted(distances: Tensor, positive: Tensor, negative: Tensor, rule: Rule) -> tuple[Tensor, Tensor, Tensor]:
    assert rule.margin is not None
    nears, fars = (distances.where(mask, torch.inf).sort(1).values for mask in (positive, negative))

    def triplets_within(reach: float, *, inclusive: bool) -> Tensor:
        """For each pair, the triplets that use it in which d(a, n) < d(a, p) + reach."""
        as_positive = torch.searchsorted(fars, distances + reach, right=inclusive)
        as_negative = positive.sum(1, keepdim=True) - torch.searchsorted(nears + reach, distances, right=not inclusive)
        return as_positive * positive + as_negative * negative

    active = triplets_within(rule.margin, inclusive=False)
    if rule.mining == "all":
        mined = negative.sum(1, keepdim=True) * positive + positive.sum(1, keepdim=True) * negative
    else:
        too_hard = triplets_within(0, inclusive=True)
        active, mined = (active - too_hard).relu(), triplets_within(rule.margin, inclusive=True) - too_hard
    slopes, n_active = active.where(positive, -active), (active * positive).sum()
    loss = (
        (slopes * distances + rule.margin * (active * positive).to(distances.dtype)).sum(1).sum()
    )  # Most of it cancels within a row.
    return loss, slopes, _tally(distances, positive, mined, n_active)


def _soft(distances: Tensor, positive: Tensor, negative: Tensor, rule: Rule) -> tuple[Tensor, Tensor, Tensor]:
    loss, slopes, counts = distances.new_zeros(()), [], []
    step = max(BLOCK_ELEMENTS // len(distances) ** 2, 1)
    for rows, positives, negatives in zip(*(x.split(step) for x in (distances, positive, negative)), strict=True):
        gaps, mined = rows[:, :, None] - rows[:, None], positives[:, :, None] & negatives[:, None]
        if rule.mining == "semihard":
            mined &= gaps < 0
        gaps.masked_fill_(~mined, -torch.inf)
        loss += F.softplus(gaps, threshold=40).sum()
        slopes.append(gaps.sigmoid_().sum(2) - gaps.sum(1))
        counts.append(mined.sum(2) + mined.sum(1))
    mined = torch.cat(counts)
    return loss, torch.cat(slopes), _tally(distances, positive, mined, (mined * positive).sum())


def _tally(distances: Tensor, positive: Tensor, mined: Tensor, n_active: Tensor) -> Tensor:
    weighted = mined * distances
    return torch.stack([(mined * positive).sum(), n_active, (weighted * positive).sum(), (weighted * ~positive).sum()])
