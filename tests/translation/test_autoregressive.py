from dataclasses import replace
from itertools import product

import pytest
import torch

from fastexp.datasets import TranslationDataset
from fastexp.datasets.translation import decoding, distilling
from fastexp.datasets.translation.decoding import BeamSearch, Decoder
from fastexp.datasets.translation.vocabulary import END, PAD, START
from fastexp.models import AutoregressiveTransformer
from fastexp.models.autoregressive import KeyValueCache

AUTOREGRESSIVE = ["model=autoregressive", "loss=cross_entropy", "task.beam=2", "dataset.limit=12"]


def make_model(seed, vocab_size=9, impl="optimized"):
    """With a small table, an untrained model does not merely repeat its input, and ends now and then."""
    torch.manual_seed(seed)
    model = AutoregressiveTransformer(vocab_size, width=16, ffn_width=16, n_heads=4, impl=impl).eval()
    model.embedding.weight.data *= 0.2
    model.decoder.norm.weight.data *= 8
    return model.requires_grad_(False)


def make_sources(seed, vocab_size=9, count=7):
    generator = torch.manual_seed(seed)
    return [torch.randint(3, vocab_size, (1 + k % 4,), generator=generator).tolist() for k in range(count)]


def log_probs(model, source, tokens):
    """Of what follows each prefix, by the training pass."""
    return model(torch.tensor([source]), torch.tensor([len(source)]), torch.tensor([[START, *tokens]]))[0].log_softmax(
        -1
    )


def plain_beam(model, source, size, penalty):
    going, ended = [(0.0, [])], []
    for length in range(2 * len(source) + 11):
        allowed = [END] * (length > 0) + list(range(3, len(model.projection))) * (length < 2 * len(source) + 10)
        steps = [(score, tokens, log_probs(model, source, tokens)[-1].tolist()) for score, tokens in going]
        ranked = sorted(((s + p[t], [*tokens, t]) for s, tokens, p in steps for t in allowed), reverse=True)[: 2 * size]
        ended += [(score / len(tokens) ** penalty, tokens[:-1]) for score, tokens in ranked[:size] if tokens[-1] == END]
        going = [(score, tokens) for score, tokens in ranked if tokens[-1] != END][:size]
        if len(ended) >= size:
            break
    return max(ended)[1]


@pytest.mark.parametrize(("seed", "size", "penalty"), [(0, 1, 1), (1, 1, 1), (2, 2, 0), (3, 4, 1), (4, 8, 0.6)])
def test_both_sides_find_in_any_batch_what_a_plain_search_finds(seed, size, penalty):
    sources, decoder = make_sources(seed), Decoder(BeamSearch(size, penalty), 256)
    expected = [plain_beam(make_model(seed), source, size, penalty) for source in sources]
    for impl, batch_size in product(["reference", "optimized"], [None, 3, 1]):
        assert decoder.translate(make_model(seed, impl=impl), sources, batch_size)[0] == expected


@pytest.mark.parametrize("seed", range(3))
def test_a_beam_that_holds_all_strings_finds_the_best(monkeypatch, seed):
    monkeypatch.setattr(decoding, "length_limit", lambda lengths: 0 * lengths + 4)
    model, source = make_model(seed, 5), [3, 4]

    def score(tokens):
        return log_probs(model, source, tokens)[range(len(tokens) + 1), [*tokens, END]].mean()

    best = max((list(tokens) for n in range(1, 5) for tokens in product([3, 4], repeat=n)), key=score)
    assert Decoder(BeamSearch(40, 1), 256).translate(model, [source])[0] == [best]


def test_cached_logits_are_those_of_training():
    model, cache, prefixes = make_model(0), KeyValueCache(), torch.randint(3, 9, (2, 3, 6))
    sources, lengths = torch.tensor([[4, 5, 6], [7, PAD, PAD]]), torch.tensor([3, 1])
    found = [model.next_logits(*model.encode(sources, lengths), prefixes[..., : n + 1], cache) for n in range(6)]
    expected = model(sources.repeat_interleave(3, 0), lengths.repeat_interleave(3), prefixes.flatten(0, 1))
    torch.testing.assert_close(torch.stack(found, 2).flatten(0, 1), expected)


