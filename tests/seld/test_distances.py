"""DCASE 2024 and 2025, against what the baselines' own code made of synthetic inputs."""

import numpy as np
import pytest
import soundfile
import torch
from devices import forms, on_device

from fastexp import InputError
from fastexp.datasets.seld.demo import make_scene
from fastexp.datasets.seld.predictions import decode
from fastexp.datasets.seld.settings import YEARS
from fastexp.features import MelIntensity, MelStereo
from fastexp.losses import adpit_loss
from fastexp.metrics import seld_scores
from fastexp.metrics.seld.events import LAYOUTS, STEREO, to_vectors, write_events

HEADER = ",".join(STEREO)


@pytest.fixture
def saved(golden):
    return np.load(golden("seld/distances.npz"))


@pytest.fixture(params=forms("numba", "torch"))
def adpit(request):
    return on_device(adpit_loss, *request.param)


def save(path, rows, year):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savetxt(path, rows, "%d", ",", header=HEADER if year == 2025 else "", comments="")
    return path


@pytest.fixture
def scene(tmp_path):
    seeds = iter(range(1000))

    def write(name, year):
        kind = "stereo" if year == 2025 else "foa"
        audio, events = make_scene(np.random.default_rng(next(seeds)), kind, 20, has_distances=True)
        (path := tmp_path / f"raw/{kind}_dev/{name}.wav").parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(path, audio.T, 24_000)
        write_events(
            labels := tmp_path / f"raw/metadata_dev/{name}.csv", events, STEREO if year == 2025 else LAYOUTS[6]
        )
        return labels

    return write


def read(split, *indices):
    return split.read(np.array(indices), np.arange(len(indices), dtype=np.uint64))


@pytest.mark.parametrize("year", [2024, 2025])
def test_golden_loss(adpit, saved, year):
    output = torch.tensor(saved[f"output_{year}"]).float().requires_grad_()
    (loss := adpit(output, torch.tensor(saved[f"target_{year}"]))).backward()
    assert loss.item() == pytest.approx(saved[f"loss_{year}"], rel=1e-6)
    np.testing.assert_allclose(output.grad, saved[f"grad_{year}"], rtol=1e-5, atol=1e-9)


@pytest.mark.parametrize(("source", "expected"), [([1, 1, 0, 0, 2], 1.25), ([1, 1, 0, 2], 5 / 3)])
def test_a_source_two_metres_ahead(adpit, source, expected):
    target = torch.zeros(1, 1, 6, len(source), 1)
    target[0, 0, 0, :, 0] = torch.tensor(source)
    assert adpit(torch.zeros(1, 1, 3 * (len(source) - 1)), target).item() == pytest.approx(expected)


@pytest.mark.parametrize("year", [2024, 2025])
def test_golden_targets(scene, dataset, saved, year):
    scene("val/fold3_room1_mix002", year)
    save(scene("dev-train-tau/fold3_room1_mix001", year), saved[f"labels_{year}"], year)
    np.testing.assert_allclose(read(dataset(year=year).open("train"), 0).tracks, saved[f"target_{year}"], atol=1e-6)


def test_golden_stereo_features(saved):
    np.testing.assert_allclose(MelStereo()(saved["audio_2025"] / 32768), saved["features_2025"], atol=2e-3)


def test_golden_stereo_decoding(saved, tmp_path):
    events = decode(saved["logits_2025"][0].astype(np.float32), "multi_accdoa", 13, axes=YEARS[2025].axes)
    write_events(tmp_path / "ours.csv", events, STEREO)
    expected = saved["decoded_2025"]
    expected[:, 3] = np.where(
        np.abs(expected[:, 3]) > 90, np.sign(expected[:, 3]) * 180 - expected[:, 3], expected[:, 3]
    )
    found = np.loadtxt(tmp_path / "ours.csv", int, delimiter=",", skiprows=1)
    assert sorted(found[:, [0, 1, 3, 4]].tolist()) == sorted(expected[:, [0, 1, 3, 4]].tolist())


def test_merged_tracks_average_their_distances_and_none_is_negative():
    output = np.array([[1, 0, 0, 2, 1, 0.1, 0, -1, 0, 0.6, 0, 5]], np.float32)
    events = decode(output, "multi_accdoa", 1, axes=YEARS[2024].axes)
    assert events.distances.tolist() == [5, 1]
    assert not len(decode(output * np.tile([0.1, 0.1, 0.1, 9], 3), "multi_accdoa", 1, axes=YEARS[2024].axes).frames)


