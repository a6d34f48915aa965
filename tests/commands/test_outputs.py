"""Every command replaces only what fastexp wrote, takes no URL for a folder, and passes on no control code or path."""

import multiprocessing
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import soundfile
from click_logs import as_text, random_rows
from conftest import SMALL_NAT, TESTS
from toy import Rows

from fastexp.engine.data import BatchReader, GlobalBatch, Partition

pytestmark = pytest.mark.slow

TOY = ["--config-dir", TESTS / "conf", "dataset=toy", "trainer.isolate=false", "compare.race=false"]
REPORT = ["comparison.json", "report.html", "report.md", "runs.csv"]
CODES = "\x1b[2J\x9b8m\u202e"


class Case(NamedTuple):
    arguments: list
    """With OUT for the folder to write to."""
    files: list
    repeats: bool = True

    def run(self, cli, *more, out="out"):
        return cli.run(*(str(word).replace("OUT", out) for word in self.arguments), *more)

    @property
    def switch(self):
        return "overwrite=true" if self.arguments[0] in ("train", "prepare", "ablate") else "--overwrite"


def predicting(run, source, name):
    return Case(["predict", run.succeeded().folder, source, "--output", f"OUT/{name}"], [name])


def translation(cli):
    Path("in.txt").write_text("baki duzo\n")
    return predicting(cli.nat(), "in.txt", "test.en")


def clicks(cli):
    Path("day").write_bytes(as_text(random_rows(20)))
    return predicting(cli.criteo("trainer.max_steps=1"), "day", "scores.csv")


def clips(cli):
    soundfile.write("in.wav", np.random.default_rng(0).normal(0, 0.1, 4000), 16_000)
    return predicting(cli.clips(), "in.wav", "embeddings.npz")


def seld(cli):
    soundfile.write("in.wav", np.random.default_rng(0).normal(0, 0.1, (24_000, 4)), 24_000)
    return Case(
        ["predict", cli.seld().succeeded().folder, "in.wav", "task.plot=true", "--output", "OUT"], ["in.csv", "in.png"]
    )


def distil(cli):
    return Case(["distil", cli.nat().succeeded().folder, "--output", "OUT/taught.txt"], ["taught.txt"])


def export_vocabulary(cli):
    return Case(["prepare", *SMALL_NAT, "trainer.isolate=false", "export='OUT'"], ["sentencepiece.model"])


def export_clicks(cli):
    return Case(
        ["prepare", "dataset=criteo", "trainer.isolate=false", "export='OUT'"], ["day_1_sparse.npy", "vocabulary.csv"]
    )


def compare(cli):
    return Case(["compare", cli.toy().succeeded().folder, "--output", "OUT"], REPORT)


def run(cli):
    names = ["run.yaml", "result.json", "train.log", "steps.jsonl", "checkpoints/best.pt", "checkpoints/step-9000.pt"]
    return Case(["train", *TOY, "hydra.run.dir='OUT'"], names, repeats=False)


def sweep(cli):
    names = [*REPORT, "multirun.yaml", "plan.json", "0/checkpoints/last.pt"]
    return Case(["train", *TOY, "-m", "seed=0", "hydra.sweep.dir='OUT'"], names)


def ablate(cli):
    fixed = ["trainer.max_steps=1", "sampler=shuffle"]
    return Case(["ablate", *TOY, *fixed, "hydra.run.dir='OUT'"], ["report.md", "reference/run.yaml"])


def ab(cli):
    return Case(["ab.__main__", "true", "true", "--rounds", "0", "--output", "OUT"], ["report.md", "runs.csv"])


CASES = [translation, clicks, clips, seld, distil, export_vocabulary, export_clicks, compare, run, sweep, ablate, ab]


@pytest.mark.parametrize("make", CASES)
def test_a_command_replaces_only_its_own_files(cli, make):
    case, status = make(cli), 3 if make is ab else 0  # Neither of its commands trains.
    for k, name in enumerate(case.files):
        (mine := Path(f"out{k}", name)).parent.mkdir(parents=True)
        mine.write_text("a week of work")
        case.run(cli, out=f"out{k}").refused(name, case.switch)
        assert mine.read_text() == "a week of work"

    assert case.run(cli, case.switch, out="out0").code == status
    written = Path("out0", case.files[0])
    assert written.read_bytes() != b"a week of work"
    if case.repeats:
        assert case.run(cli, out="out0").code == status
        written.write_bytes(edited := written.read_bytes() + b"\n")
        case.run(cli, out="out0").refused(case.files[0])
        assert written.read_bytes() == edited

    case.run(cli, out="s3://bucket/out").refused("is a URL")
    assert not Path("s3:").exists()


