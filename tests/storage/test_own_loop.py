"""Splits and stores in a user's own loop."""

import pickle
from functools import partial

import numpy as np
import pytest
import torch
import xarray
import zarr
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset, default_collate

from examples import own_features
from fastexp import InputError
from fastexp.datasets import (
    BaseSplit,
    ClipsDataset,
    CriteoDataset,
    FeatureStore,
    SeldDataset,
    TorchDataset,
    TranslationDataset,
    write_features,
)
from fastexp.support.trees import leaves

DATASETS = {
    "clips": partial(ClipsDataset, crop_s=0.3, limit=12),
    "criteo": partial(CriteoDataset, limit=12),
    "seld": partial(SeldDataset, demo_scenes=2, window_s=1),
    "translation": partial(TranslationDataset, vocab_size=120, limit=12),
}


def assert_same(found, expected):
    assert type(found) is type(expected)
    for (path, ours), (_, theirs) in zip(leaves(found), leaves(expected), strict=True):
        if path != ".seeds":
            np.testing.assert_array_equal(ours, theirs, err_msg=path, strict=True)


@pytest.mark.parametrize("name", DATASETS)
def test_a_loader_gives_the_batches_that_the_split_reads(name):
    split, order = DATASETS[name]().open("val"), [5, 0, 3, 3, 7, 1]
    expected = [split.read(np.array(rows), np.zeros(3, np.uint64)) for rows in (order[:3], order[3:])]
    loaders = [
        DataLoader(split, 3, sampler=order),
        DataLoader(Subset(split, order), 3, num_workers=1),
        DataLoader(ConcatDataset([split, split]), 3, sampler=[k + len(split) * (k % 2) for k in order]),
    ]
    for loader in loaders:
        for found, batch in zip(loader, expected, strict=True):
            assert_same(found, batch)
    assert len(list(pickle.loads(pickle.dumps(split)))) == len(split)
    assert_same(split[order[:3]], expected[0])
    reordered = DataLoader(split, 3, sampler=order[2::-1], collate_fn=lambda x: x.reverse() or default_collate(x))
    assert_same(next(iter(reordered)), expected[0])
    assert_same(split[-1], split[len(split) - 1])


def test_a_batch_is_one_read_and_a_collate_function_gets_its_items(monkeypatch):
    split, calls = DATASETS["translation"]().open("train"), []
    monkeypatch.setattr(split, "read", lambda *arguments, read=split.read: calls.append(1) or read(*arguments))
    lengths = next(iter(DataLoader(split, 5, collate_fn=lambda items: [len(item.targets) for item in items])))
    assert (lengths, calls) == (split.lengths[:5, 1].tolist(), [1])


def test_augmentation_follows_torchs_seed_and_differs_between_workers():
    split = SeldDataset(demo_scenes=2, window_s=1, channel_swap=1, cutout=1).open("train")

    def epoch(seed):
        torch.manual_seed(seed)
        return torch.cat([batch.features for batch in DataLoader(split, sampler=[0, 0], num_workers=2)])

    first = epoch(0)
    assert first.equal(epoch(0))
    assert not first.equal(epoch(1))
    assert not first[0].equal(first[1])


def test_a_users_split_of_plain_tensors_is_stacked():
    class Squares(BaseSplit):
        def __len__(self):
            return 5

        def read(self, indices, seeds):
            return torch.from_numpy(indices**2)

    assert [batch.tolist() for batch in DataLoader(Squares(), 3)] == [[0, 1, 4], [9, 16]]


def test_a_wrapped_torch_dataset_is_one_too():
    pairs = TensorDataset(torch.arange(6.0), torch.arange(6))
    assert next(iter(DataLoader(TorchDataset(pairs, pairs).open("val"), 4)))[1].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("name", DATASETS)
def test_xarray_opens_every_array_of_a_store(name):
    store = DATASETS[name]().store
    tree = xarray.open_datatree(store.path, engine="zarr", consolidated=False)
    for array in store.manifest["arrays"]:
        np.testing.assert_array_equal(tree[array].values, store[array].read())


