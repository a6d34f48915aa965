import json
from pathlib import Path

import numpy as np
import pytest
from click_logs import as_text, random_rows, with_field
from devices import FASTEST, HAS_GPU, PEAKS_ARE_OWN

from fastexp.features.ids import vocabulary
from fastexp.metrics import log_loss
from fastexp.models import DLRM

ROWS = random_rows(300)


def probabilities(cli, run, source, *options):
    cli.run("predict", run.folder, source, "--output", "scores.csv", *options).succeeded()
    return np.genfromtxt("scores.csv", names=True, ndmin=1)["probability"]


@pytest.mark.parametrize("optimizer", ["adagrad", "rowwise_adagrad", "sgd"])
@pytest.mark.slow
def test_the_sweep_passes_and_each_side_builds_its_own_store(cli, optimizer):
    common = [f"optimizer={optimizer}", "dataset.limit=2000", "cache_dir=cache"]
    sweep = cli.criteo("-m", "impl=reference,optimized,checked", *common).succeeded()
    assert {pair["verdict"] for pair in sweep.pairs} <= {"identical", "equivalent"}
    reference, optimized, checked = (sweep.result(job) for job in "012")
    assert [result["prepare"]["cached"] for result in (reference, optimized, checked)] == [False, False, True]
    assert optimized["backends"] == {"dataset": "numba", "model": "torch" if HAS_GPU else "numba", "optimizer": FASTEST}
    assert checked["checks"]["pairs"].keys() == {"dataset", "model", "optimizer"}
    assert checked["weights_sha256"] == optimized["weights_sha256"]


def test_sides_that_build_other_arrays_are_different(cli, monkeypatch):
    monkeypatch.setattr(vocabulary, "UNKNOWN_INDEX", 0)
    common = ["dataset.limit=300", "cache_dir=cache"]
    pair = cli.criteo("-m", "dataset.impl=reference,optimized", *common).pair
    assert (pair["verdict"], pair["component"]) == ("different", "dataset")
    cli.criteo("dataset.impl=checked", *common).refused("dataset differ", "equal arrays")
    cli.criteo("dataset.impl=checked", *common, command="prepare").refused("equal arrays")


@pytest.mark.parametrize("sampler", ["block_shuffle", "batch_shuffle", "shuffle", "sequential"])
@pytest.mark.slow
def test_it_learns_the_demo_alike_with_workers(cli, sampler):
    alone, with_workers = (
        cli.criteo(f"sampler={sampler}", f"trainer.workers={n}").succeeded().result() for n in (0, 2)
    )
    assert alone["metrics"]["test/auc"] > 0.7
    assert alone["weights_sha256"] == with_workers["weights_sha256"]


@pytest.mark.parametrize("recipe", ["kaggle", "terabyte"])
def test_recipes_run(cli, recipe):
    assert cli.train(f"experiment={recipe}", "trainer.max_steps=2").succeeded().result()["steps"] == 2


def test_bfloat16_passes_its_check(cli):
    result = cli.criteo("impl=checked", "trainer.precision=bfloat16", "dataset.limit=1500").succeeded().result()
    assert result["checks"]["pairs"]["model"]["checks"] == 12


@pytest.mark.parametrize("option", ["remap=true", "compat=torchrec", "separate_missing=true", "id_modulus=5"])
def test_predict_encodes_as_training_did(cli, option):
    Path("logs").mkdir()
    Path("logs/day_0").write_bytes(as_text(ROWS[:200]))
    Path("logs/day_1").write_bytes(as_text(ROWS[200:]))
    Path("unlabelled").write_bytes(as_text(row[1:] for row in ROWS[200:]))
    run = cli.criteo("dataset.path=logs", f"dataset.{option}").succeeded()
    scores = probabilities(cli, run, "logs/day_1")
    loss = log_loss(np.log(scores / (1 - scores))[:50], [int(row[0]) for row in ROWS[200:250]])
    assert loss == pytest.approx(run.result()["metrics"]["val/log_loss"], rel=1e-5)
    Path("placeholders").write_bytes(as_text(["-1", *row[1:]] for row in ROWS[200:]))
    np.testing.assert_array_equal(probabilities(cli, run, "placeholders"), scores)
    np.testing.assert_allclose(probabilities(cli, run, "unlabelled", "--batch-size", 7), scores, rtol=1e-5)


