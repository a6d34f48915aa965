"""The triplet loss in plain torch, under autograd (Schroff et al., 2015; Hermans et al., 2017)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastexp.losses.triplet.rule import Distance, Result, Rule, Triplets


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


def mine(embeddings: Tensor, labels: Tensor, rule: Rule) -> Triplets:
    if rule.mining == "hard" and len(labels):
        positives, negatives, mined = _hardest(embeddings, labels, rule)
        return Triplets(mined.nonzero()[:, 0], positives[mined], negatives[mined])
    anchors, positives, _, _, mined = _table(embeddings, labels, rule)
    pairs, negatives = mined.nonzero(as_tuple=True)
    return Triplets(anchors[pairs], positives[pairs], negatives)


def _hardest(embeddings: Tensor, labels: Tensor, rule: Rule) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's farthest positive and nearest negative, and whether it has both."""
    distances, (positive, negative) = pairwise_distances(embeddings, rule.distance), _masks(labels)
    near, positives = distances.where(positive, -torch.inf).max(1)
    far, negatives = distances.where(negative, torch.inf).min(1)
    return positives, negatives, (far - near) != torch.inf


def pairwise_distances(embeddings: Tensor, distance: Distance) -> Tensor:
    with torch.autocast(embeddings.device.type, enabled=False):
        if distance == "euclidean":
            return torch.cdist(embeddings, embeddings)
        units = F.normalize(embeddings)
        return 1 - units @ units.T


def _row_distances(a: Tensor, b: Tensor, rule: Rule) -> Tensor:
    if rule.distance == "cosine":
        return 1 - (F.normalize(a) * F.normalize(b)).sum(1)
    distances: Tensor = (a - b).norm(dim=1)
    return distances


def _table(embeddings: Tensor, labels: Tensor, rule: Rule) -> tuple[Tensor, ...]:
    """A row for each anchor and positive: those two, d(a, p), each d(a, n), and which columns are mined."""
    distances, (positive, negative) = pairwise_distances(embeddings, rule.distance), _masks(labels)
    anchors, positives = positive.nonzero(as_tuple=True)
    near, far, mined = distances[anchors, positives, None], distances[anchors], negative[anchors]
    if rule.mining == "semihard":
        gaps = (far - near).detach()
        mined &= (gaps > 0) & (gaps <= (torch.inf if rule.margin is None else rule.margin))
    return anchors, positives, near, far, mined


def _masks(labels: Tensor) -> tuple[Tensor, Tensor]:
    negative = labels[:, None] != labels
    return (~negative).fill_diagonal_(False), negative
