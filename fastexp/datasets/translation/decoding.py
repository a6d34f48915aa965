"""One-pass decoding: predict a length, stretch it, take the best token at each position, and tidy up."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

import torch
from torch.nn.utils.rnn import pad_sequence

from fastexp.datasets.translation.vocabulary import BLANK, MASK, PAD
from fastexp.models import NATransformer
from fastexp.samplers import TokenBudgetSampler

TOKENS_PER_BATCH = 2048


@dataclass(frozen=True)
class Decoder:
    max_length: int
    length_stretch: float
    merge_repeats: bool
    allow_blanks: bool

    @torch.no_grad()
    def translate(
        self, model: NATransformer, sources: Sequence[list[int]], batch_size: int | None = None
    ) -> tuple[list[list[int]], Counter[str]]:
        """One output for each source, and counts of what the model did.

        An empty source gives an empty output. One longer than `max_length` is translated in equal parts.
        """
        parts = [(owner, part) for owner, source in enumerate(sources) for part in self._parts(source)]
        positions: dict[int, list[int]] = {}
        if parts:
            budget = max(TOKENS_PER_BATCH, self.max_length)
            for batch in TokenBudgetSampler([len(part) for _, part in parts], budget, max_sentences=batch_size):
                positions.update(zip(batch, self._best_tokens(model, [parts[k][1] for k in batch]), strict=True))

        outputs: list[list[int]] = [[] for _ in sources]
        counts: Counter[str] = Counter()
        for k, (owner, _) in enumerate(parts):
            tokens = [token for token in positions[k] if token != BLANK]
            counts.update(
                positions=len(positions[k]), tokens=len(tokens), repeats=sum(a == b for a, b in pairwise(tokens))
            )
            outputs[owner] += [token for token, _ in groupby(tokens)] if self.merge_repeats else tokens
        return outputs, counts

    def _parts(self, source: list[int]) -> list[list[int]]:
        n_parts = -(-len(source) // self.max_length)
        return [source[k * len(source) // n_parts : (k + 1) * len(source) // n_parts] for k in range(n_parts)]

    def _best_tokens(self, model: NATransformer, sources: list[list[int]]) -> list[list[int]]:
        device = next(model.parameters()).device
        tokens = pad_sequence([torch.tensor(source) for source in sources], batch_first=True, padding_value=PAD)
        source_lengths = torch.tensor([len(source) for source in sources], device=device)
        states, length_logits = model.encode(tokens.to(device), source_lengths)

        # The median is steadier than the likeliest length. The small margin keeps 1.1 * 10 from rounding up to 12.
        median = (length_logits.float().softmax(-1).cumsum(-1) < 0.5).sum(-1).clamp(min=1)
        lengths = (median * self.length_stretch - 1e-3).ceil().long().clamp(min=1)
        logits = model.decode(states, source_lengths, lengths)
        logits[..., [PAD, MASK] if self.allow_blanks else [PAD, MASK, BLANK]] = -torch.inf
        return [row[:length] for row, length in zip(logits.argmax(-1).tolist(), lengths.tolist(), strict=True)]