def test_a_row_of_empty_fields_is_scored_in_its_place(cli):
    Path("new").write_bytes(as_text([[""] * 39, ROWS[0][1:], [""] * 39, ROWS[0][1:]]))
    empty, first, *others = probabilities(cli, cli.criteo("trainer.max_steps=2").succeeded(), "new")
    assert others == pytest.approx([empty, first])


def test_predict_refuses_bad_rows_and_other_forms(cli):
    Path("bad").write_bytes(as_text(with_field(ROWS, 7, 20, "?")))
    run = cli.criteo("dataset.path=bad", "dataset.skip_bad_rows=true").succeeded()
    cli.run("predict", run.folder, "bad", "--output", "out").refused("line 8, column 21")
    triplet = Path(__file__).parents[1] / "golden/criteo/npy/day_0_dense.npy"
    cli.run("predict", run.folder, triplet, "--output", "out").refused("already transformed")
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("loss=axe", ["does not fit", "These do: loss=bce."]),
        ("model=nat", ["These do: model=dcn, model=dlrm."]),
        ("sampler=token_budget", ["sampler=block_shuffle"]),
        ("optimizer=adamw", ["optimizer=adagrad"]),
        ("dataset.split=[0.8,0.3,0.1]", ["dataset.split must be"]),
        ("dataset.split=[0.8,0.2]", ["dataset.split must be"]),
        ("dataset.frequency_threshold=[1,2]", ["dataset.frequency_threshold must be", "26"]),
        ("dataset.frequency_threshold=-1", ["dataset.frequency_threshold must be"]),
        ("dataset.compat=torchrek", ["Did you mean torchrec?"]),
        ("dataset.remap=false", ["GiB", "dataset.id_modulus"]),
        ("model.top=[0]", ["model.top must be"]),
    ],
)
def test_mistakes(cli, override, words):
    cli.criteo(override).refused(*words)


@pytest.mark.slow
def test_prepare_exports_in_its_own_processes(cli):
    run = cli.criteo("impl=checked", "dataset.limit=50", "export=out", "cache_dir=cache", command="prepare", fresh=True)
    assert "equal arrays" in run.succeeded().err
    assert [len(np.load(f"out/day_{day}_labels.npy")) for day in range(4)] == [50, 0, 0, 100]
    (reference,) = cli.folder.glob("cache/stores/criteo-reference-*/zarr.json")
    reference_mb = json.loads(reference.read_text())["attributes"]["fastexp"]["peak_rss_mb"]
    assert reference_mb < run.result()["prepare"]["peak_rss_mb"] or not PEAKS_ARE_OWN
    cli.clips("export=out", command="prepare").refused("nothing to export")


@pytest.mark.parametrize("seed", range(3))
def test_real_clicks_are_learned_and_real_unlabelled_files_scored(cli, shared, seed):
    folder = shared / "data/criteo"
    run = cli.criteo(f"dataset.path={folder / 'kaggle_train_10k.tsv'}", "dataset.split=[0.8,0.2,0.0]", f"seed={seed}")
    metrics = run.succeeded().result()["metrics"]
    assert metrics["val/auc"] >= 0.72
    assert metrics["val/log_loss"] <= 0.49
    for name, n_rows in [("kaggle_test_tiny_id.csv", 1999), ("unlabelled_id_floats.csv", 400)]:
        scores = probabilities(cli, run, folder / name)
        assert len(scores) == n_rows
        assert 0.15 < scores.mean() < 0.35


def test_constant_predictions_are_warned_of(cli, monkeypatch):
    forward = DLRM.forward
    monkeypatch.setattr(DLRM, "forward", lambda *arguments: 0 * forward(*arguments))
    run = cli.criteo("trainer.max_steps=1").succeeded()
    assert run.result()["metrics"]["val/auc"] == 0.5
    assert any("the same probability" in warning for warning in run.result()["warnings"])
