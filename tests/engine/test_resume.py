import json
import os
import shutil
from pathlib import Path

import pytest
import torch

from fastexp.engine import checkpoints, data
from fastexp.engine.trainer import Trainer
from fastexp.runs.folder import RunFolder

pytestmark = pytest.mark.skipif(os.name != "posix", reason="It sends signals.")
PLANNED = ["loss.fault=planned", "trainer.max_steps=8", "schedule.decay=linear"]


def plan(action, step, rank=0):
    """What the toy loss does, once, at that step."""
    Path(f"plan-{step}-{rank}").write_text(action)


def resume(cli, run, *arguments, **options):
    outcome = cli.run("train", f"resume={run.folder}", *arguments, **options)
    outcome.folder = run.folder
    return outcome


def record(run, job=""):
    result = run.result(job)
    steps = [{key: value for key, value in step.items() if key != "time_s"} for step in run.steps(job)]
    kept = {key: result[key] for key in ("status", "steps", "weights_sha256", "metrics", "best_step", "checks")}
    return steps, (run.folder / job / "validation.jsonl").read_text(), kept


def files(folder):
    return {path: path.read_bytes() for path in RunFolder(folder).files if path.name != "train.log"}


@pytest.mark.parametrize("step", [2, 3, 4, 8], ids=["mid-epoch", "before a validation", "after one", "the last"])
@pytest.mark.parametrize("action", ["SIGTERM", "raise"])
def test_a_resumed_run_equals_an_unbroken_one(cli, action, step):
    unbroken = cli.toy(*PLANNED).succeeded()
    plan(action, step)
    broken = cli.toy(*PLANNED)
    assert broken.result()["status"] == ("failed" if action == "raise" else "interrupted")
    resume(cli, broken).succeeded()
    assert record(broken) == record(unbroken)
    assert broken.result()["resumed_from"] == [step if action == "SIGTERM" else (step - 1) // 3 * 3]


@pytest.mark.parametrize("step", [5, 8])
def test_the_checkpoints_to_average_survive(cli, step):
    options = [*PLANNED, "trainer.average_best=3", "trainer.validate_every=1"]
    unbroken = cli.toy(*options).succeeded()
    plan("raise", step)
    resumed = resume(cli, cli.toy(*options)).succeeded()
    assert record(resumed) == record(unbroken)
    best = [checkpoints.load(run.folder / "checkpoints/best.pt")["weights"] for run in (resumed, unbroken)]
    torch.testing.assert_close(*best, rtol=0, atol=0)


@pytest.mark.parametrize("options", [["impl=checked"], ["trainer.precision=float16"], ["trainer.workers=2"]], ids=str)
@pytest.mark.slow
def test_checks_loss_scales_and_workers_resume_too(cli, options):
    unbroken = cli.toy(*PLANNED, *options).succeeded()
    broken = cli.toy(*PLANNED, *options, "trainer.max_steps=3", "schedule.decay=none").succeeded()
    plan("SIGTERM", 6)
    resume(cli, broken, "trainer.max_steps=8")
    assert len(broken.steps()) == 6
    resume(cli, broken).succeeded()
    assert record(broken) == record(cli.toy(*PLANNED, *options, "schedule.decay=none")) != record(unbroken)


@pytest.mark.parametrize("dataset", ["nat", "criteo", "clips", "seld"])
@pytest.mark.slow
def test_every_dataset_resumes_without_reading_the_skipped_batches(cli, monkeypatch, dataset):
    train, read, steps_read = getattr(cli, dataset), data.read_batch, []
    unbroken = train("trainer.max_steps=5", "trainer.checkpoint_every=3").succeeded()

    def failing_once(split, seed, batch, part):
        steps_read.append(batch.step)
        if steps_read == [1, 2, 3, 4, 5]:
            raise OSError("a failing disk")
        return read(split, seed, batch, part)

    monkeypatch.setattr(data, "read_batch", failing_once)
    broken = train("trainer.max_steps=5", "trainer.checkpoint_every=3").refused("a failing disk")
    resume(cli, broken).succeeded()
    assert record(broken) == record(unbroken)
    assert steps_read[5:] == list(range(broken.result()["resumed_from"][0] + 1, 6)) != [1, 2, 3, 4, 5]


def test_a_checkpoint_comes_every_so_many_minutes(cli):
    plan("raise", 3)
    broken = cli.toy(*PLANNED, "trainer.checkpoint_minutes=1e-9")
    assert checkpoints.load(broken.folder / "checkpoints/last.pt")["step"] == 2


def test_a_break_during_validation_repeats_it(cli, monkeypatch):
    unbroken, save = cli.toy(*PLANNED).succeeded(), checkpoints.save

    def dying_at_the_second_best(path, content):
        if (path.name, content["step"]) == ("best.pt", 6):
            raise KeyboardInterrupt
        save(path, content)

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "save", dying_at_the_second_best)
        broken = cli.toy(*PLANNED)
    with (broken.folder / "steps.jsonl").open("a") as steps:
        steps.write('{"step": 7, "lo')
    resume(cli, broken).succeeded()
    assert record(broken) == record(unbroken)


