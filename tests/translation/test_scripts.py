"""Targets in any script survive the vocabulary, and are scored with a tokenizer that suits them."""

# ruff: noqa: RUF001

import random
import sys
from importlib.util import find_spec

import pyarrow as pa
import pytest
import sentencepiece
import yaml

from fastexp import InputError
from fastexp.datasets import TranslationDataset
from fastexp.datasets.translation import words
from fastexp.datasets.translation.vocabulary import SentencePieces, load_vocabulary
from fastexp.metrics import translation_scores

TEXTS = {
    "zh": ["你好，世界！我们今天去公园（北门）。", "他问：“这是ＡＢＣ公司吗？”", "饕餮的价格是１２元……"],
    "ja": ["今日は、いい天気ですね！（晴れ）", "ｶﾀｶﾅと全角ＡＢＣ　を使います。", "薔薇は①番の棚にありますか？"],
    "de": ["Die Fläche ist 3 m² groß …", "Er kauft ½ Liter ﬁne Milch .", "Señor Ångström zahlt 5 € dafür ."],
}


@pytest.fixture
def corpus(tmp_path):
    """The last target has characters that training never sees."""

    def write(language):
        for split, targets in {"train": TEXTS[language][:2] * 6, "valid": TEXTS[language]}.items():
            (tmp_path / f"{split}.{language}").write_text("\n".join(targets), "utf-8")
            (tmp_path / f"{split}.en").write_text("\n".join(f"line {k}" for k in range(len(targets))))
        return [f"dataset.path={tmp_path}", "dataset.source=en", f"dataset.target={language}"]

    return write


@pytest.mark.parametrize("language", TEXTS)
def test_a_reference_scores_100_after_a_round_trip(corpus, tmp_path, language):
    corpus(language)
    kept, normalised = (TranslationDataset(tmp_path, source="en", target=language, lossless=x) for x in ("auto", False))
    scores = []
    for dataset in (kept, normalised):
        vocabulary, split = load_vocabulary(dataset.info["vocabulary"]), dataset.open("val")
        hypotheses = [vocabulary.decode(item.targets.tolist()) for item in split]
        scores.append(translation_scores(hypotheses, TEXTS[language], language=language).values)
    assert scores[0] == pytest.approx({"bleu": 100, "chrf": 100})
    assert scores[1]["bleu"] < 90
    assert not any("reproduce" in note for note in kept.prepare().notes)
    assert "12 target(s) that the vocabulary cannot reproduce" in " ".join(normalised.prepare().notes)


def test_text_that_nfkc_keeps_has_the_vocabulary_that_it_always_had():
    auto, released = (TranslationDataset(vocab_size=120, lossless=x).prepare() for x in ("auto", False))
    assert auto.fingerprint == released.fingerprint


def test_a_run_from_before_the_key_resumes_with_its_vocabulary(cli, corpus):
    run = cli.nat(*corpus("de"), "dataset.lossless=false").succeeded()
    config = yaml.safe_load((run.folder / "run.yaml").read_text())
    del config["dataset"]["lossless"], config["overwrite"]
    (run.folder / "run.yaml").write_text(yaml.safe_dump(config))
    again = cli.train("--config-dir", run.folder, "--config-name", "run").succeeded()
    cli.run("train", f"resume={run.folder}", "trainer.max_steps=6").succeeded()
    new = cli.nat(*corpus("de"), "~dataset.lossless").succeeded()
    cli.run("train", f"resume={new.folder}", "trainer.max_steps=6").succeeded()
    old, *others = (x.result()["data"]["fingerprint"] for x in (run, again, new))
    assert [old == other for other in others] == [True, False]


@pytest.mark.parametrize(
    ("language", "tokenizer"),
    [
        ("zh-CN", "zh"),
        ("zho_Hans", "zh"),
        ("en", "zh"),
        (None, "zh"),
        ("ja", "ja-mecab" if find_spec("MeCab") else "char"),
    ],
)
def test_the_tokenizer_follows_the_language(caplog, language, tokenizer):
    scores = translation_scores(TEXTS["zh"], TEXTS["zh"], language=language)
    assert f"tok:{tokenizer}" in scores.signatures["bleu"]
    assert "means little" not in caplog.text


