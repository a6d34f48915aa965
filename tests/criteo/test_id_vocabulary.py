import os
import pickle
import random
import subprocess
import sys
from collections import Counter
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from click_logs import arrays, as_text, random_rows

from fastexp import InputError
from fastexp.features import IdVocabulary
from fastexp.features.ids import interning

COLUMNS = {"user": [7, 2**62 + 1, 7, 2**62, -1], "item": [3, 3, 4, 5, 4]}
INDICES = [[2, 2], [3, 2], [2, 3], [4, 4], [5, 3]]
FORMS = {
    "array": lambda columns: np.array(list(columns.values())).T,
    "tensor": lambda columns: torch.tensor(list(columns.values())).T,
    "rows": lambda columns: list(zip(*columns.values(), strict=True)),
    "text": lambda columns: np.array(list(columns.values())).T.astype(str),
    "dict": dict,
    "pandas": lambda columns: pd.DataFrame(columns, index=np.arange(len(columns["user"])) + 9).astype(
        {"item": "category"}
    ),
    "polars": lambda columns: pl.DataFrame(columns).with_columns(pl.col("item").cast(pl.String).cast(pl.Categorical)),
    "arrow": pa.table,
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_form_of_batch_and_of_stream_gives_the_same_indices(form):
    halves = [form({name: ids[part] for name, ids in COLUMNS.items()}) for part in (slice(2), slice(2, None))]
    for vocabulary in (IdVocabulary.fit(form(COLUMNS)), IdVocabulary.fit(iter(halves))):
        assert vocabulary.table_sizes == [6, 5]
        for other in FORMS.values():
            assert vocabulary.transform(other(COLUMNS)).tolist() == INDICES


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        ([2**64 - 1, -1, 2**64 - 2, "-1"], [2, 3, 4, 3]),
        (np.array([2**64 - 1, 2**64 - 2], np.uint64), [2, 3]),
        (pd.Series([2**62, None, 2**62 + 1], dtype="Int64"), [2, 3, 4]),
        (["a", None, "", float("nan"), "nan", "a\0", "0"], [2, 3, 3, 3, 4, 5, 6]),
        (np.array([1.0, np.nan, 0.5, 0.0, -0.0]), [2, 3, 4, 5, 5]),
        (pl.Series(["a", None, "a"]), [2, 3, 2]),
    ],
)
def test_distinct_ids_stay_distinct(ids, expected):
    assert IdVocabulary.fit(ids).transform(ids).tolist() == expected


@pytest.mark.parametrize("collides", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_it_counts_as_a_dict_does(monkeypatch, seed, collides):
    monkeypatch.setattr(interning, "MAX_AT_ONCE", 37)
    if collides:
        monkeypatch.setattr(interning, "_hash", lambda text, offsets, hashes: hashes.fill(2**32 - 1))
    draw = random.Random(seed)
    ids = ["a" * draw.randrange(20) + "".join(draw.choices("a\0é", k=draw.randrange(4))) for _ in range(1500)]
    counts = Counter(ids[:1000])
    index = {raw: k for k, raw in enumerate((raw for raw in counts if counts[raw] > seed), 2)}
    vocabulary = IdVocabulary.fit((ids[k : k + 100] for k in range(0, 1000, 100)), threshold=seed + 1)
    assert vocabulary.transform(ids).tolist() == [index.get(raw, 1) for raw in ids]


@pytest.mark.slow
def test_the_kernels_stay_in_bounds_and_need_no_torch(tmp_path):
    program = """
import sys
from fastexp.features import IdVocabulary
ids = ["x" * (k % 26) + str(k % 3000) * (k % 2) for k in range(70_000)]
assert IdVocabulary.fit(ids).transform(ids).max() == len(set(ids)) + 1
assert not {"torch", "hydra", "zarr"} & set(sys.modules)
"""
    subprocess.run(
        [sys.executable, "-c", program],
        env=os.environ | {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path)},
        check=True,
    )


def test_its_indices_are_the_datasets(make):
    rows = random_rows(100, n_ids=40)
    ids = np.array([[int(raw or "0", 16) for raw in row[14:]] for row in rows])
    np.testing.assert_array_equal(
        IdVocabulary.fit(ids[:80], threshold=3).transform(ids), arrays(make(as_text(rows)))[2]
    )


def test_equal_values_are_one_id_in_any_type():
    numbers = IdVocabulary.fit([Decimal("170.00"), Decimal("1.50"), Decimal("0.00"), Decimal("1.05")])
    assert numbers.transform([170, 1.5, 0, 1.05, 17]).tolist() == [2, 3, 4, 5, 1]
    times = pd.Series(pd.to_datetime(["2024-01-31 09:00:00.0", "2024-01-31 09:00:00.5"], utc=True))
    fitted = IdVocabulary.fit(times.dt.as_unit("ns"))
    assert fitted.transform(times.dt.as_unit("ms").dt.tz_convert("Europe/Oslo")).tolist() == [2, 3]
    assert fitted.transform(["2024-01-31 09:00:00Z", "2024-01-31 09:00:00.5Z"]).tolist() == [2, 3]
    assert IdVocabulary.fit(pa.array([1], pa.duration("s"))).transform(pa.array([1000], pa.duration("ms"))) == [2]


def test_it_survives_saving_and_pickling_and_takes_columns_by_name(tmp_path):
    fitted = IdVocabulary.fit(COLUMNS, threshold=[9, 2])
    fitted.save(path := tmp_path / "ids.parquet")
    batch = {"item": [4, 5, 3], "label": [0, 1, 0], "user": [7, 7, 7]}
    for vocabulary in (fitted, IdVocabulary.load(path), pickle.loads(pickle.dumps(fitted))):
        assert vocabulary.transform(batch).tolist() == [[1, 3], [1, 1], [1, 2]]
    assert pd.read_parquet(path).to_dict("list") == {"column": [1, 1], "raw_id": ["3", "4"], "index": [2, 3]}
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match="is damaged"):
        IdVocabulary.load(path)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: IdVocabulary.fit(iter([])), "no ids"),
        (lambda: IdVocabulary.fit([]), "no ids"),
        (lambda: IdVocabulary.fit("ids.csv"), "must have the shape"),
        (lambda: IdVocabulary.fit(np.zeros((2, 2, 2), int)), "must have the shape"),
        (lambda: IdVocabulary.fit(np.array([2.0**24], np.float32)), "rounded"),
        (lambda: IdVocabulary.fit([object()]), "must be strings or integers"),
        (lambda: IdVocabulary.fit(COLUMNS, [1]), "or 2 of them"),
        (lambda: IdVocabulary.fit({"a": [1], "b": [1, 2]}), "differ in length"),
        (lambda: IdVocabulary.fit(COLUMNS).transform([1, 2]), r"has 1 column\(s\), but the vocabulary has 2"),
        (lambda: IdVocabulary.fit(COLUMNS).transform({"user": [1], "Item": [2]}), "no column item"),
        (lambda: IdVocabulary.fit([{"user": 1}, {"user": 2}]), r"Column user must have the shape \(N,\)"),
        (lambda: IdVocabulary.fit(pd.DataFrame([[1, 2]], columns=["a", "a"])), "distinct names"),
        (lambda: IdVocabulary([[1, "1"]]).transform([1]), "an id twice"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(InputError, match=message):
        call()
