"""Half precision, on any device; and what the engine does only on a GPU."""

import warnings
from functools import partial

import pytest
import torch
from devices import DEVICE, needs_gpu, needs_triton

from fastexp import check_optimizers
from fastexp.engine import checkpoints
from fastexp.engine.step import STEPS_TO_DOUBLE, LossScale, Stepper
from fastexp.engine.stopwatch import Stopwatch


def test_float16_skips_the_steps_that_overflow_and_then_trains_like_float32(cli, monkeypatch):
    monkeypatch.setattr("fastexp.engine.step.LossScale", lambda: LossScale(2.0**20))
    monkeypatch.setattr("torch.nn.functional.dropout", lambda values, *_: values)  # CUDA's masks depend on the dtype.
    run = cli.toy("trainer.precision=float16", "trainer.max_steps=12").succeeded()
    steps = run.steps()
    skipped = [step["grad_norm"] is None for step in steps]
    assert skipped[0]
    assert [step["loss_scale"] for step in steps] == [2.0 ** (20 - sum(skipped[:k])) for k in range(12)]
    assert checkpoints.load(run.folder / "checkpoints/last.pt")["loss_scale"]["value"] == 2 ** (20 - sum(skipped))

    first = skipped.index(False)  # Up to here the weights are the initial ones.
    untrained = cli.toy("optimizer.lr=0", "trainer.max_steps=12").succeeded().steps()
    assert steps[first]["grad_norm"] == pytest.approx(untrained[first]["grad_norm"], rel=0.02)
    assert sum(step["loss"] for step in steps[-3:]) < sum(step["loss"] for step in untrained[-3:])


def test_a_gradient_that_no_scale_cures_stops_the_run(cli):
    cli.toy("trainer.precision=float16", "loss.fault=nan_gradient", "trainer.max_steps=30").refused("at step 17")


def test_the_loss_scale_grows_back():
    scale = LossScale(8.0)
    assert [scale.overflowed(norm) for norm in (1.0, float("inf"))] == [False, True]
    for _ in range(STEPS_TO_DOUBLE - 1):
        scale.overflowed(1.0)
    assert scale.value == 4
    scale.overflowed(1.0)
    assert scale.value == 8


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.slow
def test_a_sweep_in_half_precision_passes(cli, precision):
    sweep = cli.nat("-m", "impl=reference,optimized", f"trainer.precision={precision}").succeeded()
    assert sweep.result("1")["numerics"] == {"precision": precision, "tf32": False, "deterministic": True}


@needs_gpu
@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize("dataset", ["translation", "criteo", "clips", "seld"])
def test_a_step_waits_for_the_gpu_once(cli, monkeypatch, dataset, precision):
    step, waits = Stepper.__call__, []

    def counting(*arguments):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                return step(*arguments)
            finally:
                torch.cuda.set_sync_debug_mode("default")
                waits.append([f"{w.filename}:{w.lineno}" for w in caught if "called a synchronizing" in str(w.message)])

    monkeypatch.setattr(Stepper, "__call__", counting)
    unvalidated = ["loss.validate=false"] if dataset == "translation" else []
    cli.train(f"dataset={dataset}", *unvalidated, f"trainer.precision={precision}", "trainer.max_steps=4").succeeded()
    assert [len(places) for places in waits[1:]] == [1] * 3, waits


@needs_gpu
def test_queued_work_is_charged_to_the_phase_that_queued_it():
    watch = Stopwatch(torch.device("cuda"))
    with watch.phase("forward"):
        torch.cuda._sleep(1 << 30)
    with watch.phase("optimizer"):
        torch.cuda.synchronize()
    watch.end_lap()
    (lap,) = watch.collect(wait=True)
    assert lap["forward"] > lap["optimizer"]


@needs_gpu
def test_the_gpus_memory_and_settings_are_recorded(cli):
    sweep = cli.criteo("-m", "impl=reference,checked", "trainer.tf32=true", "trainer.max_steps=8").succeeded()
    result = sweep.result("1")
    assert result["peak_device_mb"] > 0
    assert result["numerics"]["tf32"]
    assert result["device"] == torch.cuda.get_device_name()
    assert "GPU" in sweep.out


def test_running_out_of_memory_names_the_cure(cli):
    cli.toy("loss.fault=greedy").refused("ran out of memory when asked for 4", "trainer.accumulate")


@needs_triton
@pytest.mark.parametrize(("dataset", "part"), [("nat", "loss"), ("criteo", "optimizer")])
@pytest.mark.slow
def test_the_kernels_pass_a_checked_run(cli, dataset, part):
    small = ["sampler=sequential", "sampler.batch_size=2", "trainer.max_steps=2"]
    run = getattr(cli, dataset)(*small, f"{part}.backend=triton", f"{part}.impl=checked").succeeded()
    assert run.result()["backends"][part] == "triton"


@pytest.mark.parametrize("optimizer", [torch.optim.Adam, torch.optim.AdamW])
def test_a_fused_optimizer_is_the_same_as_the_plain_one(optimizer):
    """CUDA's rounds 1 - beta2 in float32, which only the comparison in float64 can excuse."""
    torch.manual_seed(0)
    model = torch.nn.Linear(64, 48).to(DEVICE)
    sides = (partial(optimizer, **options) for options in ({"foreach": False}, {"fused": True}))
    check_optimizers(*sides, model, n_steps=15, time_s=0).require()
    faulty = partial(optimizer, fused=True, betas=(0.9, 0.99899))
    assert check_optimizers(optimizer, faulty, model, n_steps=15, time_s=0).verdict == "different"
