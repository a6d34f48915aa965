"""Tables whose splits and spans go by other names."""

import numpy as np
import pytest
import soundfile

from fastexp import InputError
from fastexp.datasets import ClipsDataset
from fastexp.datasets.clips.columns import ClipTable, ColumnKeys, Span


@pytest.fixture
def case(shared, tmp_path):
    def dataset(name, **options):
        audio = shared / "data/clips/fsdd"
        return ClipsDataset(shared / "cases/files" / name, audio_path=audio, cache_dir=tmp_path, **options)

    return dataset


@pytest.fixture
def table(tmp_path):
    def read(columns, **keys):
        rows = zip(*columns.values(), strict=True)
        lines = [",".join(["path", *columns]), *(",".join(map(str, ["a.wav", *row])) for row in rows)]
        (tmp_path / "clips.csv").write_text("\n".join(lines))
        return ClipTable(tmp_path / "clips.csv", ColumnKeys(**keys))

    return read


@pytest.mark.parametrize("name", ["quote_never_closed.tsv", "quoted_speech.tsv"])
def test_a_quote_in_a_transcript_is_text(case, name):
    prepared = case(name).prepare()
    assert sum(prepared.splits.values()) == 30
    assert any("not used: client_id, sentence" in note for note in prepared.notes)


def test_folds_that_are_names_of_splits(case):
    assert case("fold_names.csv").prepare().splits == {"train": 24, "val": 8, "test": 8}


def test_numbers_for_splits_need_a_key(case):
    with pytest.raises(InputError, match=r"partition is '0'.*dataset\.val_folds"):
        case("partition_numbers.csv").prepare()
    splits = case("partition_numbers.csv", val_folds=[1], test_folds=[2]).prepare().splits
    assert splits == {"train": 24, "val": 8, "test": 8}


def test_rows_that_are_said_not_to_train_do_not(case, shared):
    n_held_out = (shared / "cases/files/is_train.csv").read_text().count(",0\n")
    assert case("is_train.csv").prepare().splits["test"] == n_held_out > 0


@pytest.mark.parametrize("name", ["offset_and_duration.csv", "start_seconds.csv", "start_time_and_end.csv"])
def test_spans_under_other_names(case, name):
    split = case(name).open("train")
    batch = split.read(np.arange(len(split)), np.zeros(len(split), np.uint64))
    assert set(batch.stretches.lengths.tolist()) == {11}  # 0.1 s, in frames of 10 ms


@pytest.mark.parametrize(
    ("columns", "keys", "span"),
    [
        ({"Start (ms)": [250], "End (ms)": [1000]}, {}, Span(0.25, 1.0)),
        ({"onset": [0.5], "offset": [1.5]}, {}, Span(0.5, 1.5)),
        ({"start_sample": [800], "stop_sample": [1600]}, {}, Span(800, 1600, in_samples=True)),
        ({"start": [8], "stop": [16]}, {"span_unit": "samples"}, Span(8, 16, in_samples=True)),
        ({"t0": [1.5], "len": [2]}, {"start_column": "t0", "duration_column": "len"}, Span(1.5, 3.5)),
        ({"duration": [3.2]}, {}, Span()),
        ({"start": [8], "stop": [16]}, {"ignore_columns": ["start", "stop"]}, Span()),
    ],
)
def test_spans(table, columns, keys, span):
    assert table(columns, **keys).spans() == [span]


def test_whole_numbers_without_a_unit_are_not_guessed_at(table):
    with pytest.raises(InputError, match=r"the unit of start is not known\. Set dataset\.span_unit"):
        table({"start": [0, 16_000], "stop": [16_000, 32_000]}).spans()


@pytest.mark.parametrize(
    ("columns", "keys", "splits"),
    [
        ({"Subset": ["training", "validation", "testing"]}, {}, ["train", "val", "test"]),
        ({"role": ["train", "dev", "eval"]}, {}, ["train", "val", "test"]),
        ({"is_valid": [False, True, False]}, {}, ["train", "val", "train"]),
        ({"site": ["a", "b", "c"]}, {"split_column": "site", "val_folds": ["a"]}, ["val", "train", "train"]),
        ({"kfold": [0, 1, 2]}, {}, ["train", "val", "test"]),
    ],
)
def test_splits(table, columns, keys, splits):
    assert table(columns, **keys).splits(None) == splits


def test_a_span_in_samples_counts_those_of_the_file(tmp_path):
    for seed, split in enumerate(["train", "val"]):
        soundfile.write(tmp_path / f"{split}.wav", np.random.default_rng(seed).normal(0, 0.1, 8000), 8000)
    rows = [f"{split}.wav,{label},{split},{{0}},{{1}}" for label in "xy" for split in ("train", "val")]
    stores = []
    for unit, span in {"sample": (800, 2400), "ms": (100, 300)}.items():
        text = "\n".join([f"path,label,split,start_{unit},end_{unit}", *rows]).format(*span)
        (tmp_path / "clips.csv").write_text(text)
        stores.append(ClipsDataset(tmp_path / "clips.csv", cache_dir=tmp_path / "cache").prepare())
    assert stores[0].fingerprint == stores[1].fingerprint


def test_a_column_that_the_scores_would_not_honour_is_refused_until_it_is_ignored(tmp_path):
    for k in range(8):
        soundfile.write(tmp_path / f"{k}.wav", np.random.default_rng(k).normal(0, 0.1, 1600), 16_000)
    (tmp_path / "clips.csv").write_text(
        "path,label,sequence\n" + "".join(f"{k}.wav,{k % 2},{k // 4}\n" for k in range(8))
    )
    with pytest.raises(InputError, match="ignore_columns"):
        ClipsDataset(tmp_path / "clips.csv", cache_dir=tmp_path / "cache").prepare()
    ignoring = ClipsDataset(tmp_path / "clips.csv", cache_dir=tmp_path / "cache", ignore_columns=["sequence"])
    assert sum(ignoring.prepare().splits.values()) == 8
