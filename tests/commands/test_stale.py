"""A sweep that is repeated redoes what is out of date, and a broken job spoils only its own comparison."""

import json
import shutil
import sys
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from click_logs import as_text, random_rows

from fastexp.datasets.from_torch.dataset import PRIME, SAMPLED_ITEMS, TorchDataset
from fastexp.jobs.launch import launch
from fastexp.runs.folder import RunFolder
from fastexp.support.sources import installed_libraries

pytestmark = pytest.mark.slow

OWN_LOSS = """
from helper import SCALE

class Loss:
    def __init__(self, impl, **unused):
        self.scale = SCALE if impl == "optimized" else 1.0

    def __call__(self, outputs, targets):
        return (outputs - targets).square().mean() * self.scale
"""
OWN_DATASET = """
import numpy as np
from fastexp.datasets import RawFiles, StoredDataset

class Numbers(StoredDataset):
    kind = "numbers"

    def find_files(self, path):
        return RawFiles({"all": path})

    def fill(self, store, files):
        from .sizes import SIZE

        store.put("values", np.arange(SIZE))
        return {"train": SIZE}

    def open(self, split):
        return self.store["values"]
"""
LOSS = ("-m", "loss.impl=reference,optimized")


def test_an_edit_to_a_module_that_the_loss_imports_gives_a_new_verdict(cli):
    Path("own.py").write_text(OWN_LOSS)
    Path("helper.py").write_text("SCALE = 1.0\n")
    first = cli.toy(*LOSS, "loss._target_=own.Loss", fresh=True).succeeded()
    assert first.pair["verdict"] == "identical"

    Path("helper.py").write_text("SCALE = 1.25\n")
    compared = cli.run("compare", first.folder)
    assert "identical" in compared.out  # It is still true of the runs that the folder holds.
    again = cli.toy(*LOSS, "loss._target_=own.Loss", f"hydra.sweep.dir={first.folder}", fresh=True)
    assert (again.code, first.pair["verdict"]) == (1, "different")
    assert "The code has changed (helper)" in again.err
    assert first.result("superseded/1-1")["status"] == "finished"
    assert first.steps("superseded/1-1")[0]["loss"] * 1.25 == pytest.approx(first.steps("1")[0]["loss"])


def test_a_sweep_that_is_up_to_date_runs_nothing(cli):
    first = cli.toy(*LOSS).succeeded()
    started = first.result("1")["started"]
    cli.toy(*LOSS, f"hydra.sweep.dir={first.folder}").succeeded()
    assert first.result("1")["started"] == started
    assert not (first.folder / "superseded").exists()


def test_new_data_under_the_same_name_is_trained_on(cli):
    settings = ("-m", "seed=0", "dataset.path=day.tsv", "trainer.max_steps=2")
    Path("day.tsv").write_bytes(as_text(random_rows(200)))
    first = cli.criteo(*settings).succeeded()
    Path("day.tsv").write_bytes(as_text(random_rows(300, seed=1)))
    assert "The data has changed" in cli.criteo(*settings, f"hydra.sweep.dir={first.folder}").succeeded().err
    sizes = [sum(first.result(job)["data"]["splits"].values()) for job in ("superseded/0-1", "0")]
    assert sizes == [200, 300]


def test_other_weights_to_start_from_are_trained_on(cli):
    starts = [cli.toy(f"seed={seed}").succeeded().folder / "checkpoints/best.pt" for seed in (1, 2)]
    shutil.copy(starts[0], "start.pt")
    first = cli.toy("-m", "seed=0", "init_from=start.pt").succeeded()
    shutil.copy(starts[1], "start.pt")
    cli.toy("-m", "seed=0", "init_from=start.pt", f"hydra.sweep.dir={first.folder}").succeeded()
    assert first.result("0")["weights_sha256"] == cli.toy(f"init_from={starts[1]}").result()["weights_sha256"]


