import json

import pytest
import torch
from devices import DEVICE, FASTEST

from fastexp.config.schema import ScheduleConfig
from fastexp.engine import checkpoints
from fastexp.engine.schedule import lr_factor
from fastexp.engine.step import gradient_norm, scale_gradients
from fastexp.engine.stopwatch import Stopwatch


def test_a_run_leaves_the_documented_files(cli):
    run = cli.nat().succeeded()
    result, steps = run.result(), run.steps()
    assert (result["format"], result["status"], result["error"], result["steps"]) == (1, "finished", None, 4)
    assert {"val/bleu", "val/chrf", "test/bleu", "test/chrf"} <= result["metrics"].keys()
    assert result["signatures"]["bleu"].startswith("nrefs:1|case:mixed|eff:no|tok:13a|smooth:exp")
    assert result["backends"] == {"sampler": "numpy", "model": "torch", "loss": FASTEST}  # No kernel fits its heads.
    assert result["data"]["synthetic"]
    assert "synthetic demo data" in run.out
    assert min(result["samples_per_s"], result["peak_rss_mb"], result["prepare"]["time_s"]) > 0
    assert [step["step"] for step in steps] == [1, 2, 3, 4]
    assert steps[0]["time_s"].keys() == {"data", "forward", "backward", "optimizer"}
    for which in ("best", "last"):
        assert torch.load(run.folder / "checkpoints" / f"{which}.pt", weights_only=True)["format"] == 1
    assert "Step 4" in (run.folder / "train.log").read_text()


