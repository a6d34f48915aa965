"""What a release has promised: its names keep working, and its files keep opening."""

import json
import runpy
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
import zarr

HERE = Path(__file__).parent
INPUTS = {"translation": "input.txt", "criteo": "input.tsv", "seld": "input.wav", "clips": "input.wav"}
INPUTS["table"] = "input.csv"


@pytest.fixture(params=sorted(HERE.glob("*.tar.xz")), ids=lambda path: path.name.partition(".")[0])
def released(request, cli):
    with tarfile.open(request.param) as archive:
        archive.extractall(cli.folder, filter="data")
    dataset = request.node.callspec.params.get("dataset")
    if dataset and not Path(dataset).exists():
        pytest.skip(f"That release had no {dataset}.")


def test_the_interface_is_the_listed_one():
    listed = set((HERE / "interface.txt").read_text(encoding="utf-8").splitlines())
    found = set(runpy.run_path(str(HERE / "interface.py"))["lines"]())
    assert listed - found == set(), "A program that was written against these would break."
    assert found - listed == set(), "These would become promises. If that is meant, list them in interface.txt."


@pytest.mark.parametrize("dataset", INPUTS)
def test_a_run_predicts_as_it_did(cli, released, dataset):
    options = ["task.threshold=0.05"] if dataset == "seld" else []
    cli.run(
        "predict", f"{dataset}/run", INPUTS[dataset], *options, "--output", "now.csv", "--device", "cpu"
    ).succeeded()
    found, expected = (Path(name).read_text(encoding="utf-8") for name in ("now.csv", f"{dataset}/predicted.csv"))
    assert len(expected.splitlines()) > 1
    if dataset == "translation":
        assert found == expected
    else:
        numbers = [np.genfromtxt(text.splitlines(), delimiter=",") for text in (found, expected)]
        np.testing.assert_allclose(*numbers, rtol=1e-4, atol=1.01 if dataset == "seld" else 1e-5)  # Whole degrees.


@pytest.mark.parametrize("dataset", INPUTS)
def test_a_run_starts_again_and_resumes_from_its_store(cli, released, dataset):
    assert dict(zarr.open_group(f"{dataset}/store", mode="r").members())
    here = [f"dataset.store={dataset}/store", "dataset.path=null", "cache_dir=cache", "trainer.isolate=false"]
    again = cli.train("--config-dir", cli.folder / dataset / "run", "--config-name", "run", *here).succeeded()
    before = [json.loads(line) for line in Path(dataset, "run/steps.jsonl").read_text().splitlines()]
    assert [step["batch"] for step in again.steps()] == [step["batch"] for step in before]
    cli.run("train", f"resume={dataset}/run", *here, "trainer.max_steps=3").succeeded()
    assert json.loads(Path(dataset, "run/result.json").read_text())["resumed_from"] == [2]


def test_a_saved_config_keeps_its_meaning_wherever_it_is_copied(cli, released):
    saved = yaml.safe_load(Path("translation/run/run.yaml").read_text())
    saved["dataset"].pop("lossless", None)
    saved["trainer"]["tensorboard"] = True
    Path("mine").mkdir()
    Path("mine/old.yaml").write_text(yaml.safe_dump(saved))
    again = cli.train("--config-dir", "mine", "--config-name=old", "cache_dir=cache").succeeded()
    assert yaml.safe_load((again.folder / "run.yaml").read_text())["dataset"]["lossless"] is False
    assert list((again.folder / "tensorboard").iterdir())


def test_a_sweep_keeps_its_curves_and_times_but_claims_nothing_that_it_did_not_check(cli, released):
    (before,) = json.loads(Path("sweep/comparison.json").read_text())["pairs"]
    compared = cli.run("compare", "sweep", "--output", "report")
    (now,) = json.loads(Path("report/comparison.json").read_text())["pairs"]
    expected = (0, before["verdict"]) if Path("sweep/1/settle").exists() else (3, "unsettled")
    assert (compared.code, now["verdict"], now["speedup"]) == (*expected, None)
    assert "ms/step" in compared.out

    shutil.rmtree("sweep/1")
    assert "incomparable" in cli.run("compare", "sweep").out


def raise_format(path, *keys):
    content = node = torch.load(path) if path.suffix == ".pt" else json.loads(path.read_text())
    for key in keys[:-1]:
        node = node[key]
    node[keys[-1]] = 99
    torch.save(content, path) if path.suffix == ".pt" else path.write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("file", "keys", "command"),
    [
        ("store/zarr.json", ["attributes", "fastexp", "format"], "train dataset=criteo dataset.store=criteo/store"),
        (
            "store/zarr.json",
            ["attributes", "fastexp", "kind_format"],
            "prepare dataset=criteo dataset.store=criteo/store",
        ),
        ("run/checkpoints/best.pt", ["format"], "predict criteo/run input.tsv --output out.csv"),
        ("run/result.json", ["format"], "compare criteo/run"),
        ("run/result.json", ["format"], "train resume=criteo/run"),
    ],
)
def test_a_newer_format_is_refused_by_name(cli, released, file, keys, command):
    raise_format(Path("criteo", file), *keys)
    name, *arguments = command.split()
    here = ["trainer.isolate=false"] if name in ("train", "prepare") else []
    cli.run(name, *arguments, *here).refused(
        Path(file).name.replace("zarr.json", "store"), "format 99", "Upgrade fastexp"
    )