def test_resuming_on_other_code_warns_and_records_both(cli):
    Path("own.py").write_text(OWN_LOSS)
    Path("helper.py").write_text("SCALE = 1.0\n")
    run = cli.toy("loss._target_=own.Loss", "trainer.max_steps=3", fresh=True).succeeded()
    before = run.result()
    Path("helper.py").write_text("SCALE = 1.25\n")
    resumed = cli.run("train", f"resume={run.folder}", "trainer.max_steps=5", fresh=True).succeeded()
    assert "The code has changed since this run's step 3: helper." in resumed.err
    (earlier,) = run.result()["earlier_code"]
    assert (earlier["sources"], earlier["git_commit"], earlier["steps"]) == (before["sources"], before["git_commit"], 3)
    assert run.result()["sources"]["helper"] != before["sources"]["helper"]


def link_to_the_baseline(job):
    shutil.rmtree(job)
    job.symlink_to(job.with_name("0"))


def with_wrong_steps(job):
    (job / "result.json").write_text(json.dumps(RunFolder(job).read_result() | {"steps": "many"}))


@pytest.mark.parametrize(
    "spoil",
    [
        shutil.rmtree,
        link_to_the_baseline,
        with_wrong_steps,
        lambda job: (job / "result.json").write_text('{"format": 1, "stat'),
        lambda job: (job / "result.json").unlink(),
        lambda job: (job / "run.yaml").write_text("seed: [\n"),
        lambda job: (job / "steps.jsonl").write_text("[]\n"),
        lambda job: (job / "run.yaml").unlink(),
        lambda job: (job / "steps.jsonl").unlink(),
    ],
)
def test_a_spoiled_job_is_incomparable_until_the_sweep_is_repeated(cli, spoil):
    grid = ("-m", "optimizer.lr=0.1,0.2", "loss.impl=reference,optimized")
    sweep = cli.toy(*grid).succeeded()
    spoil(sweep.folder / "1")
    assert cli.run("compare", sweep.folder).code == 3
    assert sorted(pair["verdict"] for pair in sweep.pairs) == ["identical", "incomparable"]
    cli.toy(*grid, f"hydra.sweep.dir={sweep.folder}").succeeded()
    assert [pair["verdict"] for pair in sweep.pairs] == ["identical", "identical"]


def test_a_key_of_a_swept_group_is_checked_against_the_options_that_run(cli):
    sweep = cli.train("-m", "dataset=criteo,seld", "dataset.impl=reference", command="prepare").succeeded()
    assert [RunFolder(sweep.folder / job).read_config()["dataset"]["impl"] for job in "01"] == ["reference"] * 2


def test_an_edit_to_what_a_dataset_imports_gives_a_new_store(cli, monkeypatch):
    monkeypatch.syspath_prepend(cli.folder)
    Path("numbers_of_mine").mkdir()
    Path("numbers_of_mine/__init__.py").write_text(OWN_DATASET)
    stores = []
    for size in (3, 3, 40):
        Path("numbers_of_mine/sizes.py").write_text(f"SIZE = {size}\n")
        monkeypatch.delitem(sys.modules, "numbers_of_mine.sizes", raising=False)
        stores.append(import_module("numbers_of_mine").Numbers(path="toy.py", cache_dir="cache").prepare())
    assert [(store.splits["train"], store.cached) for store in stores] == [(3, False), (3, True), (40, False)]


READER = """
import os
import numpy as np
import torch

class Files(torch.utils.data.Dataset):
    def __init__(self):
        self.y = LABELS.copy()  # No file is seen, as if a C library had read it.

    def __len__(self):
        return len(self.y)

    def __getitem__(self, k):
        return np.float32([k % 3, 1]), self.y[k]

class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(2, 2)

    def forward(self, x):
        late = 1 if self.training else float(open("scale.txt").read())
        return super().forward(x) * late * float(os.environ["SCALE"])
"""
READER_CONFIG = """# @package _global_
defaults: [{override /dataset: torch}, _self_]
dataset: {train: {_target_: reader.Files}, val: {_target_: reader.Files}}
model: {_target_: reader.Net}
loss: {_target_: torch.nn.CrossEntropyLoss}
trainer: {max_steps: 2}
"""


