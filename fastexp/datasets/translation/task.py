"""Training, scoring and running a translation model."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import nn

from fastexp.datasets.base import BaseTask
from fastexp.datasets.parallel import batched
from fastexp.datasets.translation.batches import TranslationBatch
from fastexp.datasets.translation.decoding import BeamSearch, Decoder, MaskPredict, measure_speed
from fastexp.datasets.translation.objective import UPSAMPLED, Inputs, NextToken, Objective, check_inputs_fit
from fastexp.datasets.translation.vocabulary import Segmentation, Vocabulary, detect, join, load_vocabulary
from fastexp.formats.tables import TABLE_ENDING
from fastexp.formats.text import read_lines
from fastexp.metrics.translation import BleuTokenizer, choose_tokenizer, translation_scores
from fastexp.protocols import ModelMembers, Monitor, Scores, StepOutput
from fastexp.support.errors import ArgumentError, InputError, check_range
from fastexp.support.files import atomic_write
from fastexp.support.terminal import log, progress

STRETCH_FOR_BLANKS = 1.05
STRETCH_STEP, MOST_STRETCH_STEPS = 0.025, 12
LEAST_GAIN_BLEU = 0.05
LINES_PER_BLOCK = 4096
USUAL_BEAM = 5


class Translated(NamedTuple):
    hypotheses: list[str]
    references: list[str]
    counts: Counter[str]


class TranslationTask(BaseTask):
    """Train, decode and score a translation model. Other arguments are those of `BaseTask`.

    A model with a method `next_logits` is autoregressive, and takes `beam` and `length_penalty` in place of the keys
    from `inputs` to `passes`.

    Args:
        head: The output that the loss trains: "tokens" (one position per target), "tokens_and_blanks" (positions may
            be blank, as in AXE) or "upsampled_tokens" (`upsample` positions per source token, decoded as CTC).
        vocabulary: The serialised vocabulary, a uint8 array from the dataset's `info`.
        max_length: In tokens. A longer source is translated in equal parts.
        total_steps: The number of training steps, over which the glancing ratio changes linearly.
        inputs: The targets revealed to the decoder in training: none ("masked"), a random subset ("cmlm"), a random
            subset that costs nothing at its own positions ("observed"), or as in GLAT ("glancing").
        glance_from, glance_to: The tokens revealed per mispredicted token, at the first step and at the last.
        upsample: CTC's output positions per source token.
        length_weight: The weight of the length predictor's loss.
        length_stretch: A factor on the predicted length. None tunes it on the validation split after training; until
            then it is 1.05 for "tokens_and_blanks", and otherwise 1.
        length_beam: The number of candidate lengths to decode. The highest mean log-probability wins.
        passes: The number of mask-predict iterations.
        beam: The number of hypotheses in beam search. 1 is greedy decoding.
        length_penalty: A hypothesis's log-probability is divided by its length to this power.
        merge_repeats: Whether to collapse repeated adjacent tokens in the output.
        bleu_tokenizer: Any of sacreBLEU's tokenizers. None chooses by `target_language` and by the references.
        target_language: Such as "en", "zh" or "ja".
        timed_sentences: How many sentences are translated one at a time, to measure the latency.
    """

    heads = ("tokens_and_blanks", "tokens", UPSAMPLED)
    warm_start_facts = ("vocabulary",)
    headline_metrics = ("bleu", "chrf")
    monitor = Monitor("bleu", maximize=True)
    eval_batch_size = 1024
    model: Any

    def __init__(
        self,
        model: nn.Module,
        loss: nn.Module | None,
        *,
        head: str,
        vocabulary: NDArray[np.uint8],
        max_length: int,
        total_steps: int = 1,
        inputs: Inputs = "masked",
        glance_from: float = 0.5,
        glance_to: float = 0.3,
        upsample: int = 2,
        length_weight: float = 0.1,
        length_stretch: float | None = None,
        length_beam: int = 1,
        passes: int = 1,
        merge_repeats: bool = False,
        bleu_tokenizer: BleuTokenizer | None = None,
        target_language: str | None = None,
        timed_sentences: int = 100,
        beam: int = USUAL_BEAM,
        length_penalty: float = 1.0,
    ) -> None:
        super().__init__(model, loss)
        check_range("glance_from", glance_from, at_least=0, at_most=1)
        check_range("glance_to", glance_to, at_least=0, at_most=1)
        check_range("upsample", upsample, at_least=1, at_most=16)
        check_range("length_weight", length_weight, at_least=0)
        check_range("length_stretch", length_stretch, above=0, at_most=4)
        check_range("length_beam", length_beam, at_least=1, at_most=64)
        check_range("passes", passes, at_least=1, at_most=1000)
        check_range("beam", beam, at_least=1, at_most=1000)
        check_range("length_penalty", length_penalty, at_least=0, at_most=10)
        self.is_autoregressive = ModelMembers(model).next_logits is not None
        of_length = {"length_beam": length_beam > 1, "length_stretch": length_stretch not in (None, 1)}
        if self.is_autoregressive:
            _refuse_keys(of_length | {"inputs": inputs != "masked", "passes": passes > 1}, "an autoregressive model")
        else:
            _refuse_keys(
                {"beam": beam != USUAL_BEAM, "length_penalty": length_penalty != 1},
                "a non-autoregressive model, whose beam is length_beam",
            )
            _refuse_keys(of_length if head == UPSAMPLED else {}, "CTC, which predicts no length")
        if passes > 1 and inputs == "masked":
            log.warning(
                f"task.passes={passes} feeds predicted tokens back to the decoder, but it is trained on fully masked "
                "inputs. Expect worse output; train with task.inputs=cmlm or glancing."
            )
        check_range("timed_sentences", timed_sentences, at_least=1)
        self.timed_sentences = timed_sentences
        if bleu_tokenizer and loss is not None:  # Prediction scores nothing, and so needs no MeCab.
            choose_tokenizer(bleu_tokenizer, None, [])
        self.bleu_tokenizer, self.target_language = bleu_tokenizer, target_language
        self.vocabulary: Vocabulary = load_vocabulary(vocabulary)
        search = MaskPredict(
            allow_blanks=head != "tokens",
            length_stretch=length_stretch or (STRETCH_FOR_BLANKS if head == "tokens_and_blanks" else 1.0),
            length_beam=length_beam,
            passes=passes,
            upsample=upsample if head == UPSAMPLED else None,
        )
        self._tunes_stretch = length_stretch is None and head != UPSAMPLED
        self._objective: Objective | NextToken
        if self.is_autoregressive:
            self.decoder = Decoder(BeamSearch(beam, length_penalty), max_length, merge_repeats)
            self._objective = NextToken(self.model, loss)
        else:
            self.decoder = Decoder(search, max_length, merge_repeats)
            ratios = glance_from, glance_to
            self._objective = Objective(self.model, loss, search, inputs, length_weight, ratios, total_steps)

    @staticmethod
    def check_fit(keys: Mapping[str, Any], head: str, loss: Any) -> None:
        """Raise if `inputs` in the task's config `keys` does not work with the `head` or the `loss` class."""
        check_inputs_fit(keys.get("inputs", "masked"), head, loss)

    def counts(self, batch: TranslationBatch) -> dict[str, int]:
        """Count the batch's scored tokens, and its sentences (for CTC, those skipped as unalignable)."""
        return self._objective.counts(batch)

    def forward(self, batch: TranslationBatch, step: int) -> StepOutput:
        """Return the batch's summed token loss and, except for CTC, its weighted length loss. `step` counts from 1."""
        return self._objective(batch, step)

    def infer(self, batch: TranslationBatch) -> Translated:
        """Translate a validation or test batch. Return the detokenised hypotheses, the references and token counts."""
        outputs, counts = self.decoder.translate(self.model, _sources(batch), steady=self.is_autoregressive)
        counts.update(outputs=sum(map(len, outputs)), targets=int(batch.target_lengths.sum()))
        return Translated([self.vocabulary.decode(tokens) for tokens in outputs], batch.references, counts)

    def score(self, inferred: Sequence[Translated]) -> Scores:
        """Compute `bleu`, `chrf`, `blank_rate`, `repeat_rate` and `length_ratio` from a split's `infer` results."""
        hypotheses = [text for batch in inferred for text in batch.hypotheses]
        references = [text for batch in inferred for text in batch.references]
        counts = sum((batch.counts for batch in inferred), Counter[str]())
        self.bleu_tokenizer = choose_tokenizer(self.bleu_tokenizer, self.target_language, references)  # Once for all.
        scores = translation_scores(hypotheses, references, bleu_tokenizer=self.bleu_tokenizer)
        scores.values.update(
            blank_rate=counts["blanks"] / counts["positions"],
            repeat_rate=counts["repeats"] / max(counts["tokens"], 1),
            length_ratio=counts["outputs"] / counts["targets"],
        )
        return scores

    def time_inference(self, batch: TranslationBatch) -> dict[str, float]:
        """Return the milliseconds for a sentence on its own, and the sentences per second in batches."""
        return measure_speed(partial(self.decoder.translate, self.model), _sources(batch), self.timed_sentences)

    def tune(self, validate: Callable[[], float], score: float) -> dict[str, float]:
        """Raise `length_stretch` while `validate()` improves on the BLEU `score`, or else lower it. Return the best."""
        decoder = self.decoder
        if not self._tunes_stretch or not isinstance(first := decoder.search, MaskPredict):
            return {}
        best = first
        for step in (STRETCH_STEP, -STRETCH_STEP):
            for k in range(1, MOST_STRETCH_STEPS + 1):
                search = replace(first, length_stretch=round(first.length_stretch + k * step, 6))
                self.decoder = replace(decoder, search=search)
                if (gain := validate() - score) > 0:
                    best, score = search, score + gain
                if gain < LEAST_GAIN_BLEU:
                    break
            if best is not first:
                break
        self.decoder = replace(decoder, search=best)
        return {"length_stretch": best.length_stretch}

    def predict(self, source: Path, output: Path, batch_size: int | None = None) -> None:
        """Translate each line of `source`, even an empty one, to a line of `output`, at most `batch_size` at a time."""
        if re.search(f"{TABLE_ENDING}$", source.name, re.IGNORECASE):
            raise InputError(f"{source} is named like a table. Pass only the source text, in a file that ends in .txt.")
        n_lines, totals = 0, Counter[str]()
        with atomic_write(output) as file, progress("Translating", None) as advance:
            for block in batched(read_lines(source), LINES_PER_BLOCK):
                if not n_lines:
                    to_join = self._pieces_to_join(source, block)
                sources = self.vocabulary.encode([join(line, to_join) for line in block])
                outputs, counts = self.decoder.translate(self.model, sources, batch_size, steady=True)
                totals += counts
                file.write("".join(f"{self.vocabulary.decode(tokens)}\n" for tokens in outputs).encode())
                n_lines += len(block)
                advance(len(block), "")
        self.decoder.warn_of(totals)
        log.info(f"Wrote {n_lines:,} lines to {output}")

    def _pieces_to_join(self, source: Path, lines: list[str]) -> Segmentation:
        """Return the segmentation to undo, for a model that cuts its text itself. Any other must get its own."""
        found, expected = detect(lines), self.vocabulary.segmentation
        may_have_no_cut = (found, expected) == ("none", "subword_nmt") and len(lines) < 100
        if found == expected or may_have_no_cut or not any(lines):
            return "none"
        if expected != "none":
            raise InputError(
                f"{source} has the segmentation {found}, but the model expects {expected}. Cut it that way."
            )
        log.info(f"The text's pieces ({found}) are joined, and cut anew by the model's vocabulary.")
        return found


def _sources(batch: TranslationBatch) -> list[list[int]]:
    return [row[:n].tolist() for row, n in zip(batch.sources.cpu(), batch.source_lengths.tolist(), strict=True)]


def _refuse_keys(are_set: Mapping[str, bool], what: str) -> None:
    for key, is_set in are_set.items():
        if is_set:
            raise ArgumentError(f"{key} cannot be set for {what}.")
