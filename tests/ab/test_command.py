"""The command: reports, baselines, budgets and exit statuses."""

import json
import lzma
import os
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from benchmarks import slow_script
from fastexp.ab.processes import Running, Script, workspace
from fastexp.ab.profiles import where_the_gain_lies
from fastexp.ab.recorder.settings import ProfilePlan, RecorderSettings

pytestmark = pytest.mark.skipif(os.name != "posix", reason="fastexp.ab needs POSIX")
TRAIN = f"{shlex.quote(sys.executable)} train.py"


@pytest.fixture
def ab(cli):
    shutil.copy(Path(__file__).with_name("train.py"), cli.folder)

    def ab(*arguments):
        outcome = cli.run("ab", *arguments, "--output", "result", "--allow-writes", fresh=True)
        outcome.folder = Path("result")
        return outcome

    return ab


@pytest.mark.slow
def test_a_pass_is_timed_and_reported_and_may_miss_its_budget(ab):
    outcome = ab(f"{TRAIN} short", f"{TRAIN} short fused", "--rounds", "2", "--max-memory", "0.1")
    pair = outcome.pair
    assert (outcome.code, pair["baseline"], pair["candidate"], pair["verdict"]) == (1, "A", "B", "equivalent")
    assert "all 12 steps" in pair["reason"]
    assert 0 < pair["resolution"] < 1e-8
    assert (pair["speedup"]["over"], pair["speedup"]["n"]) == ("runs", 2)
    assert [(budget["name"], budget["is_met"]) for budget in pair["budgets"]] == [("max_memory", False)]
    assert all("0.1 is missed" in Path("result", name).read_text() for name in ("report.md", "report.html"))


@pytest.mark.slow
def test_the_phase_of_a_gain_is_named(tmp_path):
    scripts = [
        Script(x, f"{shlex.quote(sys.executable)} {slow_script.__file__} {x}", tmp_path) for x in ("sampler", "none")
    ]
    with workspace(tmp_path, 600, allows_writes=True) as space:
        (sentence,) = where_the_gain_lies(scripts, [0.03, 0.001], 20, space)
    assert sentence.startswith("The gain lies in: data (-2")
    assert ";" not in sentence


@pytest.mark.slow
def test_a_baseline_judges_later_commands_without_a(ab):
    shutil.copy("train.py", "old.py")
    ab(
        "--save", "base.ab", f"{shlex.quote(sys.executable)} old.py dropout", "--steps", "24", "--rounds", "2"
    ).succeeded()
    Path("old.py").unlink()
    right = ab("--against", "base.ab", f"{TRAIN} dropout accumulate fused", "--rounds", "2", "--max-memory", "10")
    assert "the first 24 steps" in right.succeeded().pair["reason"]
    assert right.pair["budgets"][0]["is_met"]
    wrong = ab("--against", "base.ab", f"{TRAIN} dropout late")
    assert (wrong.code, wrong.pair["component"], wrong.pair["step"]) == (1, "update", 24)
    assert ab("--against", "base.ab", f"{TRAIN} dropout redrawn").code == 3


def test_no_step_and_a_crash_exit_with_3(ab):
    for command, verdict, words in [("true", "unsettled", "No training step"), ("false", "incomparable", "status 1")]:
        outcome = ab(command, command)
        assert (outcome.code, outcome.pair["verdict"]) == (3, verdict)
        assert words in outcome.pair["reason"]


@pytest.mark.parametrize("option", ["--save", "--against"])
@pytest.mark.parametrize("content", [b"my notes", lzma.compress(b"[]"), lzma.compress(json.dumps({}).encode())[:-9]])
def test_a_file_that_is_no_baseline_is_neither_read_nor_replaced(cli, option, content):
    Path("file").write_bytes(content)
    words = "would overwrite" if option == "--save" else "is no baseline"
    assert cli.run("ab.__main__", option, "file", "true", "--allow-writes").refused(words).code == 2
    assert Path("file").read_bytes() == content


@pytest.mark.parametrize(
    ("is_crowded", "timing", "policy"),
    [(True, {}, "PASSIVE"), (True, {"n_ticks": 5}, ""), (True, {"profile": ProfilePlan(5)}, ""), (False, {}, "")],
)
def test_on_busy_cores_only_untimed_runs_wait_passively(tmp_path, monkeypatch, is_crowded, timing, policy):
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    script, settings = Script("A", 'echo "$OMP_WAIT_POLICY"', tmp_path), RecorderSettings(**timing)
    with (
        workspace(tmp_path, 600, allows_writes=True) as space,
        Running(script, "A", space._replace(is_crowded=is_crowded), settings) as run,
    ):
        assert not list(run.records())
    assert run.log.read_text().strip() == policy
