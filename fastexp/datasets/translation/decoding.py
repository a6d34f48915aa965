"""Decoding any number of sentences: splitting long ones, batching, and removing blanks and repeats."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from fastexp.datasets.translation.beam import BeamSearch, length_limit
from fastexp.datasets.translation.search import Search
from fastexp.datasets.translation.vocabulary import BLANK, PAD, UNKNOWN
from fastexp.samplers import TokenBudgetSampler
from fastexp.support.terminal import log

POSITIONS_PER_BATCH = 2048
CLOSE_CALL = 2e-4
"""A logit margin: 20 times the largest float32 change that batch shape caused in the trained Multi30k models."""


@dataclass(frozen=True)
class Decoder:
    search: Search | BeamSearch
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
        """`counts` are the sum of what `translate` returned."""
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
