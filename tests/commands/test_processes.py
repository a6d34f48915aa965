"""The commands as users run them, with a process for each job."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from devices import PEAKS_ARE_OWN
from waiting import posix_only, wait_until

from fastexp.jobs import processes
from fastexp.runs.folder import RunFolder
from fastexp.support import machine, memory
from fastexp.support.signals import is_alive


@pytest.mark.slow
def test_real_text_is_equivalent_and_repeats_from_its_run_yaml(cli, shared):
    data = [f"dataset.path={shared / 'data/translation/multi30k'}", "dataset.limit=500", "dataset.vocab_size=500"]
    settings = [
        "trainer.max_steps=8",
        "model.dropout=0.1",
        "compare.race=true",
        "compare.budget_s=20",  # So that a race fits on a slow, busy machine too.
        f"cache_dir={cli.folder / 'cache'}",
    ]
    sweep = cli.nat("-m", "impl=reference,optimized", *data, *settings, fresh=True).succeeded()
    first, second = sweep.result("0"), sweep.result("1")
    assert sweep.pair["verdict"] == "equivalent"
    assert all(flag.startswith("Other programs took") for flag in sweep.pair["flags"])  # Such as other tests.
    assert first["prepare"] == second["prepare"] | {"cached": False}
    assert second["prepare"]["cached"]
    if PEAKS_ARE_OWN:
        assert first["prepare"]["peak_rss_mb"] < first["peak_rss_mb"] / 2  # Its process never loaded torch.

    again = cli.train("--config-dir", sweep.folder / "1", "--config-name", "run", "trainer.workers=2", fresh=True)
    assert again.succeeded().result()["weights_sha256"] == second["weights_sha256"]
    flipped = cli.train("--config-dir", sweep.folder / "1", "--config-name", "run", "impl=reference")
    assert flipped.succeeded().result()["weights_sha256"] == first["weights_sha256"]


@pytest.mark.skipif(not PEAKS_ARE_OWN, reason="Linux without /proc")
@pytest.mark.slow
def test_each_job_has_its_own_peak_memory(cli):
    sweep = cli.nat(
        "-m", "model.ffn_width=20000,16", "trainer.device=cpu", "trainer.max_steps=1", fresh=True
    ).succeeded()
    wide, narrow = sweep.result("0"), sweep.result("1")
    assert wide["peak_rss_mb"] > narrow["peak_rss_mb"] + 100
    assert wide["libraries_mb"] == pytest.approx(narrow["libraries_mb"], abs=40)
    assert narrow["libraries_mb"] > 0.7 * narrow["peak_rss_mb"]


def test_peak_memory_without_proc(monkeypatch):
    with_proc = memory.own_peak_rss_mb()
    monkeypatch.setattr(memory, "PROC_STATUS", Path("/absent"))
    assert with_proc * 0.9 <= memory.own_peak_rss_mb() < with_proc + 2000


@pytest.mark.slow
def test_a_bad_file_is_reported_once_from_the_preparing_process(cli):
    (cli.folder / "train.de").write_text("a\nb\n")
    (cli.folder / "train.en").write_text("a\n")
    run = cli.nat(f"dataset.path={cli.folder}", fresh=True).refused("train.de has 2 lines", "train.en has 1")
    assert run.err.count("Error") == 1
    assert "train.de has 2 lines" in run.result()["error"]


@posix_only
@pytest.mark.slow
def test_a_sweep_outlives_a_killed_job(cli):
    killed = ("loss.fault=kill", "loss.at=3", "trainer.device=cpu")  # On a GPU, a step's line comes a step late.
    sweep = cli.toy("-m", "loss.impl=optimized,reference", *killed, fresh=True).refused("SIGKILL")
    assert [sweep.result(job)["status"] for job in "01"] == ["killed", "finished"]
    assert len(sweep.steps("0")) == sweep.result("0")["steps"] == 2
    assert sweep.pair["verdict"] == "incomparable"


@posix_only
@pytest.mark.parametrize(("name", "status"), [("SIGINT", "interrupted"), ("SIGKILL", "killed")])
@pytest.mark.slow
def test_a_job_ends_with_its_command(cli, name, status):
    overrides = ["dataset=toy", "loss.fault=hang", "hydra.run.dir=run"]
    line = [sys.executable, "-m", "fastexp.train", "--config-dir", Path(__file__).parents[1] / "conf", *overrides]
    command = subprocess.Popen(
        line, stderr=subprocess.PIPE, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    )
    wait_until(lambda: Path("hanging").exists() and Path("hanging").read_text())
    worker = psutil.Process(int(Path("hanging").read_text()))
    for _ in range(2):  # The first Ctrl-C waits for the step, which here never ends.
        command.send_signal(getattr(signal, name))
        time.sleep(0.5)
    assert b"Traceback" not in command.communicate(timeout=60)[1]
    wait_until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
    assert command.returncode != 0
    assert RunFolder(Path("run")).read_result()["status"] == status


def test_library_parts_load_neither_hydra_nor_zarr():
    program = "import sys, fastexp.losses, fastexp.samplers; print({'hydra', 'zarr', 'omegaconf'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"


@posix_only
@pytest.mark.slow
def test_ctrl_c_to_the_whole_group_saves_and_a_kill_loses_nothing(cli):
    settings = ["dataset=toy", "trainer.max_steps=400", "trainer.workers=1", "trainer.validate_every=150"]
    first = ["--config-dir", Path(__file__).parents[1] / "conf", *settings, "hydra.run.dir=run"]
    folder = RunFolder(Path("run"))
    for arguments, number, n_steps in [(first, signal.SIGINT, 20), (["resume=run"], signal.SIGKILL, 170)]:
        command = subprocess.Popen(
            [sys.executable, "-m", "fastexp.train", *arguments],
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        wait_until(lambda n_steps=n_steps: len(folder.read_steps()) >= n_steps)
        os.killpg(command.pid, number)
        assert command.wait(60) != 0
        if number == signal.SIGINT:
            assert folder.read_result()["status"] == "interrupted"
            saved = len(folder.read_steps())
    cli.run("train", "resume=run", "trainer.isolate=false", "trainer.workers=0").succeeded()
    assert folder.read_result()["resumed_from"][0] == saved
    assert (
        folder.read_result()["weights_sha256"] == cli.train(*settings, "trainer.workers=0").result()["weights_sha256"]
    )


@posix_only
@pytest.mark.parametrize(("launcher", "number"), [("joblib", "SIGINT"), ("submitit_local", "SIGKILL")])
@pytest.mark.slow
def test_a_launchers_jobs_save_when_their_command_ends_and_then_reach_the_table(cli, launcher, number):
    pytest.importorskip(f"hydra_plugins.hydra_{launcher.partition('_')[0]}_launcher")
    arguments = ["--config-dir", Path(__file__).parents[1] / "conf", "-m", "dataset=toy", f"hydra/launcher={launcher}"]
    arguments += [
        "loss.impl=reference,optimized",
        "trainer.workers=1",
        "trainer.max_steps=300",
        "trainer.validate_every=300",
    ]
    arguments += ["hydra.sweep.dir=sweep", *["hydra.launcher.n_jobs=2"] * (launcher == "joblib")]
    command = subprocess.Popen(
        [sys.executable, "-m", "fastexp.train", *arguments],
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    jobs = [RunFolder(Path("sweep", name)) for name in "01"]
    wait_until(lambda: any(job.steps_file.exists() for job in jobs))
    family, training = (
        psutil.Process(command.pid).children(recursive=True),
        [job for job in jobs if job.steps_file.exists()],
    )
    (os.killpg if number == "SIGINT" else os.kill)(command.pid, getattr(signal, number))
    assert command.wait(60) != 0
    wait_until(lambda: not any(is_alive(process.pid) for process in family))
    assert all(
        job.read_result()["status"] == "interrupted" and job.checkpoint_file("last").exists() for job in training
    )
    assert "identical" in cli.run("train", *arguments, fresh=True).succeeded().out


@pytest.mark.parametrize(
    ("busy_shares", "n_threads", "own_choice", "policy"),
    [
        ([0.0], 2, None, None),
        ([0.5, 0.5], 2, None, "PASSIVE"),
        ([0.5, 0.0], 2, None, None),
        ([], 1, None, None),
        ([], 2, "ACTIVE", "ACTIVE"),
    ],
)
def test_threads_wait_passively_only_beside_lasting_load(monkeypatch, busy_shares, n_threads, own_choice, policy):
    shares, slept = iter(busy_shares), []

    def two_cores(*_):
        return machine.ProcessorTime(2 * slept[-1], 2 * slept[-1] * next(shares), 0)

    monkeypatch.setattr(machine.time, "sleep", slept.append)
    monkeypatch.setattr(machine.ProcessorTime, "since", two_cores)
    monkeypatch.setattr(processes, "_waiting", {"OMP_WAIT_POLICY": "of an earlier job"})
    monkeypatch.setenv("OMP_WAIT_POLICY", own_choice or "")
    if not own_choice:
        monkeypatch.delenv("OMP_WAIT_POLICY")
    processes._choose_waiting(n_threads)
    assert processes._environment().get("OMP_WAIT_POLICY") == policy
