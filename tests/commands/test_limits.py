"""Input past a stated limit is refused by name, without being held."""

import gzip
import tracemalloc

import pytest

from fastexp import InputError
from fastexp.formats import tables


@pytest.mark.parametrize(("limit", "value"), [("MAX_TABLE_BYTES", 20 << 20), ("MAX_TABLE_LINES", 20_000)])
def test_a_table_that_inflates_past_its_limit(tmp_path, monkeypatch, limit, value):
    monkeypatch.setattr(tables, limit, value)
    (path := tmp_path / "clips.csv").write_bytes(gzip.compress((b"a" * 1000 + b",b\n") * 25_000, 1))
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=r"clips\.csv is larger than the limit for a table"):
            tables.read_table(path)
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()