@pytest.mark.parametrize(("year", "average"), [(2024, "macro"), (2025, "macro"), (2025, "micro")])
def test_golden_scores(saved, tmp_path, year, average):
    sides = ("reference", "prediction")
    files = [[save(tmp_path / f"{side}{k}.csv", saved[f"{side}_{year}_{k}"], year) for k in range(3)] for side in sides]
    scores = seld_scores(*files, n_classes=13, version=year, average=average)
    names = ["f_score", "localization_error", "relative_distance_error", "onscreen_accuracy", "f_score_onscreen"]
    expected = saved[f"scores_{year}_{average}"]
    assert [scores[f"official/{name}"] for name in names[: len(expected)]] == pytest.approx(expected, rel=1e-5)


def test_false_alarms_in_a_silent_stereo_clip_are_free_only_officially(tmp_path):
    rows = [[frame, 0, 0, 30, 100, 0] for frame in range(3)]
    heard, silent = save(tmp_path / "a.csv", rows, 2025), save(tmp_path / "b.csv", [], 2025)
    scores = [seld_scores([heard, silent], [heard] * 2, n_classes=1, version=2025, official=o) for o in (True, False)]
    assert [score["f_score"] for score in scores] == pytest.approx([1, 2 / 3])


def test_a_folder_with_distances_stays_2023s_and_says_so(scene, dataset):
    for name in ("dev-train-tau/fold3_room1_mix001", "dev-train-tau/fold3_room1_mix002"):
        scene(name, 2024)
    unset, old, new = (dataset(year=year) for year in (None, 2023, 2024))
    assert ["dataset.year=2024" in " ".join(data.prepare().notes) for data in (unset, old, new)] == [True, False, False]
    assert unset.prepare().fingerprint == old.prepare().fingerprint
    assert [data.info["axes"][-1] for data in (unset, new)] == ["z", "distance"]


@pytest.mark.parametrize(
    ("year", "text", "words"),
    [
        (2024, "1,0,0,30,-10", "has no distances"),
        (2024, "1,0,0,30,-10,1.5\n2,0,0,30,-10,12", "dataset.distance_unit"),
        (2024, "1,0,0,30,-10,1500", "dataset.distance_unit"),
        (2024, "1,0,0,30,-10,0\n2,0,0,30,-10,120", "frame 1 is 0"),
        (2024, "1,0,0,30,10,150\n2,0,0,30,10,-1", "could be azimuth, elevation and distance"),
        (2024, f"{HEADER}\n1,0,0,30,120,1", "dataset.year=2025"),
        (2025, "1,0,0,30,120,1", "has no header"),
        (2025, f"{HEADER}\n1,0,0,30,120,2", "onscreen is 2"),
        (2025, "frame,class,source,azimuth,elevation\n1,0,0,30,20", "are not known"),
    ],
)
def test_bad_labels(scene, dataset, year, text, words):
    scene("fold3_room1_mix001", year)
    scene("fold3_room1_mix002", year)
    scene("fold4_room1_mix001", year).write_text(text)
    with pytest.raises(InputError, match=words):
        dataset(year=year).prepare()


def test_five_columns_that_may_be_either_layout_need_a_key_or_a_header(record, dataset):
    record("val/b.wav")
    (labels := record("train/a.wav").with_suffix(".csv")).write_text("1,0,30,10,2\n2,0,31,10,2\n")
    with pytest.raises(InputError, match=r"dataset\.coordinates=polar"):
        dataset().prepare()
    by_key = dataset(coordinates="polar").store["directions"].read()[0]
    labels.write_text("frame,class,azimuth,elevation,distance\n1,0,30,10,2\n")
    np.testing.assert_allclose([by_key, dataset().store["directions"].read()[0]], to_vectors([10, 30], [2, 10]))


@pytest.mark.parametrize(
    ("text", "unit"),
    [
        ("1,0,0,30,-10,1500", "mm"),
        ("1,0,0,3,-1,1.5", "m"),
        ("frame,class,azimuth,elevation,distance (m)\n1,0,30,-10,1.5", None),
    ],
)
def test_the_unit_of_distances(scene, dataset, text, unit):
    for name in ("a", "b"):
        scene(name, 2024).write_text(text)
    assert dataset(year=2024, distance_unit=unit).store["distances"].read().tolist() == [1.5, 1.5]


