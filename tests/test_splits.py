"""In every dataset, and however the data declares its splits, no item is in two and each declared test item tests."""

import csv
import json
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile

from fastexp import InputError
from fastexp.datasets import ClipsDataset, CriteoDataset, SeldDataset, TranslationDataset
from fastexp.datasets.translation.vocabulary import load_vocabulary
from fastexp.features import MelIntensity

NAMES = {"train": ["train", "Training"], "val": ["val", "valid", "dev"], "test": ["test", "Testing", "eval"]}
N_ITEMS = 24


def write_table(path, rows, draw):
    path.parent.mkdir(parents=True, exist_ok=True)
    kind = draw.choice([".csv", ".tsv", ".jsonl", ".parquet"]) if not path.suffix else path.suffix
    path = path.with_suffix(kind)
    if kind == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif kind == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0], delimiter="\t" if kind == ".tsv" else draw.choice(",;"))
            writer.writeheader()
            writer.writerows(rows)
    return path


def write_sound(path, k, rate=16_000, channels=1):
    """Item k is known by its length."""
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, np.random.default_rng(k).normal(0, 0.1, (rate // 100 * (5 + k), channels)), rate)
    return str(path)


class Clicks:
    def __init__(self, impl):
        self.impl = impl

    def row(self, k, root):
        return {"y": k % 2, "item": k, "user": "u"}

    def read(self, path, cache, **keys):
        columns = {"label": "y", "dense": ["item"], "categorical": ["user"], "dense_transform": "none"}
        data = CriteoDataset(path, **columns, impl=self.impl, cache_dir=cache, **keys)
        return {split: data.open(split)[:].dense.flatten().int().tolist() for split in data.prepare().splits}


class Sentences:
    def row(self, k, root):
        return {"de": f"Satz {k}", "en": f"sentence {k}"}

    def read(self, path, cache, **keys):
        data = TranslationDataset(path, vocab_size=320, lossless=True, cache_dir=cache, **keys)
        decode = load_vocabulary(data.info["vocabulary"]).decode
        return {s: [int(decode(x.targets.tolist()).split()[1]) for x in data.open(s)] for s in data.prepare().splits}


class Clips:
    def row(self, k, root):
        return {"path": write_sound(root.parent / "sounds" / f"{k}.wav", k), "label": k % 2}

    def file(self, k, folder, stem):
        return write_sound(folder / "ab"[k % 2] / f"{stem}.wav", k)

    def read(self, path, cache, **keys):
        data = ClipsDataset(path, cache_dir=cache, **keys)
        return {split: (data.store[f"{split}/clips"].read()[:, 0] - 6).tolist() for split in data.prepare().splits}


class Scenes:
    def file(self, k, folder, stem):
        path = write_sound(folder / f"{stem}.wav", k, 24_000, 4)
        (folder / f"{stem}.csv").write_text(f"0,0,{k},30,-10\n")
        return path

    def read(self, path, cache, **keys):
        data = SeldDataset(path, features=MelIntensity(), cache_dir=cache, **keys)
        items = iter(data.store["events"].read()[:, 2].tolist())
        return {split: [next(items) for _ in range(size)] for split, size in data.prepare().splits.items()}


def by_column(cells):
    def write(kind, root, splits, names, draw):
        rows = [kind.row(k, root) | cells(split, names) for k, split in enumerate(splits)]
        folds = {f"{split}_folds": [len(split)] for split in ("val", "test") if split in splits}
        return write_table(root / "all", rows, draw), folds if "fold" in rows[0] else {}

    return write


def by_tables(place):
    def write(kind, root, splits, names, draw):
        for split in set(splits):
            rows = [kind.row(k, root) for k, own in enumerate(splits) if own == split]
            write_table(root / place.format(names[split]), rows, draw)
        return root, {}

    return write


def by_files(folder, stem):
    def write(kind, root, splits, names, draw):
        for k, split in enumerate(splits):
            kind.file(k, root / folder(split, names), stem.format(name=names[split], k=k))
        return root, {}

    return write


def by_lists(kind, root, splits, names, draw):
    paths = [kind.file(k, root, f"x{k}").removeprefix(f"{root}/") for k in range(len(splits))]
    for split in set(splits) - {"train"}:
        listed = (f"{path}\n" for path, own in zip(paths, splits, strict=True) if own == split)
        (root / f"{names[split]}_list.txt").write_text("".join(listed))
    return root, {}


def by_a_table_beside(kind, root, splits, names, draw):
    rows = [{"name": kind.file(k, root, f"x{k}").rpartition("/")[2], "split": names[x]} for k, x in enumerate(splits)]
    write_table(root / "metadata.csv", rows, draw)
    return root, {}


def by_kaldi(kind, root, splits, names, draw):
    for k, split in enumerate(splits):
        (root / names[split]).mkdir(parents=True, exist_ok=True)
        for name, value in zip(("wav.scp", "utt2spk"), kind.row(k, root).values(), strict=True):
            with (root / names[split] / name).open("a") as file:
                file.write(f"u{k} {value}\n")
    return root, {}


def by_dcases_folds(kind, root, splits, names, draw):
    for k, split in enumerate(splits):
        kind.file(k, root, f"fold{len(split) - 2}_room1_mix{k}")
    return root, {f"{split}_folds": [len(split) - 2] for split in set(splits)}


FOR_TABLES = {
    "column": by_column(lambda split, names: {"split": names[split]}),
    "column of another name": by_column(lambda split, names: {"role": names[split]}),
    "flags": by_column(lambda split, names: {"is_valid": split == "val", "is_test": int(split == "test")}),
    "folds": by_column(lambda split, names: {"fold": len(split)}),
    "names of tables": by_tables("{}"),
    "longer names of tables": by_tables("my_{}_2024"),
}
FOR_FILES = {
    "folders": by_files(lambda split, names: names[split], "x{k}"),
    "folders beside training": by_files(lambda split, names: "" if split == "train" else f"{names[split]}_new", "x{k}"),
    "names of files": by_files(lambda split, names: "", "{name}_{k}"),
    "lists": by_lists,
    "a table beside": by_a_table_beside,
}
IN_FOLDERS = {"folders of tables": by_tables("{}/part-0")}
KINDS = {
    "clicks": (Clicks("optimized"), FOR_TABLES | IN_FOLDERS),
    "clicks, reference": (Clicks("reference"), FOR_TABLES | IN_FOLDERS),
    "sentences": (Sentences(), FOR_TABLES | IN_FOLDERS),
    "clips": (Clips(), FOR_TABLES | FOR_FILES | {"Kaldi": by_kaldi}),
    "scenes": (Scenes(), FOR_FILES | {"folds": by_dcases_folds}),
}


@pytest.mark.parametrize("declared", ["test", "val", "val test"])
@pytest.mark.parametrize(("name", "way"), [(name, way) for name, (_, ways) in KINDS.items() for way in ways])
def test_declared_splits_are_obeyed(tmp_path, name, way, declared):
    draw, (kind, ways) = random.Random(f"{name} {way} {declared}"), KINDS[name]
    splits = [split for split in declared.split() for _ in range(draw.randint(2, 4))]
    splits += ["train"] * (N_ITEMS - len(splits))
    draw.shuffle(splits)
    names = {split: draw.choice(spellings) for split, spellings in NAMES.items()}
    path, keys = ways[way](kind, tmp_path / "raw", splits, names, draw)

    found = kind.read(path, tmp_path / "cache", **keys)
    assert sorted(k for items in found.values() for k in items) == list(range(N_ITEMS))
    assert sorted(found.get("test", [])) == [k for k, split in enumerate(splits) if split == "test"]
    assert {splits[k] for k in found["train"]} == {"train"}
    assert {splits[k] for k in found["val"]} == {"val" if "val" in splits else "train"}


@pytest.mark.parametrize(
    "cells",
    [
        lambda k: {"split": "train" if k < 20 else "holdout"},
        lambda k: {"split": "train" if k < 20 else ""},
        lambda k: {"partition": k // 10},
        lambda k: {"is_train": 1, "is_test": k // 20},
    ],
)
@pytest.mark.parametrize("name", ["clicks", "sentences", "clips"])
def test_a_column_that_is_not_understood_is_refused_until_it_is_ignored(tmp_path, name, cells):
    kind, root = KINDS[name][0], tmp_path / "raw"
    path = write_table(root / "all.csv", [kind.row(k, root) | cells(k) for k in range(N_ITEMS)], random.Random(0))
    with pytest.raises(InputError, match=r"dataset\.ignore_columns"):
        kind.read(path, tmp_path / "cache")
    assert sum(map(len, kind.read(path, tmp_path / "cache", ignore_columns=[*cells(0)]).values())) == N_ITEMS
    with pytest.raises(InputError, match=r"dataset\.test_folds"):
        kind.read(path, tmp_path / "cache", split_column=next(iter(cells(0))), test_folds=[7])


@pytest.mark.parametrize("name", ["clips", "scenes"])
def test_a_copy_in_two_splits_is_refused(tmp_path, name):
    kind = KINDS[name][0]
    for k in range(N_ITEMS):
        kind.file(k, tmp_path / "raw/train", f"x{k}")
    kind.file(3, tmp_path / "raw/test", "other")
    with pytest.raises(InputError, match="in two splits"):
        kind.read(tmp_path / "raw", tmp_path / "cache")


@pytest.mark.parametrize("seed", range(4))
def test_our_hold_out_shares_no_sentence(tmp_path, seed):
    draw = random.Random(seed)
    rows = [{"de": f"Satz {draw.randrange(200)}", "en": f"sentence {draw.randrange(200)}"} for _ in range(80)] * 2
    data = TranslationDataset(write_table(tmp_path / "all", rows, draw), vocab_size=60, cache_dir=tmp_path / "cache")
    train, val = (
        [tuple(x.tolist()) for item in data.open(s) for x in (item.sources, item.targets)] for s in ("train", "val")
    )
    assert len(train + val) == 2 * len(rows)
    assert val
    assert set(train).isdisjoint(val)


@pytest.mark.parametrize("label", [lambda file, k: file % 2, lambda file, k: k % 2], ids=["by file", "by part"])
def test_our_hold_out_shares_no_file(tmp_path, label):
    """Each file's parts overlap, and have a length of their own. The last four files are copies of the first."""
    paths = [write_sound(tmp_path / f"{k}.wav", 100 + k % 8) for k in range(12)]
    rows = [
        {"path": path, "label": label(file, k), "start_ms": 10 * k, "end_ms": 10 * (k + 5 + file % 8)}
        for file, path in enumerate(paths)
        for k in range(4)
    ]
    found = Clips().read(write_table(tmp_path / "clips.csv", rows, random.Random(0)), tmp_path / "cache")
    assert found["val"]
    assert set(found["train"]).isdisjoint(found["val"])
