"""List the triplets, and let autograd differentiate their losses (Schroff et al., 2015; Hermans et al., 2017)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastexp.losses.triplet.rule import Distance, Result, Rule, Triplets


def triplet(embeddings: Tensor, labels: Tensor, rule: Rule) -> Result:
    distances = pairwise_distances(embeddings, rule.distance)
    anchors, positives, negatives = mine(distances.detach(), labels, rule)
    near, far = distances[anchors, positives], distances[anchors, negatives]
    losses = F.softplus(near - far, threshold=40) if rule.margin is None else F.relu(near - far + rule.margin)
    active = torch.ones_like(losses) if rule.margin is None else losses > 0
    tally = torch.stack([torch.ones_like(losses).sum(), active.sum(), near.sum(), far.sum()])
    return Result.of(losses.sum(), tally.detach(), rule)


def pairwise_distances(embeddings: Tensor, distance: Distance) -> Tensor:
    if distance == "euclidean":
        return torch.cdist(embeddings, embeddings, compute_mode="donot_use_mm_for_euclid_dist")
    units = F.normalize(embeddings.double())  # 1 - cos loses the digits that tell near rows apart.
    return (1 - units @ units.T).to(embeddings.dtype)


def mine(distances: Tensor, labels: Tensor, rule: Rule) -> Triplets:
    rows = torch.arange(len(labels), device=labels.device)
    positive = (labels[:, None] == labels) & (rows[:, None] != rows)
    negative = labels[:, None] != labels
    if rule.mining == "hard" and len(rows):
        usable = positive.any(1) & negative.any(1)
        farthest = distances.masked_fill(~positive, -torch.inf).argmax(1)
        nearest = distances.masked_fill(~negative, torch.inf).argmin(1)
        return Triplets(rows[usable], farthest[usable], nearest[usable])

    anchors, positives = positive.nonzero(as_tuple=True)
    chosen = negative[anchors]
    if rule.mining == "semihard":
        gaps = distances[anchors] - distances[anchors, positives][:, None]
        chosen &= (gaps > 0) & (gaps <= (torch.inf if rule.margin is None else rule.margin))
    pairs, negatives = chosen.nonzero(as_tuple=True)
    return Triplets(anchors[pairs], positives[pairs], negatives)
