import numpy as np
import pytest
import soundfile

from fastexp.features import salsa_numba
from fastexp.metrics import seld_scores


@pytest.mark.parametrize("loss", ["adpit", "accdoa", "sed_doa"])
def test_predictions_score_as_the_test_split_did(cli, record, tmp_path, loss):
    for name, seconds in [("train/a", 3), ("val/b", 1), ("test/c", 2.63), ("test/d", 0.4)]:
        record(f"{name}.wav", seconds)
    low = f"task.threshold={0.5 if loss == 'sed_doa' else 0.3}"
    run = cli.seld(f"dataset.path={tmp_path / 'raw'}", f"loss={loss}", low, "dataset.n_classes=13").succeeded()
    cli.run("predict", run.folder, tmp_path / "raw/test", "task.plot=true", "--output", "out").succeeded()
    files = [[folder / f"{name}.csv" for name in "cd"] for folder in (tmp_path / "raw/test", tmp_path / "out")]
    scores, metrics = seld_scores(*files, n_classes=13), run.result()["metrics"]
    assert scores["present/localization_recall"] > 0
    for name in ("error_rate", "localization_recall", "localization_error"):
        assert scores[name] == pytest.approx(metrics[f"test/{name}"], rel=0.02)
    assert (tmp_path / "out/c.png").read_bytes().startswith(b"\x89PNG")
    cli.run("predict", run.folder, tmp_path / "raw/test/c.wav", "--output", tmp_path / "raw/test").refused("labels")
    cli.run("predict", run.folder, tmp_path / "raw/test/c.wav", "--output", tmp_path / "raw/val/b.csv").refused(
        "would overwrite"
    )
    cli.run("predict", run.folder, tmp_path / "raw/test", "--output", "out").succeeded()


def test_odd_recordings_train(cli, record, tmp_path):
    record("train/short.wav", 0.013)
    record("train/odd.flac", 10.03).with_suffix(".csv").write_bytes(b"\xef\xbb\xbf0,1,0,10,0\r\n100,1,0,10,0\r\n")
    for split in ("train", "val"):
        soundfile.write(silent := record(f"{split}/silent.wav"), np.zeros((30_000 + len(split), 4)), 24_000)
        silent.with_suffix(".csv").write_text("")
    run = cli.seld(f"dataset.path={tmp_path / 'raw'}", "trainer.max_steps=null", "trainer.max_epochs=1").succeeded()
    assert "the split has no labelled event" in run.err


def test_the_sweep_of_impl_passes_on_one_store(cli):
    sweep = cli.seld("-m", "impl=reference,optimized", "sampler=balanced", "trainer.workers=1").succeeded()
    assert sweep.result("0")["data"]["store"] == sweep.result("1")["data"]["store"]
    assert [sweep.result(job)["backends"]["dataset"] for job in "01"] == ["memory", "direct"]


@pytest.mark.slow
def test_the_extractions_are_compared_recording_by_recording(cli, monkeypatch, tmp_path):
    run = cli.train("dataset=seld", "dataset.demo_scenes=2", "dataset.features.impl=checked", command="prepare")
    assert "agree in each of the 4 recordings" in run.succeeded().err
    assert cli.seld("-m", "dataset.features.impl=reference,optimized").succeeded().pair["verdict"] == "equivalent"

    right = salsa_numba.salsa
    monkeypatch.setattr(
        salsa_numba, "salsa", lambda *arguments: (block * np.float32(1.001) for block in right(*arguments))
    )
    sweep = cli.seld("-m", "dataset.features.impl=reference,optimized", f"cache_dir={tmp_path / 'other'}")
    assert sweep.pair["verdict"] == "different"
    assert "in train/scene0000.wav, features[0, " in sweep.pair["reason"]


@pytest.mark.parametrize(
    "options",
    [
        ["experiment=salsa2021", "dataset.eval_window_s=2"],
        ["experiment=baseline2023"],
        ["features=mel_gcc", "dataset.cutout=1"],
        ["features=salsa_lite"],
    ],
    ids=" ".join,
)
def test_recipes_and_features_train(cli, options):
    assert cli.seld(*options).succeeded().result()["metrics"]["test/seld_score"] > 0