def test_a_full_disk_leaves_the_previous_checkpoint(cli, monkeypatch):
    resource, state_dict = pytest.importorskip("resource"), Trainer.state_dict
    monkeypatch.setattr(Trainer, "state_dict", lambda self: state_dict(self) | {"ballast": torch.zeros(1 << 20)})
    run = cli.toy(*PLANNED).succeeded()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 21, limits[1]))
    try:
        resume(cli, run, "trainer.max_steps=9").refused("last.pt could not be saved: File too large")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted(path.name for path in (run.folder / "checkpoints").iterdir()) == ["best.pt", "last.pt"]
    assert "Resuming after step 8" in resume(cli, run).succeeded().err


def test_a_moved_run_trains_on_and_says_what_that_does_to_the_schedule(cli):
    run = cli.toy(*PLANNED).succeeded()
    assert "already finished" in resume(cli, run).succeeded().err
    run.folder = Path(shutil.move(run.folder, cli.folder / "a,b=c d"))
    longer = resume(cli, run, "trainer.max_steps=16").succeeded()
    assert "schedule for 16 steps instead of 8" in longer.err
    assert "resumed after step 8" in longer.out
    assert [step["lr"] / run.steps()[0]["lr"] for step in run.steps()][7:9] == pytest.approx([1 / 8, 8 / 16])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("optimizer.lr=0.5", "optimizer.lr was"),
        ("seed=1", "seed was 0"),
        ("impl=reference", "impl was optimized"),
        ("trainer.max_steps=7", "can only be raised"),
        ("trainer.max_epochs=2", "not cut to 6"),
        ("loss=axe", "leave out loss=axe"),
        ("-m", "leave out -m"),
    ],
)
def test_other_changes_are_refused_and_leave_the_run_as_it_was(cli, change, words):
    plan("SIGTERM", 4)
    run = cli.toy(*PLANNED)
    before = files(run.folder)
    resume(cli, run, change).refused(words)
    assert files(run.folder) == before


def test_changed_data_a_live_run_and_a_folder_without_one_are_refused(cli, monkeypatch):
    plan("SIGTERM", 4)
    run = cli.toy(*PLANNED)
    before = files(run.folder)
    with RunFolder(run.folder).claimed():
        resume(cli, run).refused("still alive")
    monkeypatch.setattr("toy.Dataset.prepare", lambda _: __import__("toy").Prepared("other", {"train": 40, "val": 21}))
    resume(cli, run).refused("The data has changed")
    cli.toy(f"hydra.run.dir={run.folder}").refused("already holds a run", "resume=")
    assert files(run.folder) == before
    cli.run("train", "resume=nowhere").refused("holds no run")


@pytest.mark.slow
def test_a_relaunched_sweep_redoes_only_its_broken_jobs(cli):
    plan("raise", 5)
    arguments = ["-m", *PLANNED, "loss.impl=optimized,reference"]
    sweep = cli.toy(*arguments, "seed=1")
    assert (sweep.code, sweep.pair["verdict"]) == (3, "incomparable")
    finished = files(sweep.folder / "1")

    cli.toy(*arguments, "seed=0,1", f"hydra.sweep.dir={sweep.folder}").succeeded()
    assert files(sweep.folder / "1") == finished
    assert sweep.result("0")["resumed_from"] == [3]
    assert sorted(path.name for path in sweep.folder.iterdir() if path.is_dir()) == ["0", "0-2", "1", "2"]
    assert [(pair["verdict"], any("resumed" in flag for flag in pair["flags"])) for pair in sweep.pairs] == [
        ("identical", False),
        ("identical", True),
    ]
    cli.run("train", f"resume={sweep.folder}").refused("It is a sweep")


def test_equal_jobs_of_one_launch_each_run(cli):
    sweep = cli.toy("-m", "seed=3,3").succeeded()
    assert [json.loads(path.read_text())["resumed_from"] for path in sweep.folder.glob("*/result.json")] == [None] * 2


def test_a_swept_limit_makes_a_new_job_and_a_fixed_one_extends_the_old(cli):
    sweep = cli.toy("-m", "trainer.max_steps=3").succeeded()
    cli.toy("-m", "trainer.max_steps=4", "trainer.accumulate=2", f"hydra.sweep.dir={sweep.folder}").succeeded()
    cli.toy("-m", "trainer.max_steps=6,4", "trainer.accumulate=2", f"hydra.sweep.dir={sweep.folder}").succeeded()
    found = {path.parent.name: sweep.result(path.parent.name) for path in sweep.folder.glob("*/result.json")}
    assert {name: (result["steps"], result["resumed_from"]) for name, result in found.items()} == {
        "0": (4, [3]),
        "0-2": (6, None),
    }


def test_raising_the_limit_that_did_not_end_the_run_is_refused(cli):
    resume(cli, cli.toy("trainer.max_steps=4"), "trainer.max_epochs=20").refused("ended at trainer.max_steps=4")