def test_stereo_folders_are_recognised_and_validate_on_whole_sources(scene, dataset, tmp_path):
    for mix in range(3):
        for start in range(4):
            scene(f"dev-train-tau/fold3_room1_mix00{mix}_deg{30 * start:03}_start{start:04}", 2025)
    scene("dev-test-tau/fold4_room2_mix001_deg000_start0000", 2025).write_text(f"{HEADER}\n")
    data = dataset()
    assert data.prepare().splits == {"train": 8, "val": 4, "test": 1}
    sources = [name.partition("_deg")[0] for name in data.store.manifest["origin"]["recordings"]]
    assert set(sources[:8]).isdisjoint(sources[8:12])
    assert dataset(tmp_path / "raw/stereo_dev").prepare().fingerprint == data.prepare().fingerprint
    with pytest.raises(InputError, match="2025 alone is stereo"):
        dataset(year=2025, features=MelIntensity())


@pytest.mark.parametrize("impl", ["reference", "optimized"])
def test_swapping_the_channels_is_swapping_the_audio(scene, dataset, tmp_path, impl):
    labels = scene("fold3_room1_mix001", 2025)
    scene("val/fold3_room1_mix002", 2025)
    swapped = read(dataset(channel_swap=1, impl=impl).open("train"), 0, 1, 2)
    audio, rate = soundfile.read(path := next(tmp_path.glob("raw/stereo_dev/*.wav")))
    soundfile.write(path, audio[:, ::-1], rate)
    save(labels, np.loadtxt(labels, int, delimiter=",", skiprows=1) * [1, 1, 1, -1, 1, 1], 2025)
    expected = read(dataset().open("train"), 0, 1, 2)
    assert expected.tracks[:, :, :, 2].any()
    torch.testing.assert_close(swapped[:3], expected[:3])


@pytest.mark.parametrize(("year", "parts"), [(2024, "loss=adpit"), (2025, "loss=adpit"), (2025, "loss=accdoa")])
def test_predictions_are_what_the_scorer_reads(cli, scene, tmp_path, year, parts):
    scene("train/fold3_room1_mix001", year)
    scene("train/fold3_room1_mix002", year)
    labels = scene("test/fold4_room1_mix001", year)
    keys = f"dataset.path={tmp_path / 'raw'}", f"dataset.year={year}", "task.threshold=0.1", "dataset.n_classes=4"
    run = cli.seld(*keys, parts).succeeded()
    for _ in range(2):
        cli.run("predict", run.folder, next(tmp_path.glob("raw/*_dev/test/*.wav")), "--output", "out").succeeded()
    (predicted,) = (tmp_path / "out").iterdir()
    assert len(predicted.read_text().splitlines()[1].split(",")) == {2024: 7, 2025: 6}[year]
    scores = seld_scores([labels], [predicted], n_classes=4, version=year)
    for name in ("localization_error", "relative_distance_error"):
        assert scores[name] == pytest.approx(run.result()["metrics"][f"test/{name}"], rel=0.02)


def test_a_run_without_distances_writes_2023s_columns_on_request(cli, record, tmp_path):
    run, path = cli.seld("task.threshold=0.1").succeeded(), record("a.wav")
    cli.run("predict", run.folder, path, "--output", "out").succeeded()
    cli.run("predict", run.folder, path, "--output", "out", "task.scorer=2023").succeeded()
    (predicted,) = (tmp_path / "out").iterdir()
    rows = np.loadtxt(predicted, delimiter=",")
    np.testing.assert_allclose(np.linalg.norm(rows[:, 3:6], axis=1), 1, atol=1e-5)
    assert not rows[:, 6].any()
    cli.run("predict", run.folder, path, "--output", "out", "task.scorer=2024").refused("needs distance")
    (tmp_path / "a.png").write_bytes(b"mine")
    cli.run("predict", run.folder, path, "--output", "a.csv", "task.plot=true").refused("a.png")


@pytest.mark.parametrize("year", [2024, 2025])
@pytest.mark.slow
def test_the_sweep_of_impl_passes(cli, year):
    sweep = cli.seld("-m", "impl=reference,optimized", f"dataset.year={year}").succeeded()
    assert sweep.pair["verdict"] in ("identical", "equivalent")
    cli.seld(f"dataset.year={year}", "loss=sed_doa").refused("no term for distances")
