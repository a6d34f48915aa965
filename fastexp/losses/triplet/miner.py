"""The miner, in the forms that pytorch-metric-learning and Open Metric Learning call."""

from typing import Any

import torch
from torch import Tensor, nn

from fastexp.losses.batches import check_embeddings
from fastexp.losses.precision import working_dtype
from fastexp.losses.triplet import mine_triplets, reference
from fastexp.losses.triplet.rule import Distance, Mining, Rule, Triplets


class TripletMiner(nn.Module):
    """`mine_triplets` as a miner for pytorch-metric-learning's classes and for Open Metric Learning's (OML's).

    `mining`, `margin` and `distance` are those of `triplet_loss`.
    """

    def __init__(
        self, *, mining: Mining = "hard", margin: float | None = 0.2, distance: Distance = "euclidean"
    ) -> None:
        super().__init__()
        self.rule = Rule(mining, margin, distance)

    @torch.no_grad()
    def forward(
        self, embeddings: Tensor, labels: Any, ref_emb: Tensor | None = None, ref_labels: Any = None
    ) -> Triplets:
        """Return the rows of the anchors, positives and negatives.

        With `ref_emb` and `ref_labels`, such as a cross-batch memory, the last two are rows of those. They are then
        mined in plain torch, and the caller leaves out an anchor's own copy.
        """
        rule = self.rule
        if ref_emb is None or ref_emb is embeddings:
            return mine_triplets(embeddings, labels, mining=rule.mining, margin=rule.margin, distance=rule.distance)
        others = ref_emb.to(working_dtype(embeddings)), check_embeddings(ref_emb, ref_labels)
        return reference.mine(embeddings.to(others[0].dtype), check_embeddings(embeddings, labels), rule, others)

    def sample(self, features: Tensor, labels: Any) -> tuple[Tensor, Tensor, Tensor]:
        """Return the embeddings of the anchors, positives and negatives, as OML's miners do."""
        anchors, positives, negatives = self(features, labels)
        return features[anchors], features[positives], features[negatives]
