import pickle
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import soxr
import torch
import zarr

from fastexp import InputError
from fastexp.datasets.seld import prepare
from fastexp.datasets.seld.task import Detected
from fastexp.features import Salsa, salsa


def batch(split, indices=None):
    indices = np.arange(len(split)) if indices is None else np.array(indices)
    return split.read(indices, indices.astype(np.uint64))


def names(dataset):
    found, sizes = iter(dataset.store.manifest["origin"]["recordings"]), dataset.info["sizes"]
    return {split: [next(found).rpartition("/")[2].partition("_")[0] for _ in range(n)] for split, n in sizes.items()}


@pytest.mark.parametrize("options", [{}, {"compression": "lz4"}, {"dtype": "float16", "compression": "lz4"}], ids=str)
def test_plain_zarr_opens_the_store_and_both_readers_give_the_same_batches(record, dataset, options):
    paths = [record(f"train/{name}.wav", seconds) for name, seconds in [("a", 62.03), ("b", 0.34)]]
    record("val/c.wav")
    varied = {"channel_swap": 0.5, "frequency_shift": 0.5, "cutout": 0.5, "window_s": 3.0, "hop_s": 2.9}
    reference, optimized = (dataset(impl=impl, **varied, **options) for impl in ("reference", "optimized"))
    assert reference.prepare().store == optimized.prepare().store

    group = zarr.open_group(optimized.prepare().store, mode="r")
    array = group["features"]
    assert (array.shape, array.chunks, array.shards) == ((7, 4 * 4800, 200), (7, 160, 200), (7, 4800, 200))
    for path, (first, n_frames, n_labels, *_) in zip(paths, group["clips"][:], strict=False):
        expected = salsa(soundfile.read(path, dtype="float32")[0].T).astype(array.dtype)
        assert n_frames == expected.shape[1] < 8 * n_labels
        np.testing.assert_array_equal(array[:, first : first + n_frames], expected)

    for split in ("train", "val"):
        found = batch(pickle.loads(pickle.dumps(optimized.open(split))))
        torch.testing.assert_close(found[:3], batch(reference.open(split))[:3], rtol=0, atol=0)


def test_windows_stay_in_their_recording_and_the_scaler_sees_only_training(golden, tmp_path, record, dataset):
    path = record("train/a.wav")
    soundfile.write(path, np.load(golden("seld/audio.npz"))["foa"].T, 24_000)
    record("val/b.wav", 0.35)
    record("test/c.wav")
    data, expected = dataset(), np.load(golden("seld/salsa.npz"))["foa"][:, :160]
    mean, std = expected[:4].mean(1), expected[:4].std(1)
    np.testing.assert_allclose([data.info["mean"], data.info["std"]], [mean, std], atol=1e-3)
    windows = batch(data.open("train")).features
    assert windows.shape == (3, 7, 80, 200)
    np.testing.assert_allclose(windows[2, :4], ((expected[:4] - mean[:, None]) / std[:, None])[:, 80:], atol=0.01)
    (short,) = batch(data.open("val")).features
    assert short.any((0, 2)).tolist() == [True] * 29 + [False] * 51