@pytest.fixture
def repeat(cli, monkeypatch):
    """Runs a sweep of one job on a Dataset of 5,000 items, and returns its exit status and whether it trained."""
    monkeypatch.syspath_prepend(cli.folder)
    monkeypatch.delitem(sys.modules, "reader", raising=False)
    monkeypatch.setenv("SCALE", "1")
    Path("reader.py").write_text(READER)
    Path("scale.txt").write_text("1")
    import_module("reader").LABELS = np.zeros(5000, np.int64)
    folder = RunFolder(cli.folder / "sweep/0")

    def run(*arguments):
        before = folder.read_result()["ended"] if folder.result_file.exists() else None
        sweep = cli.train(
            "-m", "experiment=reader", "seed=0", "hydra.sweep.dir=sweep", "--config-dir", "conf", *arguments
        )
        return sweep.code, folder.read_result()["ended"] != before

    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/reader.yaml").write_text(READER_CONFIG)
    assert run() == (0, True)
    return run


def test_a_finished_job_is_reused_only_while_all_that_it_read_is_unchanged(repeat, monkeypatch):
    assert repeat() == (0, False)
    sampled = np.arange(SAMPLED_ITEMS) * PRIME % 5000
    import_module("reader").LABELS[np.setdiff1d(np.arange(5000), sampled)[-1]] = 1
    assert [repeat(), repeat()] == [(0, True), (0, False)]
    Path("scale.txt").write_text("2")
    assert [repeat(), repeat()] == [(0, True), (0, False)]
    monkeypatch.setenv("SCALE", "2")
    assert [repeat(), repeat()] == [(0, True), (0, False)]
    monkeypatch.setitem(installed_libraries(), "numpy", "99.0")
    assert repeat() == (0, True)


def test_a_dataset_that_is_too_large_to_digest_is_not_taken_for_unchanged(repeat, monkeypatch):
    monkeypatch.setattr(TorchDataset, "digest_items", lambda *_: None)
    assert [repeat(), repeat()] == [(0, True), (0, True)]
    assert repeat("compare.budget_s=0") == (1, False)  # A long job is not set aside unasked.
    assert repeat("compare.trust_data=true") == (0, False)


def test_a_rerun_says_whether_it_reproduced_its_original_and_stops_on_other_data(cli):
    Path("day.tsv").write_bytes(as_text(random_rows(200)))
    first = cli.criteo("dataset.path=day.tsv", "trainer.max_steps=2").succeeded()
    rerun = partial(cli.train, "--config-dir", first.folder, "--config-name", "run")
    assert rerun().succeeded().result()["reproduced"]
    assert "reproduced" not in rerun("optimizer.lr=0.5").succeeded().result()
    RunFolder(first.folder).record(weights_sha256="other")
    assert rerun().succeeded().result()["reproduced"] is False

    for name in ("day.tsv", "moved.tsv"):
        Path(name).write_bytes(as_text(random_rows(200, seed=1)))
    for changes in ([], ["optimizer.lr=0.5"], ["dataset.path=moved.tsv"]):
        assert rerun(*changes).refused("The data is not that of").result()["steps"] == 0
    rerun("dataset.path=moved.tsv", "trainer.max_steps=3").succeeded()


@pytest.mark.parametrize("key", ["trainer.compile=false,true", "seed=0,1", "sampler=shuffle,sequential"])
def test_a_planned_job_that_is_gone_is_noticed(cli, monkeypatch, key):
    monkeypatch.setattr("fastexp.engine.build.compile_model", lambda model: None)
    sweep = cli.toy("-m", key).succeeded()
    shutil.rmtree(sweep.folder / "1")
    compared = cli.run("compare", sweep.folder)
    assert compared.code == (3 if "compile" in key else 1)
    assert "is missing" in " ".join(compared.out.split())
    cli.toy("-m", key, f"hydra.sweep.dir={sweep.folder}").succeeded()


def test_a_planned_job_that_never_began_is_noticed(cli, monkeypatch):
    def interrupt(stage, job):
        if job.number:
            raise KeyboardInterrupt
        return launch(stage, job)

    with monkeypatch.context() as patch:
        patch.setattr("fastexp.train.launch", interrupt)
        sweep = cli.toy("-m", "loss.at=1,2,3", "compare.over=loss.at")
    compared = cli.run("compare", sweep.folder, "--output", sweep.folder)
    assert (compared.code, [pair["verdict"] for pair in sweep.pairs]) == (3, ["incomparable"] * 2)