def test_a_close_call_is_decided_without_the_cache(monkeypatch):
    model, search = make_model(0), BeamSearch(1, 1)
    model.embedding.weight[4:] = model.embedding.weight[3]
    exact = model._newest_position
    monkeypatch.setattr(model, "_newest_position", lambda *arguments: -exact(*arguments))
    expected = Decoder(replace(search, caches=False), 256).translate(model, [[3]])[0]
    assert Decoder(search, 256).translate(model, [[3]])[0] != expected
    assert Decoder(search, 256).translate(model, [[3]], steady=True)[0] == expected


@pytest.mark.slow
def test_the_sweep_passes_and_reports_speed(cli):
    sweep = cli.nat("-m", *AUTOREGRESSIVE, "impl=reference,optimized").succeeded()
    assert sweep.pair["verdict"] == "identical"
    assert [sweep.result(job)["backends"]["model"] for job in "01"] == ["recomputed", "cached"]
    assert min(sweep.result("1")["inference"].values()) > 0
    assert "latency_ms" in sweep.out
    assert "sentences_per_s" in sweep.out


@pytest.mark.slow
def test_a_checked_run_finds_a_cache_that_is_not_reordered(cli, monkeypatch):
    settings = [*AUTOREGRESSIVE[:3], "dataset.limit=2", "dataset.vocab_size=60", "trainer.max_steps=1", "impl=checked"]
    checks = cli.nat(*settings).succeeded().result()["checks"]
    assert checks["pairs"]["model"]["evaluation_checks"] > 4
    keep = KeyValueCache.keep
    monkeypatch.setattr(
        KeyValueCache, "keep", lambda cache, rows, sources: keep(cache, rows.sort().values.flip(0), sources)
    )
    cli.nat(*settings).refused("model differ in evaluation")


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (["model=autoregressive", "loss=axe"], "These do: loss=cross_entropy."),
        (["model=autoregressive", "loss=oaxe"], "loss=cross_entropy"),
        ([*AUTOREGRESSIVE, "task.passes=2"], "task.passes cannot be set"),
        (["task.beam=2"], "task.beam cannot be set"),
    ],
)
def test_keys_of_the_other_kind_of_model_are_refused(cli, keys, words):
    cli.nat(*keys).refused(words)


@pytest.mark.parametrize("form", ["plain", "subword_nmt"])
def test_distilling_resumes_and_gives_a_line_for_each_source(cli, monkeypatch, tmp_path, form):
    (corpus := tmp_path / "corpus").mkdir()
    for language in ("de", "en"):
        lines = (TranslationDataset().raw_path / f"train.{language}").read_text().splitlines()[:30]
        lines = [f"{line[:2]}@@ {line[2:]}" if form != "plain" else line for line in lines]
        (corpus / f"train.{language}").write_text("".join(f"{line}\n" for line in [*lines[:3], "", *lines[3:]]))
    teacher = cli.nat(*AUTOREGRESSIVE[:3], f"dataset.path={corpus}", "dataset.max_length=60").succeeded().folder
    monkeypatch.setattr(distilling, "LINES_PER_PIECE", 8)
    cli.run("distil", teacher, "--output", "whole.en").succeeded()

    translate, calls = distilling._translate, []

    def stopping(*arguments):
        calls.append(1)
        if len(calls) in (3, 4):
            raise KeyboardInterrupt
        return translate(*arguments)

    monkeypatch.setattr(distilling, "_translate", stopping)
    assert cli.run("distil", teacher, "--output", "resumed.en").code
    assert cli.run("distil", teacher, "--output", "resumed.en", "task.beam=1").code
    assert "16 of them" in cli.run("distil", teacher, "--output", "resumed.en").succeeded().err
    assert len(calls) == 6
    text = (tmp_path / "resumed.en").read_text()
    assert text == (tmp_path / "whole.en").read_text()
    assert [bool(line) for line in text.splitlines()] == [k != 3 for k in range(31)]
    assert not list(tmp_path.glob(".*partial"))

    student = cli.nat(f"dataset.path={corpus}", "dataset.distilled_path=resumed.en").succeeded()
    assert "targets are distilled" in student.err
    cli.run("distil", teacher, "--output", corpus / "train.en").refused("file of the corpus")
    cli.run("distil", teacher, "--output", "pairs.tsv").refused("named like a table")
    if form != "plain":
        cli.run("distil", teacher, "--output", "a.en", "--data", TranslationDataset().raw_path).refused("segmentation")
