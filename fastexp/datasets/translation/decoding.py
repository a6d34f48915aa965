"""Decoding: mask-predict, beam search, batching any number of sentences, and timing that."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fastexp.datasets.translation.vocabulary import BLANK, END, MASK, PAD, START, UNKNOWN
from fastexp.losses.sequences import within
from fastexp.models import NATransformer
from fastexp.models.autoregressive import AutoregressiveTransformer, KeyValueCache
from fastexp.samplers import TokenBudgetSampler
from fastexp.support.terminal import log

# Choosing a batch's lengths and tokens: a beam of lengths, and mask-predict (Ghazvininejad et al., 2019) for each.


class Found(NamedTuple):
    tokens: Tensor  # (B, M)
    lengths: Tensor  # (B,)
    margins: Tensor
    """(B,): the smallest margin by which any length or token of this output beat its runner-up."""


@dataclass(frozen=True)
class MaskPredict:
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
    def for_close_calls(self) -> "MaskPredict":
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


# Beam search for an autoregressive model, by fairseq's rules. A beam of 1 is greedy decoding.

Length = TypeVar("Length", int, Tensor)
ROWS_PER_POSITION = 0.25
"""A step decodes one position of each hypothesis, so a batch may be larger than one that is decoded at once."""


def length_limit(source_length: Length) -> Length:
    """Return the most tokens of an output. It depends on its own source alone, and so not on the batch."""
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
        """Return the best continuations of each source: their total scores, hypotheses and tokens, each (B, 2K + 1)."""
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
        # The first two columns of a ranking are the last score that was taken, and the first that was not.
        for ranked in rankings:  # `fmin` passes over the NaN between two impossible candidates.
            self._margins[live] = self._margins[live].fmin(ranked[:, 0] - ranked[:, 1])

    def add(self, live: Tensor, scores: Tensor, parents: Tensor, prefixes: Tensor) -> None:
        # `scores` is (B, K), and -inf for a candidate that does not end.
        self.counts[live] += scores.isfinite().sum(1)
        best, place = scores.max(1)
        better = (best > self._two_best[live, 0]).nonzero()[:, 0]
        self.tokens[live[better], : prefixes.shape[2] - 1] = prefixes[better, parents[better, place[better]], 1:]
        self.lengths[live[better]] = prefixes.shape[2] - 1
        self._two_best[live] = torch.cat([self._two_best[live], scores], 1).topk(2).values

    def best(self) -> Found:
        return Found(self.tokens, self.lengths, self._margins.fmin(self._two_best[:, 0] - self._two_best[:, 1]))


# Decoding any number of sentences: splitting long ones, batching, and removing blanks and repeats.

POSITIONS_PER_BATCH = 2048
CLOSE_CALL = 2e-4
"""A logit margin: 20 times the largest float32 change that batch shape caused in the trained Multi30k models."""


@dataclass(frozen=True)
class Decoder:
    search: MaskPredict | BeamSearch
    max_length: int
    merge_repeats: bool = False

    @torch.no_grad()
    def translate(
        self, model: Any, sources: Sequence[list[int]], batch_size: int | None = None, *, steady: bool = False
    ) -> tuple[list[list[int]], Counter[str]]:
        """Return the output tokens for each source, and counts of positions, blanks, tokens, repeats and problems.

        An empty source gives an empty output. A source longer than `max_length` is translated in equal parts. Rounding
        depends on the batch, so with `steady`, a sentence with a near-tie is translated again on its own.
        """
        parts = [(owner, part) for owner, source in enumerate(sources) for part in self._parts(source)]
        budget = max(int(POSITIONS_PER_BATCH / self.search.positions_per_token), self.max_length)
        said: dict[int, list[int]] = {}
        if parts:
            for batch in TokenBudgetSampler([len(part) for _, part in parts], budget, max_sentences=batch_size):
                said.update(zip(batch, self._search(model, [parts[k][1] for k in batch], steady), strict=True))

        outputs: list[list[int]] = [[] for _ in sources]
        counts: Counter[str] = Counter()
        counts += Counter(
            long=sum(len(source) > self.max_length for source in sources),
            unknown=sum(source.count(UNKNOWN) for source in sources),
        )
        for k, (owner, part) in enumerate(parts):
            tokens = [token for token in (_merged(said[k]) if self.search.upsample else said[k]) if token != BLANK]
            repeats = sum(a == b for a, b in pairwise(tokens))
            counts.update(positions=len(said[k]), blanks=said[k].count(BLANK), tokens=len(tokens), repeats=repeats)
            if isinstance(self.search, BeamSearch) and len(tokens) == length_limit(len(part)):
                counts["cut"] += 1
            outputs[owner] += _merged(tokens) if self.merge_repeats else tokens
        return outputs, counts

    def warn_of(self, counts: Counter[str]) -> None:
        # `counts` are the sum of what `translate` returned.
        problems = {
            "unknown": "token(s) of the input are unknown to the vocabulary",
            "long": f"line(s) longer than {self.max_length} tokens were translated in parts",
            "cut": "translation(s) were cut at twice their source's length, plus 10 tokens",
        }
        for name in filter(counts.get, problems):
            log.warning(f"{counts[name]:,} {problems[name]}.")

    def _parts(self, source: list[int]) -> list[list[int]]:
        n_parts = -(-len(source) // self.max_length)
        return [source[k * len(source) // n_parts : (k + 1) * len(source) // n_parts] for k in range(n_parts)]

    def _search(self, model: Any, sources: list[list[int]], steady: bool) -> list[list[int]]:
        device = next(model.parameters()).device
        padded = pad_sequence([torch.tensor(source) for source in sources], batch_first=True, padding_value=PAD)
        found = self.search(model, padded.to(device), torch.tensor(list(map(len, sources)), device=device))
        alone = replace(self, search=self.search.for_close_calls)
        redoes = steady and (len(sources) > 1 or alone != self)
        return [
            alone._search(model, [source], False)[0] if redoes and margin < CLOSE_CALL else row[:n]
            for source, row, n, margin in zip(sources, *(values.tolist() for values in found), strict=True)
        ]


def _merged(tokens: list[int]) -> list[int]:
    return [token for token, _ in groupby(tokens)]


# How fast a model translates, from source ids to output ids.

Sources = list[list[int]]


def measure_speed(translate: Callable[[Sources], object], sources: Sources, n_alone: int) -> dict[str, float]:
    """Time all sources in batches, and `n_alone` evenly spaced ones one at a time.

    `translate` returns lists, so a GPU has finished by then. Evaluation has just warmed up the batches.
    """

    def seconds(some: Sources) -> float:
        start = time.perf_counter()
        translate(some)
        return time.perf_counter() - start

    in_batches = seconds(sources)
    chosen = np.linspace(0, len(sources) - 1, min(n_alone, len(sources))).round().astype(int).tolist()
    _, *alone = (1e3 * seconds([sources[k]]) for k in [0, *chosen])  # The first warms up.
    return {
        "latency_ms": float(np.mean(alone)),
        "sentences_per_s": len(sources) / in_batches,
        "median_latency_ms": float(np.median(alone)),
        "p95_latency_ms": float(np.percentile(alone, 95)),
    }
