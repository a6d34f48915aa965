import gc
import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from importlib import import_module
from itertools import count
from pathlib import Path

import pytest
import torch

TESTS = Path(__file__).parent
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it as it is imported.
# A stray s3:// in a test must reach neither AWS nor a cloud machine's metadata service.
os.environ |= {"AWS_ENDPOINT_URL": "http://127.0.0.1:9", "AWS_EC2_METADATA_DISABLED": "true"}
SMALL_NAT = [
    "model.width=16",
    "model.ffn_width=16",
    "model.n_heads=2",
    "model.encoder_layers=1",
    "model.decoder_layers=1",
    "dataset.vocab_size=120",
    "dataset.limit=100",
    "schedule.warmup_steps=2",
    "task.timed_sentences=1",
]
SMALL_SELD = [
    "dataset=seld",
    "dataset.demo_scenes=2",
    "dataset.window_s=1",
    "model.filters=4",
    "model.width=8",
    "trainer.default_batch_size=4",
]


def pytest_addoption(parser):
    parser.addoption("--fail-aloud", action="store_true", help="Print each failure at once, in case the run is cut off")


def pytest_configure(config):
    class FailAloud:
        def pytest_runtest_logreport(self, report):
            if report.failed and (terminal := config.pluginmanager.get_plugin("terminalreporter")):
                terminal.write(f"\nFAILED {report.nodeid}\n{report.longreprtext}\n", flush=True)

    if config.getoption("fail_aloud"):
        config.pluginmanager.register(FailAloud())


def pytest_itemcollected(item):
    if item.path.parent.name == "gpu" or "triton" in item.name or "cuda" in item.name:
        item.add_marker("gpu")


def pytest_collection_finish():
    """Hydra makes many objects, and each full collection would search those of every library again."""
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_unconfigure():
    gc.unfreeze()  # Or Triton reports its objects as leaked.


@pytest.fixture(scope="session", autouse=True)
def _environment(tmp_path_factory):
    """Tests run side by side, where threads would only fight, and must not touch the user's cache."""
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setenv("FASTEXP_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def shared():
    folder = Path(os.environ.get("FASTEXP_SHARED", TESTS.parents[1] / "shared")).resolve()
    if not folder.is_dir():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"No real data in {folder} (FASTEXP_SHARED)")
    return folder


@dataclass
class Outcome:
    code: int
    out: str
    err: str
    folder: Path | None = None

    def result(self, job=""):
        def refuse(constant):
            raise AssertionError(f"{constant} is not strict JSON")

        return json.loads((self.folder / job / "result.json").read_text(), parse_constant=refuse)

    def steps(self, job=""):
        return [json.loads(line) for line in (self.folder / job / "steps.jsonl").read_text().splitlines()]

    @property
    def pairs(self):
        return json.loads((self.folder / "comparison.json").read_text())["pairs"]

    @property
    def pair(self):
        (pair,) = self.pairs
        return pair

    def succeeded(self):
        assert self.code == 0, self.out + self.err
        return self

    def refused(self, *words):
        assert self.code not in (0, None), self.out + self.err
        assert "Traceback" not in self.err
        assert all(word in self.err for word in words), self.err
        return self


class Commands:
    """Runs fastexp's commands in a folder that holds a user's own modules and configs.

    They run in this process, which is quick, unless `fresh` asks for real processes.
    """

    def __init__(self, folder, capsys, monkeypatch):
        self.folder, self._capsys, self._monkeypatch = folder, capsys, monkeypatch
        self._numbers = count()
        for name in ("own.py", "planted.py", "toy.py"):
            shutil.copy(TESTS / name, folder)
        monkeypatch.chdir(folder)

    def run(self, command, *arguments, fresh=False, env=None):
        arguments = list(map(str, arguments))
        if fresh:
            line = [sys.executable, "-m", f"fastexp.{command}", *arguments]
            done = subprocess.run(line, capture_output=True, text=True, env=os.environ | (env or {}), timeout=300)
            return Outcome(done.returncode, done.stdout, done.stderr)
        self._monkeypatch.setattr(sys, "argv", [command, *arguments])
        self._capsys.readouterr()
        try:
            code = import_module(f"fastexp.{command}").main() or 0
        except SystemExit as stop:
            code = stop.code
        return Outcome(code, *self._capsys.readouterr())

    def train(self, *arguments, command="train", fresh=False, env=None):
        folder = self.folder / f"run{next(self._numbers)}"
        where = f"hydra.{'sweep' if '-m' in arguments else 'run'}.dir={folder}"
        own = [] if "--config-dir" in arguments else ["--config-dir", TESTS / "conf"]
        quick = [f"trainer.isolate={fresh}", "compare.race=false"]
        outcome = self.run(command, *own, where, *quick, *arguments, fresh=fresh, env=env)
        outcome.folder = folder
        return outcome

    def small(self, settings, arguments, options):
        """Those settings, and 4 steps, unless the arguments say otherwise."""
        named = {str(argument).partition("=")[0] for argument in arguments}
        kept = [override for override in [*settings, "trainer.max_steps=4"] if override.split("=")[0] not in named]
        return self.train(*kept, *arguments, **options)

    def nat(self, *arguments, **options):
        return self.small(SMALL_NAT, arguments, options)

    def seld(self, *arguments, **options):
        return self.small(SMALL_SELD, arguments, options)

    def clips(self, *arguments, **options):
        return self.small(["dataset=clips"], arguments, options)

    def criteo(self, *arguments, **options):
        return self.train("dataset=criteo", *arguments, **options)

    def toy(self, *arguments, **options):
        return self.train("dataset=toy", *arguments, **options)


@pytest.fixture
def cli(tmp_path, capsys, monkeypatch):
    return Commands(tmp_path, capsys, monkeypatch)


@pytest.fixture
def golden(request):
    """Finds a golden file by its path under golden/: in the repository, or else, if large or not ours, in `shared`."""

    def find(name):
        own = TESTS / "golden" / name
        return own if own.exists() else request.getfixturevalue("shared") / "golden" / name

    return find


@pytest.fixture(scope="session")
def _s3_server():
    from benchmarks.s3 import PYTHON, serving

    pytest.importorskip("s3fs")
    if not PYTHON.exists():
        pytest.skip("No S3 server: make .venv-moto/.installed")
    with serving() as server:
        yield server


@pytest.fixture
def s3(_s3_server, tmp_path):
    """The server, without faults. `put` uploads a file or a folder under a prefix of this test's own, `url`."""
    _s3_server.behave()
    prefix = f"{tmp_path.parent.name}/{tmp_path.name}"
    _s3_server.url = f"s3://bucket/{prefix}"
    _s3_server.put = lambda source, name=None: _s3_server.upload(Path(source), f"{prefix}/{name or Path(source).name}")
    return _s3_server


@pytest.fixture(scope="session")
def few_clips(tmp_path_factory):
    """A folder of three classes with nine short clips each."""
    import numpy as np
    import soundfile

    folder, chance = tmp_path_factory.mktemp("few_clips"), np.random.default_rng(0)
    for k in range(27):
        (folder / f"class{k % 3}").mkdir(exist_ok=True)
        soundfile.write(folder / f"class{k % 3}/{k:02}.wav", chance.uniform(-0.5, 0.5, 4000 + 100 * k), 16_000)
    return folder
