"""Timing in turns. The tests read the order of events, since a busy machine can stretch any duration."""

import gzip
import json
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from waiting import posix_only, wait_until

from fastexp.jobs import race
from fastexp.support.signals import is_alive
from fastexp.support.timing import Speedup

SLEEPY = """
import atexit, gzip, os, time
import toy
from filelock import FileLock

def log(letter):
    with open("events", "a") as file:
        file.write(letter)

class Dataset(toy.Dataset):
    def __init__(self, impl, fault, name, sleep_s=0.0):
        global SIDE
        super().__init__(impl)
        self.sleep_s, SIDE = sleep_s, "f" if sleep_s < 0.05 else "s"

    def open(self, split):
        rows, sleep_s = super().open(split), self.sleep_s
        read = rows.read
        rows.read = lambda *batch: (time.sleep(sleep_s), log(SIDE), read(*batch))[2]
        return rows

class Logging(toy.Loss):
    def forward(self, outputs, targets):
        log(SIDE.upper())
        return super().forward(outputs, targets)

class Jealous(toy.Loss):
    def __init__(self, impl, **options):
        super().__init__(impl, **options)
        self.lock = LOCK.acquire(blocking=False) and None

class Untidy(toy.Loss):
    def __init__(self, impl, **options):
        global PACKED
        super().__init__(impl, **options)
        name = os.environ["NAME"]
        toy.plain, PACKED = open(name + ".txt", "w"), gzip.open(name + ".gz", "wt")
        toy.plain.write("plain"), PACKED.write("packed")
        atexit.register(os.mkdir, name)

LOCK = FileLock("only-one")
"""
SLOW_DATA = ("-m", "dataset._target_=sleepy.Dataset", "+dataset.sleep_s=0.02,0.06", "compare.over=dataset.sleep_s")


@pytest.fixture(autouse=True)
def _sleepy(cli):
    Path("sleepy.py").write_text(SLEEPY)


@pytest.mark.parametrize("noise", [0.02, 0.08, 0.25])
def test_stopping_early_keeps_false_claims_rare(noise):
    generator, n_false = np.random.default_rng(0), 0
    for _ in range(400):
        times = np.exp(generator.normal(0, noise / 2**0.5, (race.MOST_ROUNDS, 2))).tolist()
        n_rounds = next((n for n in range(race.FEWEST_ROUNDS, len(times)) if race.is_settled(times[:n])), len(times))
        n_false += not Speedup.of(times[:n_rounds], "pairs of processes").allows(1)
    assert n_false <= 400 * 0.07


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["trainer.workers=1", "trainer.ranks=2"])
def test_a_slow_loader_cannot_read_ahead_in_the_other_sides_turn(cli, layout):
    racing = "loss._target_=sleepy.Logging", "compare.settle=false", "compare.race=true", "compare.budget_s=15"
    sweep = cli.toy(*SLOW_DATA, layout, *racing, fresh=True).succeeded()
    assert sweep.pair["speedup"]["over"] == "pairs of processes"
    assert json.loads((sweep.folder / "1/race.json").read_text())["together"]
    events = Path("events").read_text()  # The fast and the slow side's reads, and in capitals their steps.
    assert len(re.findall("F[fs]*S", events)) >= 4
    # Without the pause, nearly every turn has one. With it, a write that had begun may still end late.
    assert len(re.findall("Ff*s[fs]*(?=F)|Ss*f[fs]*(?=S)", events)) <= 1


@pytest.mark.slow
def test_sides_that_cannot_both_be_alive_alternate_and_a_race_is_not_repeated(cli):
    settings = ["-m", "loss._target_=sleepy.Jealous", "loss.impl=reference,optimized", "compare.race=true"]
    sweep = cli.toy(*settings, "compare.budget_s=8", fresh=True).succeeded()
    before = sweep.pair
    assert before["speedup"]["n"] >= 2
    assert not json.loads((sweep.folder / "1/race.json").read_text())["together"]
    cli.toy(*settings, f"hydra.sweep.dir={sweep.folder}", fresh=True).succeeded()
    assert sweep.pair["speedup"] == before["speedup"]


def test_a_race_that_does_not_fit_the_budget_claims_nothing(cli):
    pair = cli.toy("-m", "loss.impl=reference,optimized", "compare.race=true", "compare.budget_s=0").succeeded().pair
    assert pair["speedup"] is None
    assert any("compare.budget_s" in flag for flag in pair["flags"])


@pytest.mark.slow
def test_a_job_gets_its_own_environment_and_ends_as_python_would(cli):
    settings = ["loss._target_=sleepy.Untidy", "seed=0,1", "+hydra.job.env_set.NAME=seed${hydra.job.num}"]
    cli.toy("-m", *settings, fresh=True).succeeded()
    for name in ("seed0", "seed1"):
        assert (Path(f"{name}.txt").read_text(), Path(name).is_dir()) == ("plain", True)
        assert gzip.decompress(Path(f"{name}.gz").read_bytes()) == b"packed"


@posix_only
@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_no_paused_process_outlives_its_command(cli, name):
    own = ["--config-dir", Path(__file__).parents[1] / "conf", "dataset=toy", "trainer.workers=1"]
    command = subprocess.Popen(
        [sys.executable, "-m", "fastexp.train", *own, *SLOW_DATA],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    family = []

    def is_paused():
        family[:] = psutil.Process(command.pid).children(recursive=True)
        with suppress(psutil.NoSuchProcess):
            return any(process.status() == psutil.STATUS_STOPPED for process in family)

    wait_until(is_paused)
    command.send_signal(getattr(signal, name))
    assert b"Traceback" not in command.communicate(timeout=60)[1]
    wait_until(lambda: not any(is_alive(process.pid) for process in family))


HANG_UP = """
import os, socket
from multiprocessing.resource_sharer import DupFd
from fastexp.engine.data import start_worker

start_worker(os.getppid(), 0)
shared = DupFd(1)
with socket.socket(socket.AF_UNIX) as rank:
    rank.connect(shared._id[0])
    rank.recv(1)
os.write(shared.detach(), b"served")
"""


@posix_only
@pytest.mark.slow
def test_a_loader_worker_is_silent_when_its_rank_dies_while_taking_a_batch():
    done = subprocess.run([sys.executable, "-c", HANG_UP], capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("served", "")
