"""Every file in conf/ is built and trained, and every pair among them is checked. A new one needs no line here."""

import pytest

from fastexp.config.options import CONF_DIR, built_in_options
from fastexp.runs.folder import RunFolder
from fastexp.support.config_keys import find_pairs

pytestmark = pytest.mark.slow

DATASETS = [name for name in built_in_options("dataset") if name != "torch"]  # It has no data or model of its own.
TESTED_APART = [("loss", "from_model"), ("model", "autoregressive"), ("optimizer", "torch")]
GROUPS = sorted({folder.name for folder in CONF_DIR.iterdir() if folder.is_dir()} - {"dataset", "experiment", "logger"})
SHORT = ["trainer.max_steps=2", "dataset.limit=40"]
SMALL_DATA = {"seld": ["dataset.demo_scenes=2", "dataset.window_s=1", "trainer.default_batch_size=2"]}
DO_NOT_FIT = ("does not fit this dataset", "which neither the config nor the dataset gives", "Could not override")


@pytest.mark.parametrize("dataset", DATASETS)
def test_each_dataset_passes_a_checked_run(cli, dataset):
    run = cli.train(f"dataset={dataset}", "impl=checked", *SHORT, *SMALL_DATA.get(dataset, [])).succeeded()
    assert run.result()["checks"]["pairs"].keys() == {
        part for part in find_pairs(RunFolder(run.folder).read_config()) if "." not in part
    }
    assert all(f"val/{name}" in run.result()["metrics"] for name in run.result()["headline_metrics"])


@pytest.mark.parametrize(
    ("group", "option"), [(g, name) for g in GROUPS for name in built_in_options(g) if (g, name) not in TESTED_APART]
)
def test_each_option_trains_with_some_dataset_and_agrees_with_its_reference(cli, group, option):
    node = built_in_options(group)[option]
    key = "dataset.features" if group == "features" else group
    checked = [f"{key}.impl=checked"] if "impl" in node else []
    for dataset in sorted(DATASETS, key=lambda name: name != "criteo"):  # The quickest first.
        run = cli.train(f"dataset={dataset}", f"{group}={option}", *checked, *SHORT, *SMALL_DATA.get(dataset, []))
        if not any(words in run.err for words in DO_NOT_FIT):
            break
    result = run.succeeded().result()
    assert result["steps"] == 2
    assert not checked or result["checks"]["pairs"][key.partition(".")[0]]["checks"] == 2


@pytest.mark.parametrize("experiment", built_in_options("experiment"))
def test_each_experiment_trains_on_demo_data(cli, experiment):
    recipe = built_in_options("experiment")[experiment]
    if recipe.get("trainer", {}).get("shard"):
        pytest.importorskip("torchrec")
    (dataset,) = (entry["override /dataset"] for entry in recipe["defaults"] if "override /dataset" in entry)
    small = {
        "translation": ["dataset.limit=6", "model.encoder_layers=1", "model.decoder_layers=1", "task.length_stretch=1"],
        "criteo": ["dataset.limit=40", "dataset.split=null"],
        "seld": ["dataset.demo_scenes=2", "dataset.window_s=1", "dataset.eval_window_s=8", "++sampler.batch_size=2"],
    }
    small["translation"].append("dataset.demo_pairs=600")
    small["criteo"].append("dataset.demo_rows=16000")
    if "label" in recipe.get("dataset", {}):  # The demo data has Criteo's columns.
        small["criteo"] += ["dataset.label=label", "dataset.categorical=[C1,C2]"]
    else:
        small["criteo"].append("dataset.id_modulus=100")
    small["clips"] = ["dataset.demo_classes=12", "sampler.n_labels=4"]
    run = cli.train(f"experiment={experiment}", "dataset.path=null", "trainer.max_steps=2", *small[dataset])
    assert run.succeeded().result()["steps"] == 2
