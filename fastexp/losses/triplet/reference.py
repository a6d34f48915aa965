"""The triplet loss in plain torch, under autograd (Schroff et al., 2015; Hermans et al., 2017)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastexp.losses.triplet.rule import Distance, Result, Rule, Triplets

Others = tuple[Tensor, Tensor] | None
"""The embeddings and labels that positives and negatives come from. None is the anchors' own batch."""


def triplet(embeddings: Tensor, labels: Tensor, rule: Rule) -> Result:
    if rule.mining == "hard" and len(labels):
        positives, negatives, mined = _hardest(embeddings.detach(), labels, rule)
        near, far = (_row_distances(embeddings, embeddings[rows], rule) for rows in (positives, negatives))
    else:
        _, _, near, far, mined = _table(embeddings, labels, rule)
    weights = mined.to(near.dtype)
    losses = weights * (F.softplus(near - far, 1, 40) if rule.margin is None else F.relu(near - far + rule.margin))
    with torch.no_grad():
        counts = weights.sum(), (weights if rule.margin is None else losses.sign()).sum()
        tally = torch.stack([*counts, (weights * near).sum(), (weights * far).sum()])
    return Result.of(losses.sum(), tally, rule)


def mine(embeddings: Tensor, labels: Tensor, rule: Rule, others: Others = None) -> Triplets:
    if rule.mining == "hard" and len(labels):
        positives, negatives, mined = _hardest(embeddings, labels, rule, others)
        return Triplets(mined.nonzero()[:, 0], positives[mined], negatives[mined])
    anchors, positives, _, _, mined = _table(embeddings, labels, rule, others)
    pairs, negatives = mined.nonzero(as_tuple=True)
    return Triplets(anchors[pairs], positives[pairs], negatives)


def _hardest(embeddings: Tensor, labels: Tensor, rule: Rule, others: Others = None) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's farthest positive and nearest negative, and whether it has both."""
    distances, positive, negative = _compare(embeddings, labels, rule, others)
    near, positives = distances.where(positive, -torch.inf).max(1)
    far, negatives = distances.where(negative, torch.inf).min(1)
    return positives, negatives, (far - near) != torch.inf


def pairwise_distances(embeddings: Tensor, distance: Distance, others: Tensor | None = None) -> Tensor:
    with torch.autocast(embeddings.device.type, enabled=False):
        if distance == "euclidean":
            return torch.cdist(embeddings, embeddings if others is None else others)
        units = F.normalize(embeddings)
        return 1 - units @ (units if others is None else F.normalize(others)).T


def _row_distances(a: Tensor, b: Tensor, rule: Rule) -> Tensor:
    if rule.distance == "cosine":
        return 1 - (F.normalize(a) * F.normalize(b)).sum(1)
    distances: Tensor = (a - b).norm(dim=1)
    return distances


def _table(embeddings: Tensor, labels: Tensor, rule: Rule, others: Others = None) -> tuple[Tensor, ...]:
    """A row for each anchor and positive: those two, d(a, p), each d(a, n), and which columns are mined."""
    distances, positive, negative = _compare(embeddings, labels, rule, others)
    anchors, positives = positive.nonzero(as_tuple=True)
    near, far, mined = distances[anchors, positives, None], distances[anchors], negative[anchors]
    if rule.mining == "semihard":
        gaps = (far - near).detach()
        mined &= (gaps > 0) & (gaps <= (torch.inf if rule.margin is None else rule.margin))
    return anchors, positives, near, far, mined


def _compare(embeddings: Tensor, labels: Tensor, rule: Rule, others: Others) -> tuple[Tensor, Tensor, Tensor]:
    """Each anchor's distances, and which of them are to positives and to negatives."""
    if others is not None:
        negative = labels[:, None] != others[1]
        return pairwise_distances(embeddings, rule.distance, others[0]), ~negative, negative
    negative = labels[:, None] != labels
    return pairwise_distances(embeddings, rule.distance), (~negative).fill_diagonal_(False), negative
