import gzip
import shutil

import pytest
import torch

from fastexp.metrics import translation_scores
from fastexp.models import NATransformer


def test_padding_does_not_change_a_sentence():
    torch.manual_seed(0)
    model = NATransformer(30, 16, width=16, ffn_width=16).double()
    sources, source_lengths, lengths = torch.randint(30, (3, 9)), torch.tensor([9, 1, 4]), torch.tensor([2, 7, 5])
    logits, length_logits = model(sources, source_lengths, lengths)
    for k, (n, m) in enumerate(zip(source_lengths, lengths, strict=True)):
        alone = model(sources[k : k + 1, :n], n[None], m[None])
        torch.testing.assert_close(alone, (logits[k : k + 1, :m], length_logits[k : k + 1]))


def test_scores_are_sacrebleus():
    scores = translation_scores(
        ["A man rides a bike.", "Two dogs play in snow."], ["A man is riding a bike.", "Two dogs play in the snow."]
    )
    assert scores.values == pytest.approx({"bleu": 37.8804, "chrf": 57.0649}, abs=1e-4)


@pytest.mark.parametrize(("loss", "least_bleu"), [("axe", 55), ("cross_entropy", 35)])
@pytest.mark.slow
def test_it_learns_the_demo_and_predict_gives_the_test_score(cli, loss, least_bleu):
    """Over seeds and versions of torch they reach 61 to 63, and 39 to 42, beyond which cross entropy does not get."""
    model = ["model.width=48", "model.ffn_width=48", "model.encoder_layers=1", "model.decoder_layers=1"]
    training = ["trainer.max_steps=500", "trainer.validate_every=500", "sampler.max_tokens=400", "optimizer.lr=0.01"]
    run = cli.train(f"loss={loss}", *model, *training, "cache_dir=cache").succeeded()
    assert run.result()["metrics"]["val/bleu"] > least_bleu
    (demo,) = cli.folder.glob("cache/demo/translation-*")
    cli.run("predict", run.folder, demo / "test.de", "--output", "out.en").succeeded()
    texts = [path.read_text().splitlines() for path in (cli.folder / "out.en", demo / "test.en")]
    assert translation_scores(*texts).values["bleu"] == run.result()["metrics"]["test/bleu"]


def test_predict_writes_a_line_for_each_line_from_a_moved_run_without_the_cache(cli):
    moved = cli.nat("cache_dir=cache", "dataset.max_length=100").succeeded().folder.rename(cli.folder / "moved")
    shutil.rmtree("cache")
    lines = ["baki duzo.", "", "  ", "a\rb\u2028c\x85d", "日本語", "mura " * 300, "", "no final newline"]
    (cli.folder / "in").write_bytes(gzip.compress(b"\xef\xbb\xbf" + "\r\n".join(lines).encode()))
    outputs = []
    for options in ([], ["--batch-size", 1], ["--batch-size", 3, "--checkpoint", "best"]):
        assert (
            "1 line(s) longer than 100"
            in cli.run("predict", moved, "in", "--output", "a/out", *options).succeeded().err
        )
        outputs.append((cli.folder / "a/out").read_bytes().decode())
    assert outputs[0] == outputs[1] == outputs[2]
    assert [bool(line) for line in outputs[0].splitlines()] == [bool(line.strip()) for line in lines]
    cli.run("predict", moved, "in", "task.length_stretch=2", "--output", "longer").succeeded()
    assert len((cli.folder / "longer").read_text()) > 1.5 * len(outputs[0])


def test_predict_names_mistakes_and_keeps_the_old_output(cli):
    run = cli.nat().succeeded().folder
    (cli.folder / "in").write_bytes(b"good\n")
    cli.run("predict", run, "in", "--output", "out").succeeded()
    old = (cli.folder / "out").read_text()
    (cli.folder / "in").write_bytes(b"good\n\xff\n")
    cli.run("predict", run, "in", "--output", "out").refused("in, line 2", "UTF-8")
    cli.run("predict", run, "absent", "--output", "out").refused("absent does not exist")
    cli.run("predict", run, run, "--output", "out").refused("directory")
    cli.run("predict", "absent", "in", "--output", "out").refused("best.pt")
    cli.run("predict", run, "in", "--output", "in").refused("would overwrite")
    cli.run("predict", run, "in", "--output", "out", "--batch-size", 0).refused("--batch-size must be")
    cli.run("predict", run, "in", "model.width=3", "--output", "out").refused("model.width=3")
    cli.run("predict", run, "in", "task.merge=true", "--output", "out").refused("task.merge_repeats")
    cli.run("predict", run, "in", "task.max_length=0", "--output", "out").refused("Unknown key task.max_length")
    cli.run("predict", run, "in", "task.length_stretch=[1", "--output", "out").refused("Cannot read")
    cli.run("predict", run, "in", "--output", run / "checkpoints/last.pt").refused("would overwrite")
    cli.run("predict", run / "train.log", "in", "--output", "out").refused("train.log is damaged")
    assert (cli.folder / "out").read_text() == old


def test_prepare_prints_a_store_that_trains_without_the_raw_files(cli):
    store = cli.nat(command="prepare").succeeded().out.strip()
    from_store = cli.nat(f"dataset.store={store}", "dataset.vocab_size=4000", "cache_dir=unused").succeeded()
    assert "identical" in cli.run("compare", cli.nat().folder, from_store.folder).succeeded().out
