"""The examples in the docs run, and the docs name every key."""

import re
import shlex
from dataclasses import asdict
from pathlib import Path

import pytest

from fastexp.config.schema import Config
from fastexp.support.nodes import COMPONENTS, flatten

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize(("example", "name", "dataset"), [(0, "mine", "nat"), (1, "against_pml", "clips")])
def test_the_examples_of_own_pairs(cli, monkeypatch, example, name, dataset):
    code, configs, commands = (blocks("docs/own-parts.md", language) for language in ("python", "yaml", "sh"))
    Path("my_loss.py").write_text(code[1])
    Path("my_conf/loss").mkdir(parents=True)
    Path(f"my_conf/loss/{name}.yaml").write_text(configs[example])
    monkeypatch.syspath_prepend(cli.folder)
    sweep = getattr(cli, dataset)(*shlex.split(commands[example].partition("fastexp.train")[2])).succeeded()
    assert sweep.pair["verdict"] in ("identical", "equivalent")


@pytest.mark.parametrize("page", ["README.md", "docs/own-parts.md"])
def test_the_examples_of_check_pair(capsys, page):
    exec(blocks(page, "python")[0], {})
    assert "The same on" in capsys.readouterr().out


def test_the_axe_example():
    names = {}
    exec(*blocks("docs/translation.md", "python"), names)
    assert names["logits"].grad[1, :3].any()
    assert not names["logits"].grad[1, 3:].any()


def test_the_audio_examples():
    seld, clips = {}, {}
    exec(*blocks("docs/seld.md", "python"), seld)
    exec(*blocks("docs/clips.md", "python"), clips)
    assert seld["features"].shape == (7, 81, 200)
    assert clips["model"].weight.grad.any()


@pytest.mark.parametrize("key", [key for key in flatten(asdict(Config())) if key not in COMPONENTS])
def test_every_key_is_documented(key):
    assert f"`{key}`" in (ROOT / "docs/configuration.md").read_text(encoding="utf-8")
