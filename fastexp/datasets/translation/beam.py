"""Beam search for an autoregressive model, by fairseq's rules. A beam of 1 is greedy decoding."""

from dataclasses import dataclass, replace
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from fastexp.datasets.translation.search import Found
from fastexp.datasets.translation.vocabulary import END, PAD, START
from fastexp.models.autoregressive import AutoregressiveTransformer, KeyValueCache

Length = TypeVar("Length", int, Tensor)
ROWS_PER_POSITION = 0.25
"""A step decodes one position of each hypothesis, so a batch may be larger than one that is decoded at once."""


def length_limit(source_length: Length) -> Length:
    """The most tokens of an output. It depends on its own source alone, and so not on the batch."""
    return 2 * source_length + 10


@dataclass(frozen=True)
class BeamSearch:
    """Each step ranks the 2K best continuations. Those among the first K that end are set aside, and the K best that
    do not end go on. A source is done at K ended hypotheses, of which the best log-probability ÷ length^penalty wins.
    """

    beam: int
    length_penalty: float
    caches: bool = True
    upsample = None

    @property
    def positions_per_token(self) -> float:
        return self.beam * ROWS_PER_POSITION

    @property
    def for_close_calls(self) -> "BeamSearch":
        """Without the cache, both sides of the model's pair round alike."""
        return replace(self, caches=False)

    def __call__(self, model: AutoregressiveTransformer, sources: Tensor, source_lengths: Tensor) -> Found:
        states, real = model.encode(sources, source_lengths)
        cache, limits = KeyValueCache() if self.caches else None, length_limit(source_lengths)
        ended = _Ended(len(sources), int(limits.max()), sources.device)
        live = torch.arange(len(sources), device=sources.device)
        prefixes, scores = sources.new_full((len(live), 1, 1), START), torch.zeros(len(live), 1, device=live.device)
        for length in range(ended.tokens.shape[1] + 1):
            log_probs = model.next_logits(states, real, prefixes, cache).float().log_softmax(-1)
            totals, parents, tokens = self._candidates(log_probs, scores, must_end=limits == length, may_end=length > 0)
            ends = tokens == END
            going_on, places = totals.masked_fill(ends, -torch.inf).topk(self.beam + 1)
            ended.note_margins(live, totals[:, self.beam - 1 :], going_on[:, self.beam - 1 :])

            is_set_aside = (ends & totals.isfinite())[:, : self.beam]
            if is_set_aside.any():
                finals = totals[:, : self.beam].where(is_set_aside, -torch.inf) / (length + 1) ** self.length_penalty
                ended.add(live, finals, parents, prefixes)

            places, scores = places[:, :-1], going_on[:, :-1]
            rows = parents.gather(1, places) + prefixes.shape[1] * torch.arange(len(live), device=live.device)[:, None]
            prefixes = torch.cat([prefixes.flatten(0, 1)[rows], tokens.gather(1, places)[..., None]], 2)
            kept = ((ended.counts[live] < self.beam) & (limits > length)).nonzero()[:, 0]
            if not len(kept):
                break
            if has_shrunk := len(kept) < len(live):
                per_source = live, limits, states, real, prefixes, scores, rows
                live, limits, states, real, prefixes, scores, rows = (values[kept] for values in per_source)
            if cache and (has_shrunk or self.beam > 1):
                cache.keep(rows.flatten(), kept if has_shrunk else None)
        return ended.best()

    def _candidates(
        self, log_probs: Tensor, scores: Tensor, *, must_end: Tensor, may_end: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The best continuations of each source: their total scores, hypotheses and tokens, each (B, 2K + 1)."""
        for token in (PAD, START) if may_end else (PAD, START, END):
            log_probs[..., token] = -torch.inf
        if must_end.any():
            log_probs[must_end, :, END + 1 :] = -torch.inf
        totals, n_wanted = log_probs.add_(scores[..., None]).flatten(1), 2 * self.beam + 1
        if totals.shape[1] < n_wanted:
            totals = F.pad(totals, (0, n_wanted - totals.shape[1]), value=-torch.inf)
        totals, places = totals.topk(n_wanted)
        return totals, (places // log_probs.shape[2]).clamp(max=scores.shape[1] - 1), places % log_probs.shape[2]


class _Ended:
    """Each source's best hypothesis that has ended, and the closest call on the way to it."""

    def __init__(self, n_sources: int, max_length: int, device: torch.device) -> None:
        self.tokens = torch.full((n_sources, max_length), PAD, device=device)
        self.lengths, self.counts = torch.zeros(2, n_sources, dtype=torch.long, device=device)
        self._two_best = torch.full((n_sources, 2), -torch.inf, device=device)
        self._margins = torch.full((n_sources,), torch.inf, device=device)

    def note_margins(self, live: Tensor, *rankings: Tensor) -> None:
        """The first two columns of a ranking are the last score that was taken, and the first that was not."""
        for ranked in rankings:  # `fmin` passes over the NaN between two impossible candidates.
            self._margins[live] = self._margins[live].fmin(ranked[:, 0] - ranked[:, 1])

    def add(self, live: Tensor, scores: Tensor, parents: Tensor, prefixes: Tensor) -> None:
        """`scores` is (B, K), and -inf for a candidate that does not end."""
        self.counts[live] += scores.isfinite().sum(1)
        best, place = scores.max(1)
        better = (best > self._two_best[live, 0]).nonzero()[:, 0]
        self.tokens[live[better], : prefixes.shape[2] - 1] = prefixes[better, parents[better, place[better]], 1:]
        self.lengths[live[better]] = prefixes.shape[2] - 1
        self._two_best[live] = torch.cat([self._two_best[live], scores], 1).topk(2).values

    def best(self) -> Found:
        return Found(self.tokens, self.lengths, self._margins.fmin(self._two_best[:, 0] - self._two_best[:, 1]))
