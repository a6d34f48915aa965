"""The examples in the docs run, and the docs name every key."""

import argparse
import inspect
import re
import runpy
import shlex
import shutil
import sys
from dataclasses import asdict
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from fastexp.config.schema import Config
from fastexp.datasets import ClipsDataset, CriteoDataset, SeldDataset, TranslationDataset
from fastexp.support.config_keys import COMPONENTS, flatten

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize(("example", "name", "dataset"), [(0, "mine", "nat"), (1, "against_pml", "clips")])
@pytest.mark.slow
def test_the_examples_of_own_pairs(cli, monkeypatch, example, name, dataset):
    code, configs, commands = (blocks("docs/own-components.md", language) for language in ("python", "yaml", "sh"))
    Path("my_loss.py").write_text(code[0])
    Path("my_conf/loss").mkdir(parents=True)
    Path(f"my_conf/loss/{name}.yaml").write_text(configs[example])
    monkeypatch.syspath_prepend(cli.folder)
    sweep = getattr(cli, dataset)(*shlex.split(commands[2 * example].partition("fastexp train")[2])).succeeded()
    assert sweep.pair["verdict"] in ("identical", "equivalent")


def users_files(page):
    """Demo data, under the names that the page's commands have for a user's files."""
    dataset = {"criteo": CriteoDataset, "seld": partial(SeldDataset, demo_scenes=2), "clips": ClipsDataset}
    shutil.copytree(dataset.get(page, TranslationDataset)().raw_path, "FOLDER")
    first = min(file for file in Path("FOLDER").rglob("*") if file.is_file() and file.suffix != ".csv")
    if page == "clips":
        rows = [f"{file.absolute()},{file.parent.name}" for file in sorted(Path("FOLDER").rglob(f"*{first.suffix}"))]
        Path("FSDD").mkdir()
        Path("FSDD/clips.csv").write_text("\n".join(["path,label", *rows]))
    clicks = (f'{k % 2},{k % 3 * 49.5},u{k % 5},"{k % 7}, TX",a{k % 9}|b\n' for k in range(200))
    Path("clicks.csv").write_text("".join(["clicked,price,user,city,tags\n", *clicks]))
    Path("input.de").write_text("eins\nzwei\n")
    return {r"\b(\w*FOLDER\w*|days)\b(\.\.\.)?": "FOLDER", r"\b(train|test)\.txt|INPUT": str(first)}


