"""The `fastexp` command: its list, tab completion, and `fastexp runs`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from fastexp.__main__ import COMMANDS


@pytest.fixture
def fastexp(cli, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    return lambda *arguments: cli.run("__main__", *arguments)


@pytest.mark.parametrize("name", COMMANDS)
@pytest.mark.slow
def test_each_listed_command_has_a_help(fastexp, name):
    assert f"  {name} " in fastexp().succeeded().out
    assert "fastexp " in fastexp(name, "--help").succeeded().out


def test_an_unknown_command_names_the_nearest(fastexp):
    fastexp("trian").refused("train")


def test_demos_are_listed_apart_from_recipes(fastexp):
    lines = fastexp("train", "--help").out.splitlines()
    (recipes,) = (line for line in lines if line.startswith("experiment: "))
    assert ("kaggle" in recipes, "many_labels" in recipes) == (True, False)
    assert any("many_labels" in line for line in lines)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("fastexp pre", {"predict", "prepare"}),
        ("fastexp train dataset=c", {"dataset=clips", "dataset=criteo"}),
        ("fastexp train dataset=criteo trainer.max_s", {"trainer.max_steps="}),
        ("fastexp predict ", set()),
    ],
)
def test_completion(fastexp, monkeypatch, line, expected):
    monkeypatch.setenv("COMP_LINE", line)
    assert set(fastexp("-sc", "query=bash").succeeded().out.split()) == expected


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="It needs bash.")
def test_the_installed_script_completes_in_bash_and_finds_the_users_modules(cli):
    script = """
        eval "$(fastexp -sc install=bash)"
        complete -p fastexp >/dev/null && COMP_LINE="fastexp train optimizer=ada" COMP_CWORD=2 hydra_bash_completion
        echo "${COMPREPLY[@]}"
        fastexp train --config-dir "$0" dataset=toy trainer.isolate=false >/dev/null
    """
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "PYTHONPATH": ""}
    conf = Path(__file__).parents[1] / "conf"
    done = subprocess.run(["bash", "-c", script, conf], capture_output=True, text=True, env=env, check=True)
    assert set(done.stdout.split()) == {"optimizer=adagrad", "optimizer=adamw"}


def test_runs_lists_each_run_once_with_its_status_and_metric(cli, fastexp):
    sweep = cli.criteo("-m", "optimizer.impl=reference,optimized", "trainer.max_steps=2").succeeded()
    assert (sweep.folder / "1/settle").exists()
    (sweep.folder / "0/result.json").write_text("{")
    damaged, finished = (line for line in fastexp("runs", ".").succeeded().out.splitlines() if "run0" in line)
    assert "damaged" in damaged
    assert all(word in finished for word in ("finished", sweep.pair["verdict"], "optimizer.impl=optimized"))
    assert f"val/auc {sweep.result('1')['metrics']['val/auc']:.4g}" in finished
    fastexp("ab", "true", "true", "--rounds", "0", "--allow-writes", "--output", "scripts")
    assert any("unsettled" in line and "fastexp ab" in line for line in fastexp("runs", "scripts").out.splitlines())
    fastexp("runs", "absent").refused("absent")