@pytest.mark.parametrize(
    ("text", "tokenizer"),
    [
        (["ฉันไปโรงเรียนทุกวัน"], "char"),
        (TEXTS["ja"], "ja-mecab" if find_spec("MeCab") else "char"),
        (["The word 東京 means the eastern capital."], "13a"),
    ],
)
def test_the_tokenizer_follows_the_text(text, tokenizer):
    scores = translation_scores(text, text)
    assert f"tok:{tokenizer}" in scores.signatures["bleu"]
    assert scores.values["bleu"] == pytest.approx(100)


def test_without_mecab_only_a_choice_by_language_counts_characters(monkeypatch, caplog):
    monkeypatch.setattr("sacrebleu.tokenizers.tokenizer_ja_mecab.MeCab", None)
    assert "tok:char" in translation_scores(TEXTS["ja"], TEXTS["ja"], language="ja").signatures["bleu"]
    assert "sacrebleu[ja]" in caplog.text
    with pytest.raises(InputError, match=r"sacrebleu\[ja\]"):
        translation_scores(TEXTS["ja"], TEXTS["ja"], bleu_tokenizer="ja-mecab")


def test_a_run_scores_with_its_languages_tokenizer(cli, corpus):
    assert "tok:zh" in cli.nat(*corpus("zh")).succeeded().result()["signatures"]["bleu"]
    cli.nat("task.bleu_tokenizer=13b").refused("task.bleu_tokenizer must be one of", "ja-mecab")


@pytest.mark.parametrize("compiled_from", [0, 1 << 30])
@pytest.mark.parametrize("lossless", [False, True])
def test_the_word_cache_encodes_as_sentencepiece_does_word_by_word(monkeypatch, lossless, compiled_from):
    monkeypatch.setattr(words, "MAX_WORDS", 100)
    monkeypatch.setattr("fastexp.datasets.translation.vocabulary.WORDS_AT_ONCE", 3)
    monkeypatch.setattr("fastexp.datasets.translation.vocabulary.COMPILED_FROM_BYTES", compiled_from)
    spaces = [chr(code) for code in range(sys.maxunicode) if chr(code).isspace()]
    letters, generator = [*"aabbccé£ᚠ—‘、あ²😀▁\u200b", *spaces], random.Random(0)
    lines = ["".join(generator.choices(letters, k=generator.randrange(30))) for _ in range(600)]
    vocabulary = SentencePieces.train(["ab abc é あ", "cab ba"], 30, 1.0, lossless=lossless)
    model = sentencepiece.SentencePieceProcessor(model_proto=vocabulary.content)
    for block in (lines[:200], [], [""], lines[200:]):
        expected = [[token for word in line.split() for token in model.encode(word)] for line in block]
        assert vocabulary.encode(block) == expected
        altered = [vocabulary.decode(ids).split() != line.split() for ids, line in zip(expected, block, strict=True)]
        found = vocabulary.encode_flat(pa.array(block, pa.string()))
        assert [part.tolist() for part in found] == [
            [t for ids in expected for t in ids],
            list(map(len, expected)),
            altered,
        ]


@pytest.mark.parametrize("segmented", [False, True])
def test_compiled_and_plain_tokenising_fill_the_same_store(tmp_path, monkeypatch, segmented):
    lines = [f"wort{k % 7} {'zu@@ ' * segmented}sammen{k % 11} é²{k}" for k in range(120)]
    for name in ("train.de", "train.en"):
        (tmp_path / name).write_text("\n".join(lines), encoding="utf-8")
    fingerprints = set()
    for compiled_from in (0, 1 << 30):
        monkeypatch.setattr("fastexp.datasets.translation.vocabulary.COMPILED_FROM_BYTES", compiled_from)
        dataset = TranslationDataset(tmp_path, vocab_size=60, cache_dir=tmp_path / f".cache{compiled_from}")
        fingerprints.add(dataset.prepare().fingerprint)
    assert len(fingerprints) == 1
