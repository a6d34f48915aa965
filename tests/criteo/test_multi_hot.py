"""Columns that hold several ids."""

import json
import random
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import fastexp
from fastexp.datasets import CriteoDataset
from fastexp.support.errors import InputError

both_sides = pytest.mark.parametrize("impl", ["reference", "optimized"])
KEYS = ["dataset.label=y", "dataset.dense=[x]", "dataset.categorical=[tags,city]", "dataset.frequency_threshold=2"]


def records(n_rows=300, longest=6):
    chance = random.Random(n_rows)
    return [
        {
            "y": chance.randrange(2),
            "x": chance.randrange(100),
            "tags": [
                f"t{int(chance.expovariate(0.05))}" for _ in range(chance.randint(0, longest * (k + 40) // n_rows))
            ],
            "city": chance.choice("abc"),
        }
        for k in range(n_rows)
    ]


def write(form, rows, folder):
    """Return the file, and the separator that goes with it."""
    if form == "parquet":
        cells = [row | {"tags": row["tags"] or (None if k % 2 else [])} for k, row in enumerate(rows)]
        pq.write_table(pa.Table.from_pylist(cells), folder / "log.parquet", row_group_size=70)
        return folder / "log.parquet", None
    if form == "jsonl":
        (folder / "log.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return folder / "log.jsonl", None
    spell = {"pandas": list, "json": json.dumps, "numpy": np.array, "|": "|".join, ",": ", ".join, " ": "  ".join}[form]
    pd.DataFrame([row | {"tags": spell(row["tags"])} for row in rows]).to_csv(folder / "log.csv", index=False)
    return folder / "log.csv", {"pandas": ",", "json": ",", "numpy": " "}.get(form, form)


def dataset(path, separator, **keys):
    columns = {"label": "y", "dense": ["x"], "categorical": ["tags", "city"], "multi_hot": {"tags": separator}}
    return CriteoDataset(path, cache_dir=Path(path).parent / "cache", frequency_threshold=2, **columns | keys)


def bags_of(data, split):
    items = data.open(split)
    ids = items[range(len(items))].ids[:, : data.info["bag_sizes"][0]]
    return [[index for index in row if index != -1] for row in ids.tolist()]


@both_sides
@pytest.mark.parametrize("form", ["parquet", "jsonl", "|", ",", " ", "pandas", "json", "numpy"])
def test_each_way_of_saving_lists_gives_the_same_bags(tmp_path, form, impl, monkeypatch):
    monkeypatch.setattr("fastexp.formats.cells.ROWS_WITH_LISTS", 50)  # Blocks then differ in their largest bag.
    rows = records()
    counts = Counter(tag for row in rows[:240] for tag in row["tags"])
    indices = {tag: 2 + k for k, tag in enumerate(tag for tag, n in counts.items() if n >= 2)}
    data = dataset(*write(form, rows, tmp_path), impl=impl)
    found = [bag for split in ("train", "val", "test") for bag in bags_of(data, split)]
    assert found == [[indices.get(tag, 1) for tag in row["tags"]] for row in rows]
    assert data.info["bag_sizes"] == [max(len(row["tags"]) for row in rows), 1]
    assert data.info["table_sizes"] == [2 + len(indices), 5]


@pytest.mark.parametrize("keys", [{"shuffle": True}, {"separate_missing": True, "limit": 100}, {"skip_bad_rows": True}])
def test_both_sides_build_one_store(tmp_path, keys):
    rows = [row | {"city": row["city"].strip("a"), "tags": [len(tag) for tag in row["tags"]]} for row in records()]
    rows[7]["y"] = 5 if "skip_bad_rows" in keys else 0
    file = write("parquet", rows, tmp_path)
    assert len({dataset(*file, impl=impl, **keys).prepare().fingerprint for impl in ("reference", "optimized")}) == 1


@pytest.mark.parametrize(
    ("form", "keys", "words"),
    [
        ("parquet", {"multi_hot": None}, "dataset.multi_hot={tags: null}"),
        ("|", {"multi_hot": None}, "Give their separator"),
        ("|", {"multi_hot": {"tags": ";"}}, "holds several ids in a cell"),
        ("|", {"multi_hot": {"tags": None}, "trusted_columns": ["tags"]}, "Give its separator"),
        ("numpy", {"multi_hot": {"tags": ","}, "trusted_columns": ["tags"]}, "printed lists"),
        ("|", {"multi_hot": ["tags"]}, "must give each column its separator"),
        ("|", {"multi_hot": {"x": "|"}}, "repeats x"),
    ],
)
def test_lists_are_never_misread(tmp_path, form, keys, words):
    with pytest.raises(InputError, match=words):
        dataset(*write(form, records(), tmp_path), **keys).prepare()


def test_an_endless_bag_is_refused(tmp_path):
    rows = records()
    rows[9]["tags"] = ["t"] * 2000
    with pytest.raises(InputError, match="2,000 ids in one cell"):
        dataset(*write("|", rows, tmp_path)).prepare()


def test_prediction_sums_bags_larger_than_any_in_training(cli):
    file, _ = write("|", records(), cli.folder)
    run = cli.criteo(f"dataset.path={file}", *KEYS, "dataset.multi_hot={tags:'|'}", "model=dcn", "impl=checked")
    run.succeeded()
    Path("new.csv").write_text("x,tags,city\n0,,a\n0,t1,a\n0," + "|".join(["t1"] * 40) + ",a\n")
    cli.run("predict", run.folder, "new.csv", "--output", "scores.csv").succeeded()

    Path("one.csv").write_text("x,tags,city\n0,t1,a\n")
    model, rows = fastexp.load(run.folder).cpu(), records()[:240]
    tags = [tag for tag, n in Counter(tag for row in rows for tag in row["tags"]).items() if n >= 2]
    cities, tables = [*dict.fromkeys(row["city"] for row in rows)], list(model.sparse.state_dict().values())
    vectors = [model.bottom(torch.zeros(1))[None].expand(3, -1)]
    vectors += [torch.tensor([[0], [1], [40]]) * tables[0][2 + tags.index("t1")]]
    vectors += [tables[1][2 + cities.index("a")].expand(3, -1)]
    expected = model.top(model.interaction(torch.stack(vectors, 1))).sigmoid()[:, 0]
    assert np.loadtxt("scores.csv", skiprows=1) == pytest.approx(expected.tolist(), rel=1e-4)


SIZES = [3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1]


def write_mlperfs(folder, save=np.savez):
    folder.mkdir()
    chance, days = np.random.default_rng(0), []
    for day in range(3):
        days.append([chance.integers(20 + k, size=(130, size), dtype=np.int32) for k, size in enumerate(SIZES)])
        save(folder / f"day_{day}_sparse_multi_hot.npz", **{str(k): ids for k, ids in enumerate(days[-1])})
        np.save(folder / f"day_{day}_dense.npy", chance.random((130, 13), np.float32))
        np.save(folder / f"day_{day}_labels.npy", chance.integers(2, size=(130, 1), dtype=np.int32))
    return np.vstack([np.hstack(day) for day in days])


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_mlperfs_files_are_read_as_they_are(tmp_path, save, monkeypatch):
    monkeypatch.setattr("fastexp.datasets.click_logs.blocks.NPY_ROWS", 50)
    expected = write_mlperfs(tmp_path / "days", save)
    for keys in ({"remap": False}, {"id_modulus": 13, "shuffle": True}):
        sides = [CriteoDataset(tmp_path / "days", impl=impl, **keys) for impl in ("reference", "optimized")]
        assert len({side.prepare().fingerprint for side in sides}) == 1
    data = CriteoDataset(tmp_path / "days", remap=False)
    assert np.array_equal(data.store["ids"].read(), expected)
    assert (data.info["bag_sizes"], data.info["table_sizes"]) == (SIZES, list(range(20, 46)))


@pytest.mark.parametrize("damage", ["cut", "flipped", "rows", "names", "one_hot"])
def test_a_bad_multi_hot_file_is_named(tmp_path, damage):
    write_mlperfs(folder := tmp_path / "days")
    file = folder / "day_1_sparse_multi_hot.npz"
    data, arrays = bytearray(file.read_bytes()), dict(np.load(file))
    data[len(data) // 2] ^= 1
    file.write_bytes(data[:-100] if damage == "cut" else data)
    if damage in ("rows", "names"):
        np.savez(file, **arrays | {"3" if damage == "rows" else "labels": arrays["3"][1:]})
    if damage == "one_hot":
        np.save(folder / "day_1_sparse.npy", np.zeros((130, 26), np.int32))
    with pytest.raises(InputError, match=file.name):
        CriteoDataset(folder).prepare()


@pytest.mark.skipif(not find_spec("torchrec"), reason="It needs the extra torchrec.")
def test_the_mlperf_recipe_trains_sharded_as_unsharded_and_predicts(cli):
    write_mlperfs(Path("days"))
    small = (
        "model.embedding_dim=8",
        "model.top=[8]",
        "model.cross_rank=4",
        "sampler.batch_size=64",
        "trainer.device=cpu",
    )
    run = cli.train("experiment=mlperf_dcn", "dataset.path=days", *small, "trainer.shard=checked").succeeded()
    assert run.result()["checks"]["pairs"]["sharding"]["checks"] == 5
    cli.run("predict", run.folder, "days/day_2_sparse_multi_hot.npz", "--output", "scores.csv").succeeded()
    assert len(np.loadtxt("scores.csv", skiprows=1)) == 130