def test_a_saved_config_does_not_pass_on_the_right_to_overwrite(cli):
    first = cli.toy("overwrite=true").succeeded()
    Path("old").mkdir()
    Path("old/train.log").write_text("mine")
    cli.train("--config-dir", first.folder, "--config-name", "run", "hydra.run.dir=old").refused("train.log")


@pytest.mark.parametrize("key", ["cache_dir", "FASTEXP_CACHE_DIR"])
def test_a_url_is_no_local_folder(cli, monkeypatch, key):
    if key.isupper():
        monkeypatch.setenv(key, "s3://bucket/x")
    cli.criteo(*([] if key.isupper() else [f"{key}=s3://bucket/x"])).refused("is a URL")
    assert not Path("s3:").exists()


@pytest.mark.parametrize("command", ["train", "sweep", "prepare", "compare", "ab", "predict", "stores"])
def test_control_codes_reach_no_terminal_and_no_report(cli, command):
    name = f"dataset.name='{CODES}'"
    outcome = {
        "train": lambda: cli.toy(f"loss._target_='{CODES}'"),
        "sweep": lambda: cli.toy("-m", f"{name},plain"),
        "prepare": lambda: cli.train(f"dataset.path='{CODES}'", command="prepare"),
        "compare": lambda: cli.run("compare", cli.toy(name).folder, cli.toy().folder, "--output", "out"),
        "ab": lambda: cli.run("ab.__main__", f"echo '{CODES}'; false", "true", "--output", "out"),
        "predict": lambda: cli.run("predict", CODES, "in", "--output", "out"),
        "stores": lambda: cli.run("stores", "--remove", CODES),
    }[command]()
    reports = [file.read_text(encoding="utf-8") for name in REPORT for file in cli.folder.glob(f"*/{name}")]
    assert "\\x1b[2J" in outcome.out + outcome.err
    assert not {*"\x1b\x9b\u202e"} & {*"".join([outcome.out, outcome.err, *reports])}


def test_reports_hold_no_absolute_path(cli, tmp_path_factory):
    (data := tmp_path_factory.mktemp("my data") / "day one.tsv").write_bytes(as_text(random_rows(200)))
    grid = "impl=reference,optimized", f"dataset.path='{data}','{data}.absent'", "compare.settle=false"
    cli.criteo("-m", *grid, "trainer.max_steps=2", f"cache_dir='{data.parent}/cache'")
    cli.run("ab.__main__", f"{sys.executable} -c 'open(\"{data}x\")'", "true", "--output", "out")
    reports = [file.read_text(encoding="utf-8") for name in REPORT for file in cli.folder.glob(f"*/{name}")]
    assert len(reports) == 8
    assert "day one.tsv" in "".join(reports)
    assert not [text for text in reports if cli.folder.parent.name in text or sys.prefix in text]


def test_closing_the_loader_spares_other_processes():
    batches = (GlobalBatch(k + 1, 0, k, False, np.arange(4)) for k in range(9))
    items = BatchReader(Rows(8, 0), 0, Partition()).read(batches, workers=1)
    next(items)
    (other := multiprocessing.Process(target=time.sleep, args=(60,))).start()
    items.close()
    other.join(0.2)
    assert multiprocessing.active_children() == [other]
    other.kill()


def test_check_pair_leaves_the_environment_alone():
    program = "import os, torch, fastexp; from fastexp import check_pair; before = dict(os.environ);"
    program += "check_pair(torch.abs, torch.abs, (torch.ones(2),), time_s=0.01); assert before == os.environ"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_two_sweeps_in_one_folder_run_each_job_once(cli):
    line = [sys.executable, "-m", "fastexp.train", *TOY, "-m", "seed=0,1,2", "hydra.sweep.dir=sweep"]
    commands = [subprocess.Popen(line) for _ in range(2)]
    assert [command.wait(120) for command in commands] == [0, 0]
    assert sorted(path.parent.name for path in Path("sweep").rglob("result.json")) == ["0", "1", "2"]