@pytest.mark.parametrize("page", ["README", "translation", "criteo", "seld", "clips", "runs", "scaling", "verdicts"])
@pytest.mark.slow
def test_a_pages_commands_run(cli, monkeypatch, page):
    """As they stand, but for fewer steps. Those of launchers and sweepers have tests of their own."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    text = "".join(blocks("README.md" if page == "README" else f"docs/{page}.md", "sh"))
    for placeholder, name in users_files(page).items():
        text = re.sub(placeholder, name, text)
    commands = [shlex.split(line, comments=True) for line in re.findall(r"^fastexp (?!.*hydra/)(.*)", text, re.M)]
    assert commands
    small = ["trainer.max_steps=2", "trainer.isolate=false", *["dataset.limit=30"] * (page not in ("README", "criteo"))]
    small.append("compare.race=false")
    if page in ("runs", "scaling", "verdicts"):
        cli.run("train", *small[1:], "trainer.max_epochs=1", "hydra.run.dir=RUN").succeeded()
    for name, *arguments in commands:
        own = {word.partition("=")[0] for word in arguments}
        arguments = [word for word in arguments if not word.startswith("trainer.max_steps")]
        if name == "compare":
            arguments = ["RUN"]
        elif name not in ("predict", "runs") and "resume" not in own:
            arguments += [word for word in small if word.partition("=")[0] not in own - {"trainer.max_steps"}]
            arguments += ["hydra.run.dir=RUN"] * (not Path("RUN").exists())
            arguments += ["trainer.device=cpu"] * ("trainer.ranks" in own)  # Each rank would need a GPU.
        cli.run("__main__", name, *arguments, fresh="trainer.ranks" in own).succeeded()


@pytest.mark.parametrize("page", ["README.md", "docs/check-pair.md"])
def test_the_examples_of_check_pair(capsys, page):
    exec(blocks(page, "python")[0], {})
    assert "The same on" in capsys.readouterr().out


def test_the_examples_of_exploring_and_of_the_other_checks(capsys, tmp_path):
    first, _, gaps, exploring, in_a_suite = blocks("docs/check-pair.md", "python")
    names = {}
    for block in (first, gaps, exploring, in_a_suite.replace("speedup=1.2, ", "")):
        exec(block, names)
    names["test_cross_entropy_is_the_same_and_faster"](tmp_path)
    assert "size 63 in place of 64" in capsys.readouterr().out
    for block in blocks("docs/other-checks.md", "python"):
        exec(block, names)
    assert "The same on 200 step(s)" in capsys.readouterr().out
    assert names["growth"].growth.memory_exponents[0] > 1.8


def test_the_axe_example():
    names = {}
    exec(blocks("docs/translation-losses.md", "python")[0], names)
    torch.testing.assert_close(names["fused"], names["loss"])
    assert names["hidden"].grad[1, :3].any()
    assert not names["hidden"].grad[1, 3:].any()
    assert (names["where"] == -100).tolist() == [[False] * 4, [False, False, True, True]]


def test_the_fairseq_criterion_against_a_stand_in(monkeypatch):
    logged, parser = {}, argparse.ArgumentParser()
    base = type("FairseqCriterion", (), {"padding_idx": 1, "__init__": lambda self, task: None})
    criterions = SimpleNamespace(FairseqCriterion=base, register_criterion=lambda name: lambda cls: cls)
    metrics = SimpleNamespace(log_scalar=lambda name, value, *_, **__: logged.update({name: value}))
    monkeypatch.setitem(sys.modules, "fairseq.logging", SimpleNamespace(metrics=metrics))
    monkeypatch.setitem(sys.modules, "fairseq.criterions", criterions)
    criterion_class = runpy.run_path(str(ROOT / "examples/fairseq_axe/__init__.py"))["AXECriterion"]
    criterion_class.add_args(parser)
    criterion = criterion_class(None, **vars(parser.parse_args(["--label-smoothing", "0"])))
    targets = torch.tensor([[0, 5, 6, 2], [0, 7, 2, 1]])
    length = {"out": torch.zeros(2, 4), "tgt": torch.tensor([3, 2]), "factor": 0.1}
    outputs = {"word_ins": {"out": 50.0 * torch.nn.functional.one_hot(targets)}, "length": length}
    sample = {"net_input": {"src_tokens": 0, "src_lengths": 0}, "prev_target": 0, "target": targets, "ntokens": 7}
    _, _, log = criterion.forward(lambda *_: outputs, sample)
    criterion.reduce_metrics([log, log])
    torch.testing.assert_close(logged["loss"], 0.1 * torch.tensor(4.0).log())


def test_the_examples_of_ones_own_loop(monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    for block in blocks("docs/own-loop.md", "python"):
        exec(block, {})
    assert "[8, 7, 640, 200]) torch.Size([8, 80, 12]" in capsys.readouterr().out


def test_arcface_by_yaml_trains_its_own_weights(cli):
    Path("my_conf/loss").mkdir(parents=True)
    Path("my_conf/loss/arcface.yaml").write_text(*blocks("docs/clips.md", "yaml"))
    runs = [cli.clips("--config-dir", "my_conf", "loss=arcface", f"trainer.max_steps={n}").succeeded() for n in (1, 2)]
    first, second = (torch.load(run.folder / "checkpoints/last.pt")["weights"]["loss.W"] for run in runs)
    assert not first.equal(second)


def test_the_example_of_id_remapping(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(*blocks("docs/criteo.md", "python"), names)
    assert names["indices"].tolist() == [[2, 3], [1, 2]]
    assert names["sizes"] == [3, 4]


def test_the_audio_examples():
    seld, clips = {}, {}
    exec(*blocks("docs/seld.md", "python"), seld)
    for block in blocks("docs/clips.md", "python"):
        exec(block, clips)
    assert clips["loss"] > 0
    assert seld["features"].shape == (7, 81, 200)
    assert clips["model"].weight.grad.any()


@pytest.mark.parametrize("key", [key for key in flatten(asdict(Config())) if key not in COMPONENTS])
def test_every_key_is_documented(key):
    assert f"`{key}`" in (ROOT / "docs/configuration.md").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def api():
    return SimpleNamespace(**runpy.run_path(str(ROOT / "docs/make_api.py")))


def test_the_api_reference_is_that_of_the_public_names(api):
    text = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    assert re.findall(r"^### (\w+)", text, re.MULTILINE) == [
        n for module in api.public_modules() for n in module.__all__
    ]
    assert text == api.page(), "Run python docs/make_api.py"


def test_every_public_name_describes_its_arguments(api):
    """Itself, or by naming another public name that does."""
    public = {name: getattr(module, name) for module in api.public_modules() for name in module.__all__}
    undescribed = []
    for name, value in public.items():
        if inspect.isfunction(value) or inspect.isclass(value):
            assert value.__doc__, name
            assert not value.__doc__.startswith(f"{name}("), name  # What a dataclass makes up.
            texts = [
                value.__doc__,
                *(public[k].__doc__ or "" for k in re.findall(r"`(\w+)`", value.__doc__) if k in public),
            ]
            described = re.findall(r"\w+", " ".join(re.findall(r"^ +((?:\**\w+, )*\**\w+):", "\n".join(texts), re.M)))
            if (call := api.signature(name, value)) not in (name, f"{name}()"):
                undescribed += [f"{call}: {key}" for key in inspect.signature(value).parameters if key not in described]
    assert undescribed == []


@pytest.mark.parametrize(
    "page",
    [ROOT / "README.md", ROOT / "benchmarks/README.md", *sorted(ROOT.glob("docs/*.md"))],
    ids=lambda page: page.name,
)
def test_a_pages_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([\w./-]*)(?:#([\w-]+))?\)", page.read_text(encoding="utf-8")):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
