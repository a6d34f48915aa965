import csv
import math
import random
from pathlib import Path

import numpy as np
import pytest
from click_logs import arrays, as_text, random_rows, with_field

from fastexp import InputError
from fastexp.datasets import CriteoDataset
from fastexp.datasets.click_logs.in_numba import shuffle, spool
from fastexp.formats import text as texts
from fastexp.storage import digests

GOLDEN = Path(__file__).parents[1] / "golden" / "criteo"
ROWS = random_rows(50)
ALL = [1, 0, 0]


def assert_exported(folder, stem, dense_and_labels, sparse):
    for part, golden in [("dense", dense_and_labels), ("labels", dense_and_labels), ("sparse", sparse)]:
        found, expected = np.load(folder / f"{stem}_{part}.npy"), np.load(*(GOLDEN / golden).glob(f"{stem}_{part}*"))
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        if part == "dense":
            np.testing.assert_array_max_ulp(found, expected, 2)
        else:
            np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    ("options", "dense_and_labels", "sparse"),
    [
        ({"remap": False}, "npy", "npy"),
        *(({"frequency_threshold": t}, "npy", f"contig_t{max(t, 1)}") for t in range(4)),
        ({"frequency_threshold": 2, "shuffle": True}, "shuffled_t2_seed0", "shuffled_t2_seed0"),
    ],
)
def test_golden(make, tmp_path, options, dense_and_labels, sparse):
    dataset = make(GOLDEN / "raw", compat="torchrec", **options)
    dataset.export(tmp_path / "out")
    for day in range(5):
        assert_exported(tmp_path / "out", f"day_{day}", dense_and_labels, sparse)
    assert dataset.prepare().splits == {"train": 1021, "val": 101, "test": 100}
    assert dataset.prepare().notes == ["Left out, as unlabelled: test.txt."]


def test_golden_unlabelled_file_exports_but_does_not_train(make, tmp_path):
    dataset = make(GOLDEN / "raw/test.txt", compat="torchrec", remap=False)
    dataset.export(tmp_path / "out")
    assert_exported(tmp_path / "out", "test", "npy", "npy")
    with pytest.raises(InputError, match="is unlabelled"):
        dataset.open("train")


def test_golden_triplets_are_not_transformed_again(make, tmp_path):
    make(GOLDEN / "npy", compat="torchrec", frequency_threshold=3).export(tmp_path / "out")
    assert_exported(tmp_path / "out", "day_4", "npy", "contig_t3")


