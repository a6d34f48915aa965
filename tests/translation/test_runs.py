"""The losses, inputs and decoding, as users combine them."""

import pytest
import torch

from fastexp.datasets import TranslationTask
from fastexp.engine import checkpoints


def test_four_losses_are_one_override_apart(cli):
    sweep = cli.nat("-m", "loss=cross_entropy,axe,oaxe,ctc").succeeded()
    table = sweep.out.partition("val/bleu")[2]
    assert all(f"loss={loss}" in table for loss in ("cross_entropy", "axe", "oaxe", "ctc"))
    assert {"val/blank_rate", "val/repeat_rate", "val/length_ratio"} <= sweep.result("3")["metrics"].keys()


@pytest.mark.parametrize(("loss", "inputs"), [("axe", "observed"), ("oaxe", "masked"), ("ctc", "glancing")])
@pytest.mark.slow
def test_checked_covers_the_fused_losses(cli, loss, inputs):
    settings = [f"loss={loss}", f"task.inputs={inputs}", "loss.fused=true"]
    checked, plain = (cli.nat(*settings, f"loss.impl={impl}").succeeded().result() for impl in ("checked", "optimized"))
    assert checked["checks"]["pairs"]["loss"]["checks"] == 4
    assert checked["weights_sha256"] == plain["weights_sha256"]


def test_checked_sees_a_fault_in_the_fused_projections_gradient(cli, monkeypatch):
    monkeypatch.setattr("fastexp.kernels.products._mkl_is_slow", lambda: False)
    monkeypatch.setattr(torch.Tensor, "addmm_", lambda total, a, b: total.add_(a @ b, alpha=1.01))
    cli.nat("loss.fused=true", "impl=checked").refused("loss differ at step 1", "projection")


def test_pairs_that_ctc_cannot_align_are_counted(cli):
    run = cli.nat(
        "loss=ctc", "task.upsample=1", "trainer.max_steps=null", "trainer.max_epochs=2", "trainer.accumulate=2"
    )
    ((what, count),) = run.succeeded().result()["skipped"].items()
    assert "unalignable" in what
    assert 0 < count < 200
    assert count == 2 * sum(step.get("skipped", {}).get(what, 0) for step in run.steps() if step["epoch"] == 1)
    assert f"skipped {count} unalignable" in run.err
    assert all(0 < step["loss"] < 20 for step in run.steps() if step["stats"]["token_loss"])


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["loss=ctc", "task.inputs=cmlm"], "masked or glancing"),
        (["loss=oaxe", "task.inputs=observed"], "loss=axe or"),
        (["loss=ctc", "task.length_beam=5"], "task.length_beam cannot"),
        (["loss=oaxe", "loss.truncation=0.15"], "init_from"),
        (["task.inputs=glat"], "task.inputs must be one of"),
        (["init_from=absent"], "init_from: there is no"),
    ],
)
def test_combinations_that_make_no_sense(cli, settings, words):
    cli.nat(*settings).refused(words)


def test_several_passes_warn_of_a_model_that_was_never_shown_a_token(cli):
    (cli.folder / "in").write_text("baki duzo.\n")
    for inputs, warns in [("masked", True), ("cmlm", False)]:
        run = cli.nat(f"task.inputs={inputs}").succeeded().folder
        predicted = cli.run("predict", run, "in", "task.passes=4", "task.length_beam=3", "--output", "out").succeeded()
        assert ("fully masked" in predicted.err) == warns


@pytest.mark.slow
def test_a_job_prints_only_its_own_words_and_warns_of_what_it_cannot_do(cli):
    run = cli.nat("trainer.average_best=5", fresh=True).succeeded()
    assert "average_best is 5, but 1 were" in run.err
    assert run.err.splitlines()[-1].startswith("The run is in")
    assert "leaked" not in run.err
    (cli.folder / "in.tsv").write_text("baki\tduzo\n")
    cli.run("predict", run.folder, "in.tsv", "--output", "out").refused("named like a table")
    for name, text in [("plain", "baki duzo\n"), ("cut", "ba@@ ki du@@ zo\n")]:
        (cli.folder / name).write_text(text)
        cli.run("predict", run.folder, name, "--output", f"{name}.out").succeeded()
    assert (cli.folder / "cut.out").read_text() == (cli.folder / "plain.out").read_text()


def test_init_from_takes_the_weights_and_refuses_another_vocabulary_or_model(cli):
    first = cli.nat("loss=cross_entropy").succeeded()
    start = [f"init_from={first.folder}", "optimizer.lr=0"]
    same = cli.nat("loss=oaxe", "seed=5", *start).succeeded()
    assert same.result()["weights_sha256"] == first.result()["weights_sha256"]
    assert same.steps()[0]["stats"]["token_loss"] < 1 < cli.nat("loss=oaxe").steps()[0]["stats"]["token_loss"]
    without_lengths = cli.nat("loss=ctc", *start).succeeded()
    assert "but for length_offsets.weight" in cli.nat(f"init_from={without_lengths.folder}").succeeded().err
    cli.nat("dataset.limit=99", *start).refused("init_from", "another vocabulary")
    cli.nat("loss=ctc", "model.decoder_layers=2", *start).refused("init_from", "another model", "decoder.layers.1")
    first.folder.rename("gone")
    cli.run("train", f"resume={same.folder}", "trainer.max_steps=6").succeeded()


def test_the_stretch_is_tuned_on_validation_and_kept_for_prediction(cli, monkeypatch):
    def score(task, inferred):
        scores = real_score(task, inferred)
        scores.values["bleu"] = 50 - 100 * abs(task.decoder.search.length_stretch - peak)
        return scores

    real_score = TranslationTask.score
    monkeypatch.setattr(TranslationTask, "score", score)
    for peak in (1.125, 1.05, 0.975):
        run = cli.nat().succeeded()
        assert run.result()["tuned"] == {"task.length_stretch": peak}
        assert run.result()["metrics"]["val/bleu"] == run.result()["metrics"]["test/bleu"] == 50
        assert checkpoints.load(run.folder / "checkpoints/best.pt")["config"]["task"]["length_stretch"] == peak
    assert cli.nat("task.length_stretch=1.2").result()["tuned"] == {}


def test_the_papers_recipe_runs(cli):
    run = cli.nat("experiment=wmt14", "trainer.max_steps=2", "dataset.limit=40").succeeded()
    assert [0 < step["stats"]["shown_share"] < 1 for step in run.steps()] == [True, True]
