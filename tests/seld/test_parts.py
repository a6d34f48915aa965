"""Targets, windows, augmentation, decoding and the models."""

import itertools
import json

import numpy as np
import pytest
import torch

from fastexp.datasets.seld import batches, demo
from fastexp.datasets.seld.predictions import decode
from fastexp.datasets.seld.targets import event_table, write_targets
from fastexp.datasets.windows import new_frames, window_starts
from fastexp.features import MelGcc, MelIntensity, Salsa, SalsaLite
from fastexp.metrics.seld.events import Events, read_events, to_vectors
from fastexp.models import SeldCRNN, SeldResNet


def targets(events, n_frames, n_classes, collisions="longest"):
    tracks, single = np.zeros((n_frames, 6, 4, n_classes), np.float32), np.zeros((n_frames, 4, n_classes), np.float32)
    write_targets(event_table(events), events.directions, collisions, tracks, single)
    return tracks, single.reshape(n_frames, -1)


def test_golden_targets(golden):
    events, saved = read_events(golden("seld/labels.csv"), 13), np.load(golden("seld/targets.npz"))
    tracks, longest = targets(events, 100, 13)
    np.testing.assert_allclose(tracks, saved["adpit"], rtol=0, atol=1e-6)
    np.testing.assert_allclose(longest, np.hstack([saved["salsa_sed"], saved["salsa_doa"]]), rtol=0, atol=1e-6)
    np.testing.assert_allclose(targets(events, 100, 13, "last")[1], saved["baseline_single"], rtol=0, atol=1e-6)


def test_golden_windows(golden):
    for case in json.loads(golden("seld/chunks.json").read_text()):
        assert (
            window_starts(*(case[key] // 8 for key in ("n_frames", "length", "hop"))).tolist() == case["label_starts"]
        )


@pytest.mark.parametrize("n_frames", [1, 6, 7, 8, 14, 20])
def test_evaluation_covers_each_frame_once(n_frames):
    covered = [start + k for start in window_starts(n_frames, 7, 7) for k in range(*new_frames(start, 7, n_frames))]
    assert covered == list(range(n_frames))


@pytest.mark.parametrize(("name", "swap"), [("foa", batches.swap_foa), ("mic", batches.swap_mic)])
def test_golden_channel_swaps(golden, name, swap):
    saved = np.load(golden("seld/augment.npz"))
    for bits, expected, directions in zip(*(saved[f"{name}_{key}"] for key in ("bits", "x", "doa")), strict=True):
        rotation = swap(features := saved["x"].copy(), bits)
        np.testing.assert_allclose(features, expected, rtol=0, atol=1e-6)
        np.testing.assert_allclose(rotation.T @ saved["doa"].reshape(2, 3, 2), directions.reshape(2, 3, 2), atol=1e-6)


@pytest.mark.parametrize(("shift", "key"), [(3, "shift3_up"), (-3, "shift3_down")])
def test_golden_frequency_shifts(golden, shift, key):
    saved = np.load(golden("seld/augment.npz"))
    batches.shift_frequencies(features := saved["x"].copy(), shift)
    np.testing.assert_array_equal(features, saved[key])


@pytest.mark.parametrize("extractor", [Salsa(), MelIntensity(), SalsaLite(fmax=900.0), MelGcc()], ids=repr)
def test_a_swap_gives_the_features_of_a_source_in_the_labelled_direction(extractor):
    sound, direction = np.random.default_rng(0).normal(0, 0.1, 4800) * np.arange(4800) / 4800, to_vectors([25], [15])

    def features_at(direction):
        demo._add(audio := np.zeros((4, 4800)), sound, direction, extractor.audio_format)
        return extractor(audio)

    swap, n_bits = (batches.swap_foa, 4) if extractor.audio_format == "foa" else (batches.swap_mic, 3)
    for bits in itertools.product([0, 1], repeat=n_bits):
        rotation = swap(swapped := features_at(direction), bits)
        np.testing.assert_allclose(swapped[:, 2:-2, 1:], features_at(direction @ rotation)[:, 2:-2, 1:], atol=0.02)


@pytest.mark.parametrize("shape", [(7, 1, 64), (7, 40, 200), (10, 4800, 128)])
def test_cutout_silences_the_directions_where_it_levels_the_spectra(shape):
    for seed in range(6):
        before = 1 + np.random.default_rng(seed).random(shape, np.float32)
        batches.cut_out(after := before.copy(), np.random.default_rng(seed))
        holes = after[4] == 0
        assert holes.any() or shape[1] == 1
        assert (after[:, ~holes] == before[:, ~holes]).all()
        assert (after[:4, holes] == after[:1, holes]).all()


def test_decoding_undoes_the_targets():
    events = Events.of([0, 0, 2], [1, 1, 0], to_vectors([10, 100, -50], [0, 20, 40]), sources=[0, 1, 0])
    tracks, single = targets(events, 3, 2)
    repeated = tracks[:, [0, 0, 0], 1:] + tracks[:, [1, 2, 2], 1:]
    outputs = {"multi_accdoa": repeated.reshape(3, -1), "accdoa": single[:, 2:], "sed_doa": single - (np.arange(8) < 2)}
    for head, output in outputs.items():
        found, expected = decode(output, head, 2), events.take(slice(head != "multi_accdoa", None))
        assert (found.frames.tolist(), found.classes.tolist()) == (expected.frames.tolist(), expected.classes.tolist())
        if head == "multi_accdoa":
            np.testing.assert_allclose(found.directions, expected.directions, atol=1e-6)


@pytest.mark.parametrize(
    ("azimuths", "lengths", "expected"),
    [
        ([0, 40, 80], [1, 1, 0.4], [0, 40]),
        ([0, 90, 10], [1, 1, 1], [90, 5]),
        ([0, 10, 20], [1, 1, 1], [10]),
        ([0, 10, 50], [1, 0.2, 0], [0]),
    ],
)
def test_close_tracks_are_merged(azimuths, lengths, expected):
    output = (to_vectors(azimuths, [0] * 3) * np.array(lengths)[:, None]).reshape(1, 9)
    assert decode(output, "multi_accdoa", 1).angles()[:, 0] == pytest.approx(expected)


def test_the_models_have_the_published_sizes():
    with torch.device("meta"):
        sizes = [sum(p.numel() for p in model.parameters()) for model in (SeldCRNN(7, 64, 5, 13), SeldResNet(7, 8, 12))]
    assert [round(sizes[0] / 1e6, 2), round(sizes[1] / 1e6, 1)] == [0.74, 14.1]


@pytest.mark.parametrize(("head", "width"), [("multi_accdoa", 27), ("accdoa", 9), ("sed_doa", 12)])
@pytest.mark.parametrize(("ratio", "n_columns", "n_labels"), [(8, 200, 5), (5, 64, 7), (8, 191, 1)])
def test_the_models_give_an_output_for_each_label(head, width, ratio, n_columns, n_labels):
    small = {"head": head, "filters": 2, "width": 8}
    for model in (SeldCRNN(7, n_columns, ratio, 3, **small), SeldResNet(7, ratio, 3, **small)):
        assert model(torch.randn(2, 7, ratio * n_labels, n_columns)).shape == (2, n_labels, width)
