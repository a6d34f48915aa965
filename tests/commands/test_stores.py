import gc
import json
import shutil
from pathlib import Path

from filelock import FileLock

from fastexp.datasets import CriteoDataset
from fastexp.storage import store as store_module
from fastexp.storage.cache import lock_of, partial_of
from fastexp.support.files import digest_file


def test_stores_are_listed_with_their_sizes_and_removed_by_name(cli):
    first, second = (
        Path(run("cache_dir=cache", command="prepare").succeeded().out.strip()) for run in (cli.nat, cli.criteo)
    )
    listed = cli.run("stores", "--cache-dir", "cache").succeeded().out
    (line,) = (line for line in listed.splitlines() if line.startswith("translation-"))
    size = sum(file.stat().st_size for file in first.rglob("*") if file.is_file())
    assert f"{size / 1000:,.1f} kB" in line
    assert "100 train, 100 val, 100 test; from demo data" in line
    assert all(f"\n{name}" in listed for name in ("criteo-optimized-", "parsed", "demo"))

    cli.run("stores", "--cache-dir", "cache", "--remove", line.split()[0], "nonsense").refused("nonsense is not in")
    assert first.exists()
    cli.run("stores", "--cache-dir", "cache", "--remove", line.split()[0]).succeeded()
    assert (first.exists(), second.exists()) == (False, True)
    cli.run("stores", "--cache-dir", "cache", "--remove", second).succeeded()
    assert not second.exists()
    assert not cli.nat("cache_dir=cache").succeeded().result()["prepare"]["cached"]


def test_stores_of_the_same_files_are_told_apart_by_their_settings(cli):
    for size in (120, 130):
        cli.nat("cache_dir=cache", f"dataset.vocab_size={size}", command="prepare").succeeded()
    listed = cli.run("stores", "--cache-dir", "cache").succeeded().out
    assert all(f"from demo data; vocab_size={size}" in listed for size in (120, 130))


def test_all_spares_other_files_and_what_is_being_made(cli):
    store = Path(cli.nat("cache_dir=cache", command="prepare").succeeded().out.strip())
    others = [Path("cache", name) for name in ("notes.txt", "stores/mine.zarr/a", "demo/mine/a", "parsed/mine.rows")]
    for file in others:
        file.parent.mkdir(exist_ok=True)
        file.write_text("mine")
    store.rename(partial_of(store))
    assert "unfinished" in cli.run("stores", "--cache-dir", "cache").succeeded().out
    with FileLock(lock_of(store)):
        cli.run("stores", "--cache-dir", "cache", "--remove", "all").refused("being made by a running job")
    cli.run("stores", "--cache-dir", "cache", "--remove", "all").succeeded()
    assert cli.run("stores", "--cache-dir", "cache").out.startswith("0 bytes in")
    assert not partial_of(store).exists()
    assert all(file.exists() for file in others)
    cli.run("stores", "--cache-dir", "absent").refused("absent is not a folder")


def test_a_store_that_cannot_be_opened_is_still_listed(cli):
    metadata = Path(cli.nat("cache_dir=cache", command="prepare").succeeded().out.strip(), "zarr.json")
    content = json.loads(metadata.read_text())
    content["attributes"]["fastexp"]["format"] = 99
    metadata.write_text(json.dumps(content))
    assert "It has format 99" in cli.run("stores", "--cache-dir", "cache").succeeded().out


def zero_a_chunk(store):
    chunk = min(store.rglob("c.0*"))
    chunk.write_bytes(bytes(chunk.stat().st_size))
    return chunk


def test_verify_names_each_damaged_store(cli):
    whole, damaged = (
        Path(run("cache_dir=cache", command="prepare").succeeded().out.strip()) for run in (cli.nat, cli.criteo)
    )
    assert "2 store(s) verified" in cli.run("stores", "--cache-dir", "cache", "--verify").succeeded().out
    chunk = zero_a_chunk(damaged)
    verified = cli.run("stores", "--cache-dir", "cache", "--verify").refused(str(chunk.relative_to(damaged)), "1 of 2")
    assert f"Whole: {whole}" in verified.out
    cli.run("stores", "--verify", whole).succeeded()


def test_a_large_store_is_verified_when_it_is_new_to_the_cache_or_was_written_to(cli, monkeypatch):
    monkeypatch.setattr(store_module, "VERIFY_CONTENT_UP_TO_BYTES", 0)
    hashed = []
    monkeypatch.setattr(store_module, "digest_file", lambda file: hashed.append(file) or digest_file(file))
    built = Path(cli.criteo("cache_dir=cache", command="prepare").succeeded().out.strip())
    for is_new in (True, False):
        cli.criteo("cache_dir=cache", "trainer.max_steps=1").succeeded()
        assert bool(hashed) == is_new
        hashed.clear()

    copy = Path(shutil.copytree(built, "copy.zarr"))
    given = ("cache_dir=cache", "dataset.store=copy.zarr", "trainer.max_steps=1")
    cli.criteo(*given).succeeded()
    assert hashed
    hashed.clear()
    cli.criteo(*given).succeeded()
    assert not hashed
    zero_a_chunk(copy)
    cli.criteo(*given).refused("has changed since it was written")


def test_a_store_in_use_is_spared(cli):
    other = Path(cli.nat("cache_dir=cache", command="prepare").succeeded().out.strip())
    dataset = CriteoDataset(cache_dir="cache")
    store = Path(dataset.prepare().store)
    remove = ("stores", "--cache-dir", "cache", "--remove", "all")
    cli.run(*remove, fresh=True).refused("Spared, as in use", "criteo-optimized")
    assert (store.exists(), other.exists()) == (True, False)
    del dataset
    gc.collect()
    cli.run(*remove, fresh=True).succeeded()
    assert not store.exists()
