"""The files in examples/, used as the manual says."""

import ast
import re
import shlex
import shutil
from importlib import import_module
from pathlib import Path

import pytest
import torch

from examples import gather_once
from examples.z_loss import ZLoss
from fastexp import check_pair
from fastexp.losses import axe_loss

ROOT = Path(__file__).parents[2]
TEXT = ["--config-dir", ROOT / "examples/conf", "dataset=text", "model.width=16", "dataset.context=16"]


@pytest.mark.parametrize("file", sorted(ROOT.glob("examples/*.py")), ids=lambda file: file.name)
def test_an_example_imports_only_public_names(file):
    imports = [node for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.ImportFrom)]
    used = {(node.module, alias.name) for node in imports for alias in node.names if "fastexp" in node.module}
    assert {(module, name) for module, name in used if name not in import_module(module).__all__} == set()


@pytest.mark.parametrize("page", ["own-model", "own-dataset", "own-components"])
@pytest.mark.slow
def test_the_manuals_commands(cli, page):
    shutil.copytree(ROOT / "examples", "examples")
    shutil.copy(ROOT / "README.md", ".")
    shutil.copytree(ROOT / "docs", "docs")
    lines = re.findall(r"^fastexp train (.*examples/conf.*)", (ROOT / f"docs/{page}.md").read_text("utf-8"), re.M)
    assert lines
    for line in lines:
        words = [word for word in shlex.split(line, comments=True) if "max_steps" not in word]
        cli.train(*words, "trainer.max_steps=3").succeeded()


@pytest.mark.parametrize(("experiment", "layer"), [("digits", "second"), ("language_model", "lm_head")])
@pytest.mark.slow
def test_a_planted_bug_fails_an_examples_sweep(cli, monkeypatch, experiment, layer):
    module, name = import_module(f"examples.{experiment}"), {"digits": "Net", "language_model": "llama"}[experiment]
    make = getattr(module, name)

    def planted(impl):
        model = make(impl, width=16)
        if impl == "optimized":
            model.get_submodule(layer).weight.register_hook(lambda gradient: 1.01 * gradient)
        return model

    monkeypatch.setattr(module, name, planted)
    shutil.copytree(ROOT / "docs", "docs")
    settings = ["--config-dir", ROOT / "examples/conf", f"experiment={experiment}", "trainer.max_steps=2"]
    pair = cli.train(*settings, "-m", "impl=reference,optimized").pair
    assert (pair["verdict"], pair["component"]) == ("different", "model")
    assert f"{layer}.weight" in pair["reason"]


def test_the_text_dataset_learns_and_resumes(cli):
    settings = [*TEXT, "optimizer.lr=0.03", "trainer.validate_every=20"]
    whole, half = (cli.train(*settings, f"trainer.max_steps={steps}").succeeded() for steps in (40, 20))
    assert whole.result()["metrics"]["val/bits_per_byte"] < 3  # Guessing takes 8.
    assert "val/bits_per_byte" in whole.out
    cli.run("train", f"resume={half.folder}", "trainer.max_steps=40").succeeded()
    assert half.result()["weights_sha256"] == whole.result()["weights_sha256"]


def test_the_text_dataset_refuses_a_short_file(cli):
    Path("short.txt").write_text("abc")
    cli.train(*TEXT, "dataset.path=short.txt").refused("short.txt has 3 bytes")


@pytest.mark.parametrize("weight", [0, 1e-4, 0.5])
def test_the_z_loss_is_its_reference(weight):
    torch.manual_seed(0)
    cases = [
        (scale * torch.randn(n, v), torch.randint(v, (n,))) for n, v, scale in [(63, 257, 1), (1, 2, 1), (9, 50, 40)]
    ]
    assert check_pair(ZLoss("reference", weight), ZLoss("optimized", weight), cases, time_s=0)
    assert not check_pair(ZLoss("reference", weight + 0.01), ZLoss("optimized", weight), cases, time_s=0)


def test_both_places_of_the_gather_give_axe():
    torch.manual_seed(0)
    logits, targets = torch.randn(3, 7, 30), torch.randint(1, 30, (3, 5))
    assert check_pair(gather_once.in_the_loop, gather_once.once, (logits, targets), time_s=0)
    expected = axe_loss(logits, targets, [7] * 3, [5] * 3, reduction="none")
    torch.testing.assert_close(gather_once.once(logits, targets), expected)
