"""Tables as outputs, and datasets and loaders as sides."""

import math
from functools import partial
from itertools import count

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from fastexp import InputError, check_pair
from fastexp.parity import loaders
from fastexp.samplers import BalancedSampler

check = partial(check_pair, time_s=0)
FRAME = pd.DataFrame(
    {
        "a": [0.1, None, 0.7],
        "b": [0.3, 0.2, 0.9],
        "id": pd.array([2**60 + 1, None, 3], "Int64"),
        "text": ["x", None, "z"],
        "day": pd.to_datetime(["2020-01-01", None, "2020-01-03"]),
        "vector": [[0.1, 0.2], None, [0.3, 0.4]],
    }
)


def same(frame):
    return frame


@pytest.mark.parametrize(
    "candidate",
    [
        same,
        pl.from_pandas,
        pa.Table.from_pandas,
        lambda frame: pl.from_pandas(frame).lazy(),
        lambda frame: frame.assign(a=frame.a / 3 * 3, text=frame.text.astype("category")),
    ],
)
def test_equal_tables_of_any_library(candidate):
    assert check(same, candidate, (FRAME,)).require()


@pytest.mark.parametrize(
    ("candidate", "words"),
    [
        (lambda d: d.rename(columns={"a": "b", "b": "a"}), "output[<column names>][0] is 'b', but 'a'"),
        (lambda d: d[d.columns[::-1]], "<column names>"),
        (lambda d: d.drop(columns="b"), "output['b'] exists only in the reference"),
        (lambda d: d.set_axis([2, 1, 0]), "<index>"),
        (lambda d: d.fillna({"a": 0}), "output['a'][1] is 0, but nan"),
        (lambda d: d.fillna({"text": ""}), "output['text'][1] is '', but None"),
        (lambda d: d.assign(id=d.id - 1), "output['id'][0]"),
        (lambda d: d.assign(day=d.day + pd.Timedelta("1s")), "output['day'][0]"),
        (lambda d: pl.from_pandas(d, nan_to_null=False), "output['a']"),
        (lambda d: d.update(d[["b"]] * 2) or FRAME, "changes its inputs"),
    ],
)
def test_tables_that_differ(candidate, words):
    assert words in str(check(same, candidate, (FRAME,)).difference)


def test_a_column_is_an_array_unless_it_has_an_index():
    assert check(lambda d: d.b, lambda d: d.b.to_numpy(), (FRAME,))
    assert not check(lambda d: d.b[1:], lambda d: d.b[1:].reset_index(drop=True), (FRAME,))


def test_memory_that_cannot_be_seen_is_no_number():
    result = check_pair(np.sort, lambda x: pl.Series(x).sort(), (np.random.default_rng(0).random(2**17),), time_s=1e-3)
    assert result.costs.peak_mb[0] == pytest.approx(1, abs=0.05)
    assert math.isnan(result.costs.peak_mb[1])
    assert "The memory of polars cannot be seen" in str(result)


class Items(Dataset):
    def __init__(self, make, n=700):
        self.make, self.n, self.rng = make, n, np.random.default_rng(0)

    def __len__(self):
        return self.n

    def __getitem__(self, k):
        return {"x": self.make(self, k), "k": k}


class Stream(IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return iter(self.make())


def ramp(_, k):
    return torch.arange(4.0) * k / 3


def test_datasets_are_compared_to_their_last_item():
    assert "The same on 700 item(s)" in str(check(Items(ramp), Items(lambda _, k: torch.arange(4.0) * (k / 3)), ()))
    late = check(Items(ramp), Items(lambda _, k: ramp(_, k) * (1.001 if k == 699 else 1)), ())
    assert late.difference.path == "item[699]['x']"
    assert "length of 699" in str(check(Items(ramp), Items(ramp, 699), ()).difference)
    assert check(Items(ramp), Items(lambda *_: None), (), select=lambda item: item["k"])


def test_loaders_that_share_random_state_get_the_same_and_leave_it():
    data = Items(lambda self, _: self.rng.random(2) + torch.rand(2).numpy(), 100)
    result = check_pair(DataLoader(data, 8, shuffle=True), DataLoader(data, 8, shuffle=True), (), time_s=0.2)
    assert "The same on 13 batch(es)" in str(result)
    assert result.costs.items_per_s[0] > 0
    assert "items/s" in str(result)
    assert data.rng.random() == np.random.default_rng(0).random()
    assert check(*(BalancedSampler(np.arange(900) % 90, 2, 3, impl=impl) for impl in ("reference", "optimized")), ())


def test_workers():
    data, noise = TensorDataset(torch.arange(20)), Items(lambda *_: torch.rand(2), 8)
    result = check_pair(DataLoader(data, 4), DataLoader(data, 4, num_workers=1), (), time_s=1e-3)
    assert math.isnan(result.require().costs.peak_mb[1])
    assert "check_distribution" in str(check(DataLoader(noise, 4), DataLoader(noise, 4, num_workers=1), ()).difference)


@pytest.mark.slow
def test_streams(monkeypatch):
    def in_one_buffer():
        buffer = torch.zeros(1)
        return (buffer.fill_(k) for k in range(9))

    assert check(Stream(lambda: torch.arange(9.0)[:, None]), Stream(in_one_buffer), ())
    for n in (0, 7, 8, 10):
        assert not check(
            Stream(lambda: torch.arange(9.0)[:, None]), Stream(lambda n=n: torch.arange(n * 1.0)[:, None]), ()
        )
    assert not check(Stream(lambda: range(7)), Stream(lambda: range(8)), ())
    monkeypatch.setattr(loaders, "BUDGET_S", 0.05)
    assert "what follows" in check(Stream(count), Stream(count), ()).not_compared[0]
    with pytest.raises(InputError, match="only once"):
        check(count(), count(), ())