@pytest.mark.parametrize("seed", range(12))
def test_both_sides_give_equal_arrays(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(texts, "CHUNK_BYTES", 3000)
    for name, value in [("ROWS_PER_FILE", 8), ("ROWS_IN_MEMORY", 16), ("MAX_OPEN_FILES", 3)]:
        monkeypatch.setattr(shuffle, name, value)
    pick = random.Random(seed).choice
    (tmp_path / "logs").mkdir()
    for day in range(3):
        (tmp_path / f"logs/day_{day}").write_bytes(as_text(random_rows(pick([1, 70, 200]), day, pick([3, 500]))))
    options = {
        "split": pick([None, [0.5, 0.3, 0.2], [1, 1, 1], ALL]),
        "frequency_threshold": pick([0, 2, [k % 4 for k in range(26)]]),
        "id_modulus": pick([None, 7, 2**32 - 1]),
        "dense_transform": pick([None, "log_plus_3", "torchrec"]),
        "shuffle": seed % 3 > 0,
        "shuffle_seed": seed,
        "limit": pick([None, None, 40]),
        **[{}, {"compat": "torchrec"}, {"separate_missing": True}, {"remap": False}][seed % 4],
    }
    reference, *optimized = (
        CriteoDataset(
            tmp_path / "logs", impl=impl, threads=threads, cache_dir=tmp_path / str(threads), **options
        ).prepare()
        for impl, threads in [("reference", 1), ("optimized", 1), ("optimized", 5)]
    )
    for other in optimized:
        assert (other.fingerprint, other.facts, other.notes) == (
            reference.fingerprint,
            reference.facts,
            reference.notes,
        )
        assert other.store != reference.store
        assert not list(Path(other.store).glob("pile*"))


def column(ids):
    return as_text([["0", *[""] * 13, raw and raw.rjust(8, "0"), *[""] * 25] for raw in ids])


@pytest.mark.parametrize(("threshold", "expected"), [(1, "23434452"), (2, "23434412"), (3, "11212211")])
def test_numbering_follows_first_appearance(make, threshold, expected):
    dataset = make({"day_9": column("abcb"), "day_10": column("ccda")}, frequency_threshold=threshold, split=ALL)
    assert "".join(map(str, arrays(dataset)[2][:, 0])) == expected


def test_the_vocabulary_is_fitted_on_training_rows_and_exported(make, tmp_path):
    dataset = make(
        {"day_0": column(["ffffffff", "b", "7fffffff", "ffffffff", "b", "b"]), "day_1": column("cccb")},
        frequency_threshold=2,
    )
    assert arrays(dataset)[2][:, 0].tolist() == [2, 3, 1, 2, 3, 3, 1, 1, 1, 3]
    assert dataset.info["table_sizes"] == [4] + [3] * 25
    assert (
        "keep 79 rows, for 28 distinct ids. Rare or unknown ids: 0.6% of train, 3.8% of val"
        in dataset.prepare().facts[0]
    )
    dataset.export(tmp_path / "out")
    with (tmp_path / "out/vocabulary.csv").open() as file:
        assert list(csv.reader(file))[:4] == [
            ["column", "raw_id", "index", "count"],
            ["C1", "ffffffff", "2", "2"],
            ["C1", "0000000b", "3", "3"],
            ["C2", "00000000", "2", "6"],
        ]
    with pytest.raises(InputError, match="holds the raw files"):
        dataset.export(dataset.path)


def test_modulus_raw_ids_and_missing_values(make):
    text, common = column(["80000000", "", "0", "ffffffff"]), {"split": ALL, "frequency_threshold": 1}
    assert arrays(make(text, remap=False, **common))[2][:, 0].tolist() == [2**31, 0, 0, 2**32 - 1]
    assert arrays(make(text, remap=False, id_modulus=10, **common))[2][:, 0].tolist() == [8, 0, 0, 5]
    assert arrays(make(text, id_modulus=2, **common))[2][:, 0].tolist() == [2, 2, 2, 3]
    _, dense, ids = arrays(make(text, separate_missing=True, **common))
    assert (ids[:, 0].tolist(), set(dense.flat)) == ([2, 0, 3, 4], {-1})


@pytest.mark.parametrize(
    ("transform", "expected"),
    [("log1p", [1, 1, 5, 2**31]), ("log_plus_3", [1, 3, 7, 2**31]), ("torchrec", [2, 5, 9, 2**31])],
)
def test_dense_transforms_stay_finite(make, transform, expected):
    text = as_text([["1", "-3", "", "4", str(2**31 - 1), *["0"] * 9, *[""] * 26]] * 2)
    assert arrays(make(text, dense_transform=transform))[1][0, :4] == pytest.approx([math.log(x) for x in expected])


def test_splits_and_limit(make):
    days = {f"day_{k}": as_text(ROWS[start:stop]) for k, (start, stop) in enumerate([(0, 20), (20, 45), (45, 50)])}
    assert make(days).prepare().splits == {"train": 45, "val": 3, "test": 2}
    assert make(days, split=[1, 1, 1]).prepare().splits == {"train": 20, "val": 25, "test": 5}
    assert make(as_text(ROWS)).prepare().splits == {"train": 40, "val": 5, "test": 5}
    held_out = make(days, split=ALL).prepare()
    assert (held_out.splits, "held out" in held_out.notes[0]) == ({"train": 45, "val": 5}, True)
    whole, limited = (arrays(make(as_text(ROWS), remap=False, limit=limit))[2] for limit in (None, 3))
    np.testing.assert_array_equal(limited, whole[[0, 1, 2, 40, 41, 42, 45, 46, 47]])
    with pytest.raises(InputError, match="days to the 3 found"):
        make(days, split=[2, 1, 1]).prepare()


def test_the_shuffle_is_uniform_keeps_rows_whole_and_leaves_evaluation_alone(make):
    text = as_text([[str(k % 2), str(k), *[""] * 12, *[f"{2**32 - 1 - k:08x}"] * 26] for k in range(2500)])
    orders = []
    for seed in (0, 1):
        labels, dense, ids = arrays(make(text, remap=False, shuffle=True, shuffle_seed=seed))
        orders.append(order := 2**32 - 1 - ids[:, 25].astype(int))
        assert (labels == order % 2).all()
        assert (np.expm1(dense[:, 0]).round() == order).all()
        assert [*sorted(order[:2000]), *order[2000:]] == list(range(2500))
        counts = np.histogram2d(np.arange(2000), order[:2000], bins=5)[0]
        assert ((counts - 80) ** 2 / 80).sum() < 45  # Chi-squared with 16 degrees of freedom: p = 0.0001.
    assert (orders[0][:2000] != orders[1][:2000]).mean() > 0.99


@pytest.mark.parametrize("impl", ["optimized"])
def test_a_text_is_read_once_and_finished_files_are_not_parsed_again(make, monkeypatch, tmp_path):
    monkeypatch.setattr(digests, "REMEMBER_FROM_BYTES", 0)
    monkeypatch.setattr(digests, "CLOCK_GRAIN_NS", -(10**10))
    parsed, digested, parse, digest = [], [], spool.parse, digests.digest_file
    monkeypatch.setattr(spool, "parse", lambda source, *rest: parsed.append(source.stem) or parse(source, *rest))
    monkeypatch.setattr(digests, "digest_file", lambda path: digested.append(path.name) or digest(path))
    days = {"day_0": as_text(ROWS[:20]), "day_1": as_text(with_field(ROWS[20:], 9, 0, "2"))}
    broken = make(days)
    with pytest.raises(InputError, match="day_1, line 10"):
        broken.prepare()
    (broken.path / "day_1").write_bytes(as_text(ROWS[20:]))
    repaired = make(broken.path).prepare()
    assert make(broken.path).prepare().cached
    make(broken.path, frequency_threshold=1).prepare()
    assert (sorted(parsed), digested) == (["day_0", "day_1", "day_1"], [])

    assert make(days | {"day_1": as_text(ROWS[20:])}).prepare().store == repaired.store  # A copy is found by content.
    for path in tmp_path.glob("cache/parsed/*.rows"):
        path.write_bytes(bytes(path.stat().st_size))
    again = make(broken.path, shuffle_seed=1).prepare()
    assert (again.cached, again.fingerprint) == (False, repaired.fingerprint)


@pytest.mark.parametrize("impl", ["reference"])
def test_a_reference_that_cannot_fit_is_refused(make, monkeypatch):
    monkeypatch.setattr("fastexp.datasets.click_logs.reference.MEMORY_PER_CELL", 2**40)
    with pytest.raises(InputError, match=r"about \d+ rows in .* GiB.*dataset.limit"):
        make(as_text(ROWS)).prepare()
