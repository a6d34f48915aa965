"""Corpus BLEU and chrF, by sacreBLEU."""

import re
from collections.abc import Sequence
from typing import Any

from fastexp.protocols import Scores
from fastexp.support.errors import ArgumentError, check_choice
from fastexp.support.terminal import log

BleuTokenizer = str
"""Any that sacreBLEU offers."""
TOKENIZERS = {
    **dict.fromkeys(("zh", "zho", "chi", "cmn", "yue", "chinese"), "zh"),
    **dict.fromkeys(("ja", "jp", "jpn", "japanese"), "ja-mecab"),
    **dict.fromkeys(("ko", "kor", "korean"), "ko-mecab"),
}
"""sacreBLEU's own choices, by the usual names of those languages. Any other gets 13a."""
KANA, HAN = "\u3040-\u30ff", "\u3400-\u9fff"
UNSPACED = f"\u0e00-\u109f\u1780-\u17ff{KANA}{HAN}"
"""Thai, Lao, Tibetan, Burmese, Khmer, Japanese and Chinese, which have no spaces between words."""
UNSPACED_SHARE, KANA_SHARE = 0.3, 0.1


def translation_scores(
    hypotheses: Sequence[str],
    references: Sequence[str],
    *,
    bleu_tokenizer: BleuTokenizer | None = None,
    language: str | None = None,
) -> Scores:
    """Compute corpus-level BLEU and chrF with sacreBLEU.

    Args:
        hypotheses: The detokenised translations.
        references: One detokenised reference for each hypothesis.
        bleu_tokenizer: Any of sacreBLEU's, such as "13a", "intl", "zh", "ja-mecab", "char" or "none". None
            chooses by `language` as sacreBLEU does, and else by the references' script: "zh" for Chinese, "ja-mecab"
            for Japanese, "char" for other text without spaces, and otherwise "13a". Without MeCab, it takes "char".
        language: That of the references, such as "en", "zh-CN" or "jpn_Jpan".

    Returns:
        The values `bleu` and `chrf`, from 0 to 100, and the sacreBLEU signature of each.
    """
    from sacrebleu.metrics import CHRF

    tokenizer = choose_tokenizer(bleu_tokenizer, language, references)
    if len(hypotheses) != len(references) or not references:
        raise ArgumentError(
            f"hypotheses and references need the same, non-zero length, not {len(hypotheses)} and {len(references)}."
        )
    if tokenizer in ("13a", "intl", "none") and _tokenizer_for(references) != "13a":
        log.warning(
            f"The references have no spaces between words, so BLEU with the tokenizer {tokenizer} means little. "
            "Set bleu_tokenizer to char, or for Chinese to zh, or for Japanese to ja-mecab."
        )
    metrics = {"bleu": _bleu(tokenizer), "chrf": CHRF()}
    values = {name: float(metric.corpus_score(hypotheses, [references]).score) for name, metric in metrics.items()}
    return Scores(values, {name: str(metric.get_signature()) for name, metric in metrics.items()})


def choose_tokenizer(given: BleuTokenizer | None, language: str | None, references: Sequence[str]) -> BleuTokenizer:
    """Return one that works here, or raise."""
    from sacrebleu.metrics import BLEU

    tokenizer = given or TOKENIZERS.get(re.split(r"[\W_]", (language or "").lower())[0]) or _tokenizer_for(references)
    check_choice("bleu_tokenizer", tokenizer, list(BLEU.TOKENIZERS))
    try:
        _bleu(tokenizer)
    except (RuntimeError, ImportError, OSError, SystemExit) as error:  # It exits where it cannot download a model.
        cure = (
            f"pip install 'sacrebleu[{tokenizer[:2]}]'"
            if tokenizer.endswith("mecab")
            else "it needs to download a model once"
        )
        if given:
            raise ArgumentError(f"bleu_tokenizer {tokenizer} cannot be loaded: {cure}") from error
        log.warning(f"BLEU counts characters, so it is not comparable with {tokenizer}'s. For that one: {cure}")
        return "char"
    return tokenizer


def _tokenizer_for(references: Sequence[str]) -> BleuTokenizer:
    text = "".join("".join(references).split())
    n_unspaced, n_kana, n_han = (len(re.findall(f"[{script}]", text)) for script in (UNSPACED, KANA, HAN))
    if n_unspaced <= UNSPACED_SHARE * len(text):
        return "13a"
    if n_kana > KANA_SHARE * n_unspaced:
        return "ja-mecab"
    return "zh" if 2 * n_han > n_unspaced else "char"


def _bleu(tokenizer: BleuTokenizer) -> Any:
    from sacrebleu.metrics import BLEU

    # `force` silences a warning about full stops that stand alone, as they do in an untrained model's output.
    return BLEU(tokenize=tokenizer, force=True)
