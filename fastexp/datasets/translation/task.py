"""Training, scoring and running a one-pass translation model."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import nn
from torch.optim import Optimizer

from fastexp.datasets.translation.decoding import Decoder
from fastexp.datasets.translation.split import TranslationBatch
from fastexp.datasets.translation.vocabulary import Vocabulary
from fastexp.metrics.translation import BleuTokenizer, translation_scores
from fastexp.models import NATransformer
from fastexp.protocols import Monitor, Scores, StepOutput
from fastexp.support.errors import check_range
from fastexp.support.files import atomic_write
from fastexp.support.terminal import log, progress
from fastexp.support.text import read_lines

STRETCH_FOR_BLANKS = 1.05
LINES_PER_BLOCK = 4096


class Translated(NamedTuple):
    hypotheses: list[str]
    references: list[str]
    counts: Counter[str]


class TranslationTask(nn.Module):
    """The model is trained with as many positions as there are targets, none of which it is shown.

    Args:
        head: "tokens_and_blanks" if the loss teaches the model to leave positions blank, otherwise "tokens".
        length_weight: The weight of the length predictor's cross entropy.
        length_stretch: Multiplies the predicted length. None makes room for blanks where the head has them.
        merge_repeats: Whether equal neighbouring tokens become one.
    """

    heads = ("tokens_and_blanks", "tokens")
    headline_metrics = ("bleu", "chrf")
    monitor = Monitor("bleu", maximize=True)
    couples_rows = False
    eval_batch_size = 1024

    def __init__(
        self,
        model: nn.Module,
        loss: nn.Module | None,
        *,
        head: str,
        vocabulary: NDArray[np.uint8],
        max_length: int,
        length_weight: float = 0.1,
        length_stretch: float | None = None,
        merge_repeats: bool = False,
        bleu_tokenizer: BleuTokenizer = "13a",
    ) -> None:
        super().__init__()
        check_range("length_weight", length_weight, at_least=0)
        check_range("length_stretch", length_stretch, above=0, at_most=4)
        self.model = cast(NATransformer, model)
        self.loss = loss
        self.length_weight = length_weight
        self.bleu_tokenizer = bleu_tokenizer
        self.vocabulary = Vocabulary(vocabulary)
        has_blanks = head == "tokens_and_blanks"
        stretch = length_stretch or (STRETCH_FOR_BLANKS if has_blanks else 1.0)
        self.decoder = Decoder(max_length, stretch, merge_repeats, allow_blanks=has_blanks)

    def counts(self, batch: TranslationBatch) -> dict[str, int]:
        return {"tokens": int(batch.target_lengths.sum()), "length": len(batch.targets)}

    def forward(self, batch: TranslationBatch, step: int) -> StepOutput:
        assert self.loss is not None, "A task that was built for prediction cannot train."
        lengths = batch.target_lengths
        logits, length_logits = self.model(batch.sources, batch.source_lengths, lengths, batch.targets.shape[1])
        token_loss = self.loss(logits, batch.targets, lengths, lengths)
        length_loss = F.cross_entropy(length_logits.float(), lengths, reduction="sum")
        return StepOutput(
            sums={"tokens": token_loss.float() * lengths.sum(), "length": self.length_weight * length_loss},
            stats={"token_loss": token_loss.detach(), "length_loss": length_loss.detach() / len(lengths)},
        )

    def optimizers(self, make: Callable[[Iterable[nn.Parameter]], Optimizer]) -> list[Optimizer]:
        return [make(self.parameters())]

    def infer(self, batch: TranslationBatch) -> Translated:
        sources = [row[:n].tolist() for row, n in zip(batch.sources.cpu(), batch.source_lengths.tolist(), strict=True)]
        outputs, counts = self.decoder.translate(self.model, sources)
        counts.update(outputs=sum(map(len, outputs)), targets=int(batch.target_lengths.sum()))
        return Translated([self.vocabulary.decode(tokens) for tokens in outputs], batch.references, counts)

    def score(self, inferred: Sequence[Translated]) -> Scores:
        hypotheses = [text for batch in inferred for text in batch.hypotheses]
        references = [text for batch in inferred for text in batch.references]
        counts = sum((batch.counts for batch in inferred), Counter[str]())
        scores = translation_scores(hypotheses, references, bleu_tokenizer=self.bleu_tokenizer)
        scores.values.update(
            blank_rate=1 - counts["tokens"] / counts["positions"],
            repeat_rate=counts["repeats"] / max(counts["tokens"], 1),
            length_ratio=counts["outputs"] / counts["targets"],
        )
        return scores

    def predict(self, source: Path, output: Path, batch_size: int | None = None) -> None:
        """Write one line for each line of `source`, empty ones included."""
        lines = read_lines(source)
        n_lines = n_long = 0
        with atomic_write(output) as file, progress("Translating", None) as advance:
            while block := list(islice(lines, LINES_PER_BLOCK)):
                sources = self.vocabulary.encode(block)
                outputs, _ = self.decoder.translate(self.model, sources, batch_size)
                file.write("".join(f"{self.vocabulary.decode(tokens)}\n" for tokens in outputs).encode())
                n_lines += len(block)
                n_long += sum(len(tokens) > self.decoder.max_length for tokens in sources)
                advance(len(block), "")
        if n_long:
            log.warning(f"{n_long:,} line(s) longer than {self.decoder.max_length} tokens were translated in parts.")
        log.info(f"Wrote {n_lines:,} lines to {output}")