def test_targets_line_up_with_the_features_under_augmentation(record, dataset):
    record("val/b.wav")
    path, direction = record("train/a.wav", 3), np.array([0.48, 0.6, 0.64])
    sound = np.random.default_rng(0).normal(0, 0.1, 72_000) * (np.arange(72_000) // 2400 == 17)
    soundfile.write(path, sound[:, None] * [1, *direction[[1, 2, 0]]], 24_000, "FLOAT")
    path.with_suffix(".csv").write_text("17,2,0,0.48,0.6,0.64\n")
    split = dataset(channel_swap=1, frequency_shift=1).open("train")
    assert split.labels.tolist() == [-1, -1, 2, 2, -1]
    for seed in range(12):
        features, tracks, single, _ = split.read(np.array([2]), np.array([seed], np.uint64))
        assert single[0, :, 0].nonzero().tolist() == tracks[0, :, 0, 0].nonzero().tolist() == [[7, 2]]
        torch.testing.assert_close(features[0, [6, 4, 5], 7 * 8 + 4, 50], single[0, 7, 1:, 2], atol=1e-3, rtol=0)


def test_a_window_is_labelled_by_its_rarest_class(record, dataset):
    record("val/b.wav")
    record("a.wav").with_suffix(".csv").write_text("0,1,0,0\n1,1,0,0\n9,3,0,0\n16,1,0,0\n")
    assert dataset().open("train").labels.tolist() == [3, 3, 1]


@pytest.mark.parametrize(
    ("pattern", "folds", "n_classes", "expected"),
    [
        ("fold{}_room1_mix001_ov1", range(1, 7), 14, {"train": [3, 4, 5, 6], "val": [2], "test": [1]}),
        ("dev/fold{}_room1_mix001", range(1, 7), 12, {"train": [1, 2, 3, 4], "val": [5], "test": [6]}),
        ("dev-sony/fold{0}_room21_mix00{1}", [3, 3, 4], 13, {"train": [3], "val": [3], "test": [4]}),
    ],
)
def test_dcase_folders(tmp_path, record, dataset, pattern, folds, n_classes, expected):
    for k, fold in enumerate(folds):
        record(f"foa_dev/{pattern.format(fold, k)}.wav", 0.3)
    shutil.copytree(tmp_path / "raw/foa_dev", tmp_path / "raw/mic_dev")
    shutil.copytree(tmp_path / "raw/foa_dev", tmp_path / "raw/foa_eval")
    for data in (dataset(), dataset(tmp_path / "raw/mic_dev", audio_format="mic")):
        assert names(data) == {split: [f"fold{fold}" for fold in chosen] for split, chosen in expected.items()}
        assert data.info["n_classes"] == n_classes
    with pytest.raises(InputError, match=r"dataset\.audio_format=mic"):
        dataset(tmp_path / "raw/mic_dev").prepare()


def test_the_classes_are_those_of_ones_own_labels(cli, record, dataset, tmp_path, monkeypatch):
    for name in ("train/a", "val/b"):
        record(f"{name}.wav").with_suffix(".csv").write_text("0,1,0,30,-10\n5,3,0,30,-10\n")
    assert (dataset().info["n_classes"], dataset().info["labelled_classes"]) == (4, [1, 3])
    truth = "fastexp.datasets.SeldTask.infer"
    monkeypatch.setattr(truth, lambda _, batch: [Detected(x.clip, x.references, x.references) for x in batch.tiles])
    metrics = cli.seld(f"dataset.path={tmp_path / 'raw'}").succeeded().result()["metrics"]
    assert metrics["val/f_score"] == metrics["val/official/f_score"] == 1


def test_a_lone_recording_cannot_validate_itself(record, dataset):
    record("a.wav")
    with pytest.raises(InputError, match="only recording to train on"):
        dataset().prepare()


def test_folds_can_be_chosen_but_not_shared(record, dataset):
    for fold in (1, 2, 3):
        record(f"fold{fold}_a.wav", 0.3)
    data = dataset(train_folds=[3], val_folds=[1])
    assert names(data) == {"train": ["fold3"], "val": ["fold1"], "test": []}
    assert any("Fold(s) 2 are in no split" in note for note in data.prepare().notes)
    record("fold4_a.wav", 0.3)
    assert names(dataset(val_folds=[2])) == {"train": ["fold1", "fold3"], "val": ["fold2"], "test": ["fold4"]}
    with pytest.raises(InputError, match="val_folds has fold 5, but no recording"):
        dataset(val_folds=[5]).prepare()
    with pytest.raises(InputError, match="test_folds has fold 1, which val_folds has too"):
        dataset(train_folds=[3], val_folds=[1], test_folds=[1])


def test_folders_named_like_splits_and_formats_are_heeded(tmp_path, record, dataset):
    for name in ("mic/dev-train/room/a", "mic/train_set/silent", "mic/dev-test/room/c"):
        record(f"{name}.wav", 3)
    (tmp_path / "raw/mic/train_set/silent.csv").write_text("")
    assert names(dataset(audio_format="mic")) == {"train": ["silent.wav"], "val": ["a.wav"], "test": ["c.wav"]}
    with pytest.raises(InputError, match="only mic"):
        dataset().prepare()


@pytest.mark.parametrize("container", ["WAV", "RF64", "AIFF"])
def test_a_truncated_file_is_named_whatever_precedes_its_samples(record, dataset, container):
    record("val/b.wav")
    with soundfile.SoundFile(path := record("a.wav"), "w", 24_000, 4, format=container) as file:
        file.title = file.comment = "x" * 1500
        file.write(np.zeros((48_000, 4)))
    dataset().prepare()
    path.write_bytes(path.read_bytes()[:100_000])
    with pytest.raises(InputError, match="is truncated"):
        dataset().prepare()


def test_sample_formats_are_read_rightly_and_other_rates_resampled(tmp_path, record, dataset):
    record("val/b.wav")
    samples, _ = soundfile.read(path := record("a.wav", 1), dtype="float32")
    fingerprint = dataset().prepare().fingerprint
    path.unlink()
    for suffix, subtype in [(".WAV", "PCM_24"), (".wav", "FLOAT"), (".flac", "PCM_16")]:
        soundfile.write(other := path.with_suffix(suffix), samples, 24_000, subtype)
        assert dataset().prepare().fingerprint == fingerprint
        other.unlink()
    soundfile.write(path, soxr.resample(samples, 24_000, 44_100), 44_100, "FLOAT")
    assert "1 recording(s) were resampled from 44100 to 24000 Hz." in dataset().prepare().notes
    gaps = (
        zarr.open_group(dataset().prepare().store, mode="r")["features"][:4, 2:78, :150]
        - salsa(samples.T)[:4, 2:78, :150]
    )
    assert np.median(np.abs(gaps)) < 0.01


def test_salsas_hdf5_files_give_the_same_store(tmp_path, record, dataset):
    h5py = pytest.importorskip("h5py")
    folder = tmp_path / "salsa/foa/24000fs_512nfft_300nhop_5cond_9000fmaxdoa/foa_dev"
    folder.mkdir(parents=True)
    for name, seconds in [("a", 2), ("b", 1.03)]:
        with h5py.File(folder / f"{name}.h5", "w") as file:
            file["feature"] = salsa(soundfile.read(record(f"{name}.wav", seconds), dtype="float32")[0].T)
    h5py.File(folder.parent / "foa_feature_scaler.h5", "w").close()
    imported = {"path": tmp_path / "salsa", "labels_path": tmp_path / "raw"}
    assert dataset(**imported).prepare().fingerprint == dataset().prepare().fingerprint
    with pytest.raises(InputError, match=r"made with 24000fs_512nfft_300nhop, but .* 24000fs_512nfft_150nhop"):
        dataset(**imported, features=Salsa(hop_length=150)).prepare()


def test_all_bad_recordings_are_named_at_once(tmp_path, record, dataset):
    record("good.wav")
    soundfile.write(record("stereo.wav"), np.zeros((100, 2)), 24_000)
    record("cut.wav").write_bytes(record("cut.wav").read_bytes()[:50_000])
    record("class.wav").with_suffix(".csv").write_text("0,0,0,0\n1,13,0,0\n")
    record("long.wav").with_suffix(".csv").write_text("600,0,0,0\n")
    with pytest.raises(InputError) as raised:
        dataset(n_classes=13).prepare()
    faults = ["stereo.wav has 2 channel", "cut.wav is truncated", "class.csv, line 2: the class is 13", "frame 600"]
    assert all(fault in str(raised.value) for fault in ["4 recordings", *faults])
    record("unlabelled.wav").with_suffix(".csv").rename(tmp_path / "raw/other.csv")
    with pytest.raises(InputError, match=r"no label file .* unlabelled\.wav.* match none: other\.csv"):
        dataset().prepare()


def test_a_store_with_other_settings_or_a_lost_shard_is_named(record, dataset):
    record("a.wav")
    record("b.wav")
    store = (data := dataset(features=Salsa(hop_length=150), dtype="float16")).store.path
    assert dataset(None, store=store).info["frames_per_label"] == 16
    with pytest.raises(InputError, match=r"dataset\.features\.hop_length is 240, but the store .* 150"):
        dataset(None, store=store, features=Salsa(hop_length=240)).prepare()
    (data.store.path / "features/c.0.0.0").unlink()
    with pytest.raises(InputError, match=r"features/c\.0\.0\.0 is missing"):
        dataset(None, store=store).prepare()


def test_an_interrupted_extraction_keeps_the_finished_recordings(tmp_path, monkeypatch, record, dataset):
    for name in "abcd":
        record(f"{'val' if name == 'd' else 'train'}/{name}.wav", 0.5)
    read, calls = prepare.read_features, []

    def dying_once(path, *arguments):
        calls.append(path.stem)
        if path.stem in "cd" and "again" not in calls:
            raise KeyboardInterrupt
        return read(path, *arguments)

    monkeypatch.setattr(prepare, "read_features", dying_once)
    with pytest.raises(KeyboardInterrupt):
        dataset(threads=1).prepare()
    calls[:] = ["again"]
    resumed = dataset(threads=1).prepare()
    assert calls == ["again", "c", "d"]
    assert resumed.fingerprint == dataset(cache_dir=tmp_path / "other", threads=2).prepare().fingerprint
    assert not list((tmp_path / "cache/unfinished").glob("*/*/*"))


def test_a_reference_that_would_not_fit_is_refused(monkeypatch, record, dataset):
    record("a.wav")
    record("b.wav")
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=1000))
    with pytest.raises(InputError, match=r"dataset\.limit=1"):
        dataset(impl="reference").open("train")
