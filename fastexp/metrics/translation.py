"""Corpus BLEU and chrF, by sacreBLEU."""

from collections.abc import Sequence
from typing import Literal, get_args

from fastexp.protocols import Scores
from fastexp.support.errors import ArgumentError, check_choice

BleuTokenizer = Literal["13a", "intl", "zh", "char", "none"]
"""The sacreBLEU tokenizers that need no download and no extra package."""


def translation_scores(
    hypotheses: Sequence[str], references: Sequence[str], *, bleu_tokenizer: BleuTokenizer = "13a"
) -> Scores:
    """Compute corpus-level BLEU and chrF with sacreBLEU.

    Args:
        hypotheses: The detokenised translations.
        references: One detokenised reference for each hypothesis.
        bleu_tokenizer: The tokenizer for BLEU: "13a", "intl", "zh", "char" or "none".

    Returns:
        The values `bleu` and `chrf`, from 0 to 100, and the sacreBLEU signature of each.
    """
    from sacrebleu.metrics import BLEU, CHRF

    check_choice("bleu_tokenizer", bleu_tokenizer, get_args(BleuTokenizer))
    if len(hypotheses) != len(references) or not references:
        raise ArgumentError(
            f"hypotheses and references need the same, non-zero length, not {len(hypotheses)} and {len(references)}."
        )
    # `force` silences a warning about full stops that stand alone, as they do in an untrained model's output.
    metrics = {"bleu": BLEU(tokenize=bleu_tokenizer, force=True), "chrf": CHRF()}
    values = {name: float(metric.corpus_score(hypotheses, [references]).score) for name, metric in metrics.items()}
    return Scores(values, {name: str(metric.get_signature()) for name, metric in metrics.items()})
