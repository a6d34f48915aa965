"""The command, on a script with one fault at a time."""

import json
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from benchmarks import slow_script
from fastexp.profiling.sampler import py_spy

pytest.importorskip("memray")
pytestmark = pytest.mark.skipif(sys.platform != "linux" or not py_spy(), reason="py-spy needs root elsewhere")
PYTHON = shlex.quote(sys.executable)


@pytest.fixture
def profile(cli):
    shutil.copy(slow_script.__file__, "train.py")

    def profile(*arguments):
        outcome = cli.run("profile", *arguments, "--output", "result", "--allow-writes", fresh=True)
        outcome.found = json.loads(Path("result/profile.json").read_text()) if not outcome.code else None
        return outcome

    return profile


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "phase", "is_starved"),
    [
        ("sampler", "data", False),
        ("transform", "data", True),
        ("gather", "backward", False),
        ("remapping", "start-up", False),
    ],
)
def test_the_slow_line_comes_first(profile, fault, phase, is_starved):
    found = profile(f"{PYTHON} train.py {fault}", "--seconds", "2", "--no-memory").succeeded().found
    first = found["lines"][0]
    assert (first["file"], first["code"].rpartition("# ")[2], first["phases"][0]) == ("train.py", fault, phase)
    assert any("num_workers" in advice for advice in found["advice"]) == is_starved
    assert sum(found["phases"].values()) == pytest.approx(found["step_s"])


@pytest.mark.slow
def test_the_copy_comes_first_among_the_lines_that_hold_the_peak(profile):
    memory = profile(f"{PYTHON} train.py concatenation", "--steps", "40").succeeded().found["memory"]
    first = memory["lines"][0]
    assert (first["code"], first["kind"]) == ("return np.concatenate(parts)  # concatenation", "arrays")
    assert first["mb"] == pytest.approx(20 * 200_000 * 32 * 4 / 2**20, rel=0.01)
    assert (memory["peak_when"], memory["leak_mb_a_step"]) == ("in start-up", None)
    assert "np.concatenate(parts)" in Path("result/profile.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["graphs", "arrays"])
def test_a_leak_is_named_by_the_line_that_keeps_it(profile, fault):
    found = profile(f"{PYTHON} train.py {fault} 50").succeeded().found
    assert found["memory"]["leak_lines"]["kept by"]["code"].endswith(f"# {fault}")
    assert found["steps"] == 46
    if fault == "arrays":
        assert found["memory"]["leak_mb_a_step"] == pytest.approx(9 * 32 * 100 * 4 / 2**20, rel=0.15)
    assert any(".detach()" in advice for advice in found["advice"])


@pytest.mark.slow
def test_two_commands_differ_by_phase_and_line(profile):
    outcome = profile(f"{PYTHON} train.py sampler", f"{PYTHON} train.py none", "--seconds", "1", "--no-memory")
    rows = [line.split() for line in outcome.succeeded().out.splitlines()]
    assert next(row for row in rows if row[0] == "data")[5].startswith("-")
    assert any(row[0].startswith("train.py:") and "members" in row for row in rows)
    assert rows[-1][:5] == ["To", "judge", "B:", "fastexp", "ab"]


def test_a_script_that_never_trains_is_profiled_whole_and_without_its_secrets(profile, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "hunter2hunter2")
    Path("prepare.py").write_text(
        'import time\nheld = b"x" * 10**8  # <script>hunter2hunter2\ntime.sleep(1)\nopen("made", "w")\n'
    )
    outcome = profile(f"{PYTHON} prepare.py").succeeded()
    found, page = outcome.found, Path("result/profile.html").read_text()
    assert (found["steps"], found["lines"][0]["line"], found["memory"]["lines"][0]["line"]) == (0, 3, 2)
    assert "hunter2" not in page + outcome.out + json.dumps(found)
    assert "<script>" not in page


def test_a_crash_and_a_foreign_file_stop_it(profile):
    profile(f"{PYTHON} -c '1 / 0'").refused("ZeroDivisionError")
    Path("result/profile.json").write_text("mine")
    profile("true").refused("--overwrite")
    assert Path("result/profile.json").read_text() == "mine"


@pytest.mark.slow
def test_a_script_that_fails_after_some_steps_has_no_profile(profile):
    steps = "w = torch.ones(1, requires_grad=True); [w.sum().backward() for _ in range(9)]"
    profile(f"{PYTHON} -c 'import torch; {steps}; exit(7)'").refused("status 7")


@pytest.mark.slow
def test_a_run_of_our_own_gets_the_summary(cli):
    cli.run(
        "train", "dataset=seld", "trainer.max_steps=14", "trainer.profile_steps=50", "hydra.run.dir=run"
    ).succeeded()
    found = json.loads(Path("run/profile.json").read_text())
    assert "Its phases: data" in Path("run/train.log").read_text()
    assert found["steps"] == 10
    assert {"forward", "backward"} <= {phase for line in found["lines"] for phase in line["phases"]}