@pytest.mark.parametrize(
    ("limits", "n_steps"),
    [
        ([], 6),
        (["trainer.max_steps=10"], 10),
        (["trainer.max_epochs=1"], 3),
        (["trainer.max_steps=10", "trainer.max_epochs=3"], 9),
        (["trainer.max_steps=4", "trainer.max_epochs=3"], 4),
    ],
)
def test_limits(cli, limits, n_steps):
    steps = cli.toy(*limits).succeeded().steps()
    assert [step["epoch"] for step in steps] == [1 + k // 3 for k in range(n_steps)]
    assert [step["stats"]["step_seen"] for step in steps] == list(range(1, n_steps + 1))


def test_validation_picks_the_best_checkpoint_and_the_test_uses_it(cli):
    chaotic = (
        "trainer.device=cpu",
        "optimizer.lr=1.5",
        "trainer.clip_norm=3",
    )  # With the CPU's dropout, it overshoots.
    run = cli.toy("trainer.max_steps=13", "trainer.validate_every=2", *chaotic)
    history = [json.loads(line) for line in (run.succeeded().folder / "validation.jsonl").read_text().splitlines()]
    best, result = min(history, key=lambda entry: entry["error"]), run.result()
    assert [entry["step"] for entry in history] == [2, 4, 6, 8, 10, 12, 13]
    assert best["step"] == result["best_step"] == checkpoints.load(run.folder / "checkpoints/best.pt")["step"] < 13
    assert checkpoints.load(run.folder / "checkpoints/last.pt")["step"] == 13
    assert result["metrics"]["val/error"] == best["error"]
    assert [result["metrics"][key] for key in ("val/rows", "test/rows", "val/undefined")] == [21, 9, None]
    shorter = cli.toy(f"trainer.max_steps={best['step']}", "trainer.validate_every=99", *chaotic)
    assert shorter.result()["metrics"]["test/error"] == result["metrics"]["test/error"]


def test_seed_alone_decides_the_weights(cli):
    def weights(*overrides):
        return cli.toy(*overrides).succeeded().result()["weights_sha256"]

    assert weights() == weights("trainer.workers=2") == weights("trainer.validate_every=1") != weights("seed=1")


@pytest.mark.slow
def test_spawned_workers_give_the_same_batches(cli, monkeypatch):
    expected = cli.nat().result()
    monkeypatch.setattr("torch.utils.data.dataloader.torch.multiprocessing", torch.multiprocessing.get_context("spawn"))
    spawned = cli.nat("trainer.workers=1").succeeded().result()
    assert spawned["weights_sha256"] == expected["weights_sha256"]
    assert spawned["peak_rss_mb"] > expected["peak_rss_mb"] + 50  # The worker has imported a torch of its own.


@pytest.mark.parametrize(("fault", "name"), [("nan_loss", "loss"), ("nan_gradient", "grad_norm")])
def test_non_finite_step_stops_before_the_optimizer(cli, fault, name):
    run = cli.toy(f"loss.fault={fault}", "loss.at=3", "trainer.checkpoint_every=1")
    run.refused(f"{name} is non-finite", "step 3")
    assert (run.result()["status"], run.result()["steps"], len(run.steps())) == ("failed", 2, 2)
    last = checkpoints.load(run.folder / "checkpoints/last.pt")
    assert last["step"] == 2
    assert all(weight.isfinite().all() for weight in last["weights"].values())


def test_bfloat16_is_close_to_float32_and_passes_its_check(cli):
    full, half = (cli.nat("impl=checked", f"trainer.precision={p}").succeeded() for p in ("float32", "bfloat16"))
    assert half.steps()[0]["loss"] != full.steps()[0]["loss"]
    assert half.steps()[0]["loss"] == pytest.approx(full.steps()[0]["loss"], rel=0.01)


def test_an_exception_shows_the_users_line_and_logs_the_traceback(cli):
    run = cli.toy("loss.fault=raise").refused("KeyError", "toy.py, line", "train.log")
    assert run.result()["status"] == "failed"
    assert "Traceback" in (run.folder / "train.log").read_text()


def test_a_used_folder_is_not_overwritten(cli):
    first = cli.toy().succeeded()
    before = first.result()
    cli.toy(f"hydra.run.dir={first.folder}").refused("already holds a run")
    assert first.result() == before


def test_the_schedule_sets_the_rate(cli):
    steps = cli.toy("schedule.warmup_steps=2", "schedule.decay=linear", "schedule.decay_fraction=0.5").steps()
    assert [step["lr"] / 0.05 for step in steps] == pytest.approx([1 / 2, 1, 1, 1, 2 / 3, 1 / 3])


@pytest.mark.parametrize(
    ("decay", "expected"),
    [("none", [0.25, 1, 1]), ("cosine", [0.25, 1, 0.5]), ("inverse_sqrt", [0.25, 1, 0.5])],
)
def test_decays(decay, expected):
    schedule = ScheduleConfig(warmup_steps=4, decay=decay, decay_fraction=0.5)
    assert [lr_factor(schedule, step, 20) for step in (1, 4, 16)] == pytest.approx(expected)


def test_clipping_treats_a_sparse_gradient_like_a_dense_one():
    def clipped(sparse):
        table, bias = torch.nn.Embedding(5, 2, sparse=sparse).to(DEVICE), torch.nn.Parameter(torch.zeros(1).to(DEVICE))
        (table(torch.tensor([1, 1, 3], device=DEVICE)).sum() + bias.sum()).backward()
        norm = float(gradient_norm([table.weight, bias]))
        scale_gradients([table.weight, bias], 1 / norm)
        return norm, table.weight.grad.to_dense(), bias.grad

    norm, *gradients = clipped(sparse=True)
    torch.testing.assert_close([norm, *gradients], [*clipped(sparse=False)])
    assert norm == pytest.approx(11**0.5)
    assert sum(gradient.square().sum() for gradient in gradients).item() == pytest.approx(1)


def test_an_inner_phase_is_not_charged_to_the_outer_one(monkeypatch):
    monkeypatch.setattr("time.perf_counter", iter([0, 0, 1, 11, 13]).__next__)
    watch = Stopwatch(torch.device("cpu"))
    with watch.phase("forward"), watch.phase("check"):
        pass
    watch.end_lap()
    watch.end_lap()
    assert list(watch.collect(wait=False)) == [{"forward": 3, "check": 10}, {}]


def test_a_summed_loss_cannot_be_accumulated(cli):
    cli.nat("+loss.reduction=sum").succeeded()
    cli.nat("+loss.reduction=sum", "trainer.accumulate=2").refused("reduction=sum", "trainer.accumulate")


def test_patience_stops_a_run_which_can_be_given_more(cli):
    settings = ["optimizer.lr=0.2", "trainer.max_steps=60", "trainer.validate_every=2"]
    whole = cli.toy(*settings).succeeded()
    errors = [json.loads(line)["error"] for line in (whole.folder / "validation.jsonl").read_text().splitlines()]

    def last_step(patience):
        return 2 * next(n for n in range(1, len(errors)) if n - 1 - errors.index(min(errors[:n])) >= patience)

    run = cli.toy(*settings, "trainer.patience=1").succeeded()
    assert (run.result()["steps"], run.result()["stopped_early"]) == (last_step(1), True)
    cli.run("train", f"resume={run.folder}", "trainer.max_steps=70").refused("trainer.patience=1")
    cli.run("train", f"resume={run.folder}", "trainer.patience=4").succeeded()
    assert last_step(1) < last_step(4)
    assert [step["loss"] for step in run.steps()] == [step["loss"] for step in whole.steps()[: last_step(4)]]