def make_recordings(lengths, ratio=4):
    generator = np.random.default_rng(0)
    return [
        (generator.normal(size=(3, n, 5)).astype(np.float32), generator.random((max(n // ratio, 1), 2)), k)
        for k, n in enumerate(lengths)
    ]


@pytest.mark.parametrize(("dtype", "compression"), [("float32", "none"), ("float16", "none"), ("float32", "lz4")])
def test_a_store_is_sliced_as_the_concatenation_is(tmp_path, dtype, compression):
    arrays = [features for features, *_ in make_recordings([4801, 1, 159, 5000])]
    store = write_features(tmp_path / "a.zarr", map(torch.from_numpy, arrays), dtype=dtype, compression=compression)
    whole, generator = np.concatenate(arrays, 1).astype(dtype).astype(np.float32), np.random.default_rng(0)
    assert (store.shape, store.starts.tolist()) == (whole.shape, [0, 4801, 4802, 4961, 9961])
    for start, stop in [(None, None), (-3, None), (9, 9), *generator.integers(-11_000, 11_000, (30, 2))]:
        np.testing.assert_array_equal(store[:, start:stop], whole[:, start:stop], strict=True)
    for key in np.s_[1, 5:9, 2:], np.s_[..., 1:2], np.s_[..., 5:9, :], np.s_[0, ...], np.s_[[2, 0]], ...:
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(store))[key], whole[key], strict=True)
    with pytest.raises(IndexError, match="consecutive frames"):
        store[None, 0:1]
    np.testing.assert_array_equal(zarr.open(tmp_path / "a.zarr", mode="r")["features"][:], whole)
    opened = xarray.open_zarr(tmp_path / "a.zarr", consolidated=False)
    np.testing.assert_array_equal(opened.features.isel(frame=slice(4700, 4900)), whole[:, 4700:4900])


def test_windows_cover_each_recording_with_its_own_targets(tmp_path, caplog):
    recordings = make_recordings([41, 6, 16, 30])
    windows = write_features(tmp_path / "a.zarr", recordings, frames_per_label=4).windows(16, hop=12)
    assert "1 recording(s) are shorter" in caplog.text
    places = [(0, 0), (0, 12), (0, 24), (1, 0), (2, 0), (3, 0), (3, 12)]
    assert list(zip(windows.recordings, windows.starts, strict=True)) == places
    batch = next(iter(DataLoader(windows, len(windows), num_workers=1)))
    for features, labels, number, (k, start) in zip(*batch, places, strict=True):
        real, rows = recordings[k][0][:, start : start + 16], recordings[k][1][start // 4 :][:4]
        np.testing.assert_array_equal(features, np.pad(real, [(0, 0), (0, 16 - real.shape[1]), (0, 0)]))
        np.testing.assert_array_equal(labels, np.pad(rows, [(0, 4 - len(rows)), (0, 0)]))
        assert number == k


def test_windows_without_targets_are_tuples_too(tmp_path):
    features = np.arange(24, dtype=np.float32).reshape(1, 12, 2)
    ((batch,),) = DataLoader(write_features(tmp_path / "a.zarr", [features]).windows(4), 3)
    np.testing.assert_array_equal(batch, features.reshape(3, 1, 4, 2))


def test_an_incomplete_last_label_frame_is_in_a_window(tmp_path):
    store = write_features(tmp_path / "a.zarr", [(np.ones((1, 39, 1)), np.arange(5))], frames_per_label=8)
    features, labels = store.windows(16, 8)[-1]
    assert (features.sum(), labels.tolist()) == (15, [3, 4])


@pytest.mark.parametrize(
    ("second", "words"),
    [
        ((np.zeros((3, 5, 8)), np.zeros((2, 2)), 1), r"recordings\[1\] is \(3, frames, 8\)"),
        ((np.zeros((8, 5)), np.zeros((2, 2)), 1), r"features\[None\]"),
        ((np.zeros((3, 8, 5)), np.zeros((8, 2)), 1), "set frames_per_label"),
        ((np.zeros((3, 8, 5)), np.zeros((2, 2))), "but the first is"),
        ((np.zeros((3, 8, 5)), np.zeros((2, 2)), "dog"), "real numbers"),
        ((np.full((3, 8, 5), 1e6), np.zeros((2, 2)), 1), "too large for dtype=float16"),
    ],
)
def test_a_bad_recording_leaves_no_store(tmp_path, second, words):
    with pytest.raises(InputError, match=words):
        write_features(tmp_path / "a.zarr", [*make_recordings([8]), second], frames_per_label=4, dtype="float16")
    assert not list(tmp_path.glob("*a.zarr")) + list(tmp_path.glob("*.partial"))


def test_a_store_is_neither_overwritten_nor_read_when_damaged(tmp_path):
    write_features(path := tmp_path / "a.zarr", make_recordings([8]), frames_per_label=4)
    with pytest.raises(InputError, match="exists already"):
        write_features(path, make_recordings([4]), frames_per_label=4)
    next(path.glob("features/c.*")).unlink()
    with pytest.raises(InputError, match="damaged"):
        FeatureStore(path)


def test_the_example_learns(tmp_path):
    torch.manual_seed(0)
    losses = own_features.train(write_features(tmp_path / "a.zarr", own_features.recordings(1), frames_per_label=8), 12)
    assert losses[-1] < 0.6 * losses[0]
