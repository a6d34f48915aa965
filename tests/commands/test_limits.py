"""At the limits of fastexp or of the machine, a command says what has run out."""

import errno
import gzip
import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest

from fastexp import InputError
from fastexp.datasets import ClipsDataset
from fastexp.formats import tables
from fastexp.runs.folder import RunFolder
from fastexp.storage.writer import StoreWriter


@pytest.mark.parametrize(("limit", "value"), [("MAX_TABLE_BYTES", 20 << 20), ("MAX_TABLE_LINES", 20_000)])
def test_a_table_that_inflates_past_its_limit(tmp_path, monkeypatch, limit, value):
    monkeypatch.setattr(tables, limit, value)
    (path := tmp_path / "clips.csv").write_bytes(gzip.compress((b"a" * 1000 + b",b\n") * 25_000, 1))
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=r"clips\.csv is larger than the limit"):
            tables.open_table(path, len).check_size()
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_a_reader_that_leaves_early_does_not_fail_the_run(cli):
    line = [sys.executable, "-m", "fastexp.train", "-m", "dataset=criteo", "trainer.max_steps=2", "hydra.sweep.dir=out"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        process.stdout.readline()
        process.stdout.close()
    assert (process.returncode, RunFolder(Path("out/0")).read_result()["status"]) == (0, "finished")


@pytest.mark.parametrize("where", ["cache", "run"])
def test_a_full_disk_is_named_by_path(cli, monkeypatch, where):
    def full(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(*((StoreWriter, "describe") if where == "cache" else (os, "fsync")), full)
    cli.criteo("cache_dir=cache", "trainer.max_steps=1").refused(f"{cli.folder}/{where}", "No space left on device")


def test_a_lack_of_memory_is_said_plainly(cli, monkeypatch):
    def too_large(*arguments):
        raise MemoryError

    monkeypatch.setattr(ClipsDataset, "find_files", too_large)
    cli.clips().refused("There is not enough memory")
