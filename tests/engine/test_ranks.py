"""Accumulation and several ranks, whose processes make these the slowest tests."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

from fastexp.engine import checkpoints
from fastexp.engine.data import Partition
from fastexp.runs.folder import RunFolder

pytestmark = pytest.mark.skipif(os.name != "posix", reason="It sends signals.")
CONF = Path(__file__).parents[1] / "conf"
PLAIN = ["trainer.device=cpu", "optimizer=sgd", "trainer.max_steps=3", "schedule.warmup_steps=0"]
WITHOUT_NOISE = {
    "nat": [],
    "criteo": ["dataset.limit=259", "dataset.frequency_threshold=1"],  # The last batch has three rows.
    "seld": ["model.dropout=0", "model.batch_norm=false", "loss=sed_doa", "sampler.batch_size=5"],
    "clips": ["model.batch_norm=false", "sampler.n_labels=5", "sampler.n_instances=3", "impl=checked"],
}


def assert_same_training(found, expected):
    assert [step["batch"] for step in found.steps()] == [step["batch"] for step in expected.steps()]
    for key in ("loss", "grad_norm"):
        assert [step[key] for step in found.steps()] == [
            pytest.approx(step[key], rel=1e-4) for step in expected.steps()
        ]
    assert found.steps()[0]["stats"] == pytest.approx(expected.steps()[0]["stats"], rel=0.01)  # a mean over the shares
    weights = [checkpoints.load(run.folder / "checkpoints/last.pt")["weights"] for run in (found, expected)]
    torch.testing.assert_close(*weights, rtol=1e-4, atol=1e-6)
    assert found.result()["metrics"] == pytest.approx(expected.result()["metrics"], rel=1e-3)


def processes_in(folder):
    found = psutil.process_iter(["cmdline", "status"])
    return [p for p in found if str(folder) in " ".join(p.info["cmdline"] or []) and p.info["status"] != "zombie"]


@pytest.mark.parametrize("n_rows", [1, 2, 5, 7, 24])
@pytest.mark.parametrize(("n_ranks", "per_rank", "couples"), [(1, 3, False), (3, 2, False), (3, 1, True)])
def test_micro_batches_cover_each_row_once(n_rows, n_ranks, per_rank, couples):
    by_rank = [Partition(rank, n_ranks, per_rank, couples).own(n_rows) for rank in range(n_ranks)]
    parts = sorted(part for own in by_rank for part in own)
    assert [row for part in parts for row in part.rows] == list(range(n_rows))
    assert min(len(part.rows) for part in parts) >= min(2, n_rows)
    assert not couples or len(parts) in (1, n_ranks)


@pytest.mark.parametrize("dataset", WITHOUT_NOISE)
@pytest.mark.slow
def test_two_ranks_and_accumulation_take_the_steps_of_one(cli, dataset):
    def train(*arguments):
        return getattr(cli, dataset)(*PLAIN, *WITHOUT_NOISE[dataset], *arguments)

    alone, both = train().succeeded(), train("trainer.ranks=2").succeeded()
    assert_same_training(both, alone)
    assert not processes_in(both.folder)
    if dataset == "clips":
        train("trainer.accumulate=2").refused("trainer.accumulate must be 1")
    else:
        assert_same_training(train("trainer.accumulate=3").succeeded(), alone)


@pytest.mark.slow
def test_a_dead_rank_ends_the_job_which_resumes_on_another_number(cli):
    Path("plan-5-1").write_text("SIGKILL")
    run = cli.toy("trainer.device=cpu", "trainer.ranks=2", "trainer.workers=1", "loss.fault=planned")
    run.refused("Rank 1 was killed by SIGKILL")
    assert run.result()["status"] == "killed"
    assert "goes from 2 to 1" in cli.run("train", f"resume={run.folder}", "trainer.ranks=1").succeeded().err
    assert [step["batch"] for step in run.steps()] == [step["batch"] for step in cli.toy().steps()]
    assert run.result()["metrics"]["val/rows"] == 21
    assert not processes_in(run.folder)


@pytest.mark.slow
def test_two_nodes_under_torchrun_share_one_checked_run(cli):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    line = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    job = ["-m", "fastexp.train", "--config-dir", CONF, "dataset=toy", "impl=checked", "trainer.device=cpu"]
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    nodes = [subprocess.Popen([*line, f"--node-rank={rank}", *job], env=loopback) for rank in range(2)]
    assert [node.wait(200) for node in nodes] == [0, 0]
    (folder,) = map(RunFolder, Path("outputs").iterdir())
    result = folder.read_result()
    assert (result["status"], result["metrics"]["test/rows"], folder.read_config()["trainer"]["ranks"]) == (
        "finished",
        9,
        2,
    )
    assert {pair["checks"] for pair in result["checks"]["pairs"].values()} == {6}


@pytest.mark.slow
def test_a_job_that_torchrun_restarts_resumes(cli):
    Path("plan-5-1").write_text("SIGKILL")
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = ["--master-addr=127.0.0.1", f"--master-port={server.getsockname()[1]}"]
    line = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1", *address]
    job = ["-m", "fastexp.train", "--config-dir", CONF, "dataset=toy", "loss.fault=planned", "trainer.device=cpu"]
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    subprocess.run([*line, *job], env=loopback, timeout=90, check=True)
    (result,) = (RunFolder(path).read_result() for path in Path("outputs").glob("2*"))
    unbroken = cli.toy("trainer.ranks=2", "trainer.device=cpu").result()
    assert (result["resumed_from"], result["weights_sha256"]) == ([3], unbroken["weights_sha256"])
