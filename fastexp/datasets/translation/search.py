"""Choosing a batch's lengths and tokens: a beam of lengths, and mask-predict (Ghazvininejad et al., 2019) for each."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastexp.datasets.translation.vocabulary import BLANK, MASK, PAD
from fastexp.losses.sentences.labels import within
from fastexp.models import NATransformer


class Found(NamedTuple):
    tokens: Tensor  # (B, M)
    lengths: Tensor  # (B,)
    margins: Tensor
    """(B,): the smallest margin by which any length or token of this output beat its runner-up."""


@dataclass(frozen=True)
class Search:
    """With `upsample`, the output is that many times the source's length. Otherwise the model predicts the length."""

    allow_blanks: bool
    length_stretch: float = 1.0
    length_beam: int = 1
    passes: int = 1
    upsample: int | None = None

    @property
    def positions_per_token(self) -> int:
        """How many positions are decoded at once for each source token, roughly."""
        return self.length_beam * (self.upsample or 1)

    @property
    def for_close_calls(self) -> "Search":
        return self

    def __call__(self, model: NATransformer, sources: Tensor, source_lengths: Tensor) -> Found:
        states, length_logits = model.encode(sources, source_lengths)
        if self.upsample:
            return self._fill(model, states, source_lengths, source_lengths * self.upsample)[0]
        assert length_logits is not None
        lengths, length_margins = self._lengths(length_logits)
        beam = lengths.shape[1]
        repeated = (values.repeat_interleave(beam, 0) for values in (states, source_lengths))
        found, scores = self._fill(model, next(repeated), next(repeated), lengths.flatten())
        # Stretching by less than 1 can make two candidate lengths equal.
        is_repeat = (lengths[:, :, None] == lengths[:, None]).tril(-1).any(2)
        scores, order = scores.view(-1, beam).masked_fill(is_repeat, -torch.inf).sort(descending=True, stable=True)
        best = order[:, 0] + beam * torch.arange(len(order), device=order.device)
        margins = torch.cat([found.margins.view(-1, beam), scores[:, :1] - scores[:, 1:2], length_margins], 1)
        return Found(found.tokens[best], found.lengths[best], margins.amin(1))

    def forbid(self, logits: Tensor) -> Tensor:
        """Set the logits of the ids that may never be output to -inf, in place."""
        for token in (PAD, MASK) if self.allow_blanks else (PAD, MASK, BLANK):
            logits[..., token] = -torch.inf
        return logits

    def _lengths(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return (B, beam) lengths and their margins: the median (steadier than the mode), then the most likely."""
        log_probs = logits.float()[:, 1:].log_softmax(-1)
        below_half = 0.5 - log_probs.exp().cumsum(-1)
        median = (below_half > 0).sum(-1, keepdim=True)
        ranked = F.pad(log_probs.scatter(1, median, torch.inf), (0, 1), value=-torch.inf)
        values, indices = ranked.topk(min(self.length_beam, log_probs.shape[1]) + 1)
        margins = torch.cat([below_half.abs().amin(1, keepdim=True), values[:, -2:-1] - values[:, -1:]], 1)
        # The small amount keeps 1.1 * 10 from rounding up to 12.
        return ((indices[:, :-1] + 1) * self.length_stretch - 1e-3).ceil().long().clamp(min=1), margins

    def _fill(
        self, model: NATransformer, states: Tensor, source_lengths: Tensor, lengths: Tensor
    ) -> tuple[Found, Tensor]:
        """Run mask-predict at the given lengths. Return the outputs and their (B,) mean log-probabilities."""
        hidden = real = within(lengths, int(lengths.max()))
        tokens, confidences, margins = torch.zeros_like(real, dtype=torch.long), real * 0.0, []
        for done in range(self.passes):
            shown = {}
            if done:
                n_hidden = (lengths * (self.passes - done) // self.passes)[:, None]
                ranked, order = F.pad(confidences.where(real, torch.inf), (1, 0), value=-torch.inf).sort(stable=True)
                hidden = order.argsort()[:, 1:] <= n_hidden
                margins.append(ranked.gather(1, n_hidden + 1) - ranked.gather(1, n_hidden))
                shown["shown"] = tokens.masked_fill(hidden | ~real, MASK)
            logits = self.forbid(model.decode(states, source_lengths, lengths, **shown).float())  # type: ignore[arg-type]
            best, candidates = logits.topk(2)
            tokens = candidates[..., 0].where(hidden, tokens)
            margins.append((best[..., 0] - best[..., 1]).where(hidden, torch.inf))
            if self.passes > 1 or self.length_beam > 1:
                confidences = (best[..., 0] - logits.logsumexp(-1)).where(hidden, confidences)
        return Found(tokens, lengths, torch.cat(margins, 1).amin(1)), confidences.sum(1) / lengths
