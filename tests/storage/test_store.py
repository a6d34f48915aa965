import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import zarr

from fastexp import InputError
from fastexp.storage import writer
from fastexp.storage.cache import create_once
from fastexp.storage.reader import BlockCache
from fastexp.storage.store import Store
from fastexp.storage.writer import StoreWriter

ROWS = np.arange(103 * 3, dtype=np.int32).reshape(103, 3)


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(writer, "CHUNK_BYTES", 10 * 3 * 4)
    monkeypatch.setattr("fastexp.storage.reader.MAX_OPEN_FILES", 2)


def fill(folder, pieces=7):
    store = StoreWriter(folder)
    rows = store.array("split/rows", np.int32, (3,))
    for piece in np.array_split(ROWS, pieces):
        rows.append(piece)
    store.put("zeros", np.zeros(100, np.float32))
    store.put("nothing", np.zeros((0, 2), np.uint8))
    store.flush()
    store.describe()


@pytest.fixture
def path(tmp_path):
    assert create_once(tmp_path / "store", fill)
    return tmp_path / "store"


@pytest.mark.filterwarnings("error")
def test_plain_zarr_opens_it(path):
    group = zarr.open_group(path, mode="r")
    assert sorted(group) == ["nothing", "split", "zeros"]
    np.testing.assert_array_equal(group["split/rows"][:], ROWS)
    assert group["nothing"].shape == Store(path)["nothing"].read().shape == (0, 2)


def test_ranges_cross_chunks(path):
    rows = pickle.loads(pickle.dumps(Store(path)["split/rows"]))
    starts, stops = np.sort(np.random.default_rng(0).integers(0, 104, (2, 50)), axis=0)
    expected = np.concatenate([ROWS[start:stop] for start, stop in zip(starts, stops, strict=True)])
    np.testing.assert_array_equal(rows.read_ranges(starts, stops), expected)
    with pytest.raises(IndexError):
        rows.read(100, 104)


def test_the_fingerprint_follows_the_content_alone(path, tmp_path):
    create_once(tmp_path / "other", lambda folder: fill(folder, pieces=2))
    assert Store(path).manifest["fingerprint"] == Store(tmp_path / "other").manifest["fingerprint"]


def test_a_lossy_cast_is_refused(tmp_path):
    with pytest.raises(TypeError):
        StoreWriter(tmp_path).array("ids", np.uint16).append(np.array([70_000]))


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("split/rows/c.4.0", None, "split/rows/c.4.0 is missing"),
        ("zeros/c.1", None, "zeros/c.1 is missing"),
        ("zeros/zarr.json", None, "zeros/zarr.json is missing"),
        ("split/rows/c.0.0", b"short", "has 5 bytes instead of 120"),
        ("split/rows/c.0.0", bytes(120), "has changed"),
        ("zarr.json", None, "not a whole store"),
        ("zarr.json", b"{", "is damaged"),
        ("zarr.json", b"{}", "not written by fastexp"),
        ("zarr.json", b'{"attributes": {"fastexp": {"format": 2}}}', "format 2"),
    ],
)
def test_damage_is_refused(path, file, content, message):
    (path / file).unlink()
    if content is not None:
        (path / file).write_bytes(content)
    with pytest.raises(InputError, match=message):
        Store(path)


def test_a_failed_or_killed_build_leaves_no_store(tmp_path):
    def fail(folder):
        fill(folder)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        create_once(tmp_path / "store", fail)
    assert not [path for path in tmp_path.iterdir() if path.is_dir()]
    (tmp_path / ".store.partial" / "left by a kill").mkdir(parents=True)
    create_once(tmp_path / "store", fill)
    assert not (tmp_path / "store" / "left by a kill").exists()


def test_jobs_that_want_the_same_store_build_it_once(tmp_path):
    together = threading.Barrier(4)

    def job(_):
        together.wait()
        built = create_once(tmp_path / "store", lambda folder: (time.sleep(0.2), fill(folder)))
        return built, len(Store(tmp_path / "store")["split/rows"])

    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(job, range(4))) == [(False, 103)] * 3 + [(True, 103)]


@pytest.mark.parametrize("spread", [3, 20, 95])
def test_the_block_cache_gives_the_rows_asked_for(path, spread):
    cache = pickle.loads(pickle.dumps(BlockCache([Store(path)["split/rows"]], 5, 100, block_size=6, capacity=5)))
    generator = np.random.default_rng(0)
    for _ in range(100):
        indices = (generator.integers(95) + generator.integers(spread, size=generator.integers(1, 12))) % 95
        np.testing.assert_array_equal(cache.take(indices)[0], ROWS[5 + indices])


def test_a_window_of_blocks_is_read_once_and_whole(path, monkeypatch):
    rows, reads = Store(path)["split/rows"], []
    read = rows.read_ranges
    monkeypatch.setattr(
        rows, "read_ranges", lambda starts, stops: reads.append((*starts, *stops)) or read(starts, stops)
    )
    cache = BlockCache([rows], 0, 103, block_size=10, capacity=2)
    for indices in ([90, 1, 2, 91, 3, 92], [99, 0], [5, 95]):
        cache.take(np.array(indices))
    assert reads == [(0, 10), (90, 100)]
