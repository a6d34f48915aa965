"""Reading a user's Dataset."""

import random

import numpy as np
import pytest
import torch
from own import Points, part_of_a_split

from fastexp.datasets import TorchDataset
from fastexp.datasets.from_torch.items import Items, seed_all

SEEDS = np.random.default_rng(0).integers(2**64, size=24, dtype=np.uint64)


@pytest.mark.parametrize("noise", [None, "torch", "numpy", "python", "rare"])
def test_an_item_depends_on_its_seed_alone(noise):
    points, expected = Points(noise=noise), []
    for index, seed in enumerate(SEEDS.tolist()):
        seed_all(seed)
        expected.append(points[index][0])
    for size in (24, 5, 1):
        items = Items("train", points)
        found = [items.read(np.arange(24)[k : k + size], SEEDS[k : k + size]).data[0] for k in range(0, 24, size)]
        assert torch.cat(found).equal(torch.stack(expected))


def test_the_generators_draw_apart():
    seed_all(int(SEEDS[0]))
    words = [torch.randint(2**16, ()).item(), np.random.randint(2**16), random.getrandbits(32) % 2**16]
    assert len(set(words)) == 3


def test_a_batched_read_is_used():
    class Batched(Points):
        def __getitems__(self, indices):
            return [(torch.tensor(len(indices)), index) for index in indices]

    assert Items("train", Batched()).read(np.arange(3), SEEDS[:3]).data[0].tolist() == [3, 3, 3]


def test_the_parts_of_a_random_split_do_not_overlap():
    dataset = TorchDataset(lambda: part_of_a_split(0), lambda: part_of_a_split(1))
    assert sorted([*dataset.open("train").source, *dataset.open("val").source]) == list(range(30))


def test_the_fingerprint_sees_each_item_of_a_small_dataset_and_no_augmentation():
    points = Points(noise="rare")
    found = [TorchDataset(points, points).prepare().fingerprint for _ in range(2)]
    for index in range(len(points)):
        points.x[index, 0] += 1
        found.append(TorchDataset(points, points).prepare().fingerprint)
    assert found[0] == found[1]
    assert len(set(found)) == len(points) + 1


def test_a_generator_of_its_own_is_named():
    (note,) = TorchDataset(Points(noise="own"), Points()).prepare().notes
    assert "dataset.train gives other items each time" in note


def test_labels_come_from_the_config_an_attribute_or_the_items():
    points, classes = Points(6), [0, 1, 2, 0, 1, 2]
    points.labels = ["cat", "dog", "fox"]  # The names of the classes.
    assert Items("train", points).labels == Items("train", Points(6, form="dict")).labels == classes
    points.targets, points.speakers = classes[::-1], list("aabbcc")
    assert Items("train", points).labels == classes[::-1]
    assert Items("train", points, facts={"labels": "speakers"}).labels == list("aabbcc")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"items": {"form": "three"}}, "is (float32 tensor [4], "),
        ({"items": {"form": "bare"}}, "is float32 tensor [4], but an item must be (input, target)"),
        ({"items": {"form": "ragged"}}, "(float32 tensor [3], "),
        ({"items": {"form": "lists"}}, "is {'x': [1, 2], 'y': "),
        ({"items": {"form": "raises"}}, "dataset.train[5] raised KeyError: 'no such row'"),
        ({"items": {"n": 0}}, "dataset.train is empty"),
        ({"items": {"m": 0}}, "Unknown key dataset.train.m"),
        ({"dataset": {"train": {"_target_": "builtins.object"}}}, "an object of type object, which cannot be indexed"),
        ({"dataset": {"val": None}}, "dataset.val must name a Dataset"),
        ({"dataset": {"collate_fn": {"_target_": "builtins.len"}}}, "dataset.collate_fn returned 8"),
        ({"model": None}, "No model is set"),
        ({"loss": None}, "No loss is set"),
        ({"task": {"target": "class"}, "items": {"form": "dict"}}, "the batch is {'x': float32 tensor [8, 4], 'label'"),
        ({"task": {"monitor": "f1"}}, "task.monitor must be one of loss, accuracy"),
    ],
)
def test_what_is_unexpected_is_shown(own, settings, words):
    own(**settings).refused(words)
