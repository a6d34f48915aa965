"""Flipped bits in kept work give the clean result, and in a manifest a message."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
from click_logs import as_text, random_rows

from fastexp import InputError
from fastexp.datasets import ClipsDataset, CriteoDataset, SeldDataset
from fastexp.storage import store as stores
from fastexp.storage.pieces import Pieces
from fastexp.storage.store import Store


def flip(file, generator):
    content = bytearray(file.read_bytes())
    digits = [k for k, byte in enumerate(content) if chr(byte).isalnum()]  # Flips that leave JSON readable.
    is_text = file.suffix == ".json" and generator.random() < 0.7
    content[generator.choice(digits) if is_text else generator.integers(len(content))] ^= 1 << generator.integers(
        1 if is_text else 8
    )
    file.write_bytes(content)


def prepared(dataset, **options):
    def finish():
        shutil.rmtree("cache/stores", ignore_errors=True)
        return dataset("raw", cache_dir="cache", threads=1, **options).prepare().fingerprint

    return finish


def sound(path, seed, *shape):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, np.random.default_rng(seed).normal(0, 0.1, shape), 24_000)


def clips(cli):
    for k in range(10):
        sound(f"raw/{k % 2}/{k}.wav", k, 2400 + 500 * k)
    return prepared(ClipsDataset), "cache/unfinished"


def seld(cli):
    for k in range(2):
        sound(f"raw/take{k}.wav", k, 24_000, 4)
        Path(f"raw/take{k}.csv").write_text("1,0,0,30,10\n")
    return prepared(SeldDataset, window_s=1.0, hop_s=1.0), "cache/unfinished"


def clicks(cli):
    Path("raw").mkdir()
    for k in range(2):
        Path(f"raw/day_{k}").write_bytes(as_text(random_rows(30, k)))
    return prepared(CriteoDataset), "cache/parsed"


def distil(cli):
    teacher = cli.nat("dataset.limit=10").succeeded().folder

    def finish():
        cli.run("distil", teacher, "--output", "taught.txt").succeeded()
        return Path("taught.txt").read_text()

    return finish, ".taught.txt.partial"


@pytest.mark.parametrize("kind", [clips, seld, clicks, distil])
@pytest.mark.slow
def test_a_flipped_bit_in_any_piece_gives_the_clean_result(cli, monkeypatch, kind):
    finish, folder = kind(cli)
    made, make = [], Pieces.make

    def make_and_copy(self, *arguments):
        made.append(make(self, *arguments))
        if not Path("whole").exists():
            shutil.copytree(folder, "kept", dirs_exist_ok=True)
        return made[-1]

    monkeypatch.setattr(Pieces, "make", make_and_copy)
    clean, generator = finish(), np.random.default_rng(0)
    Path("kept").rename("whole")
    names = sorted(
        file.relative_to("whole") for file in Path("whole").rglob("*") if file.is_file() and file.stat().st_size
    )
    receipts = [name for name in names if name.suffix == ".json"]
    for name in [None, *names, *generator.choice(receipts, 20)]:
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree("whole", folder)
        made.clear()
        if name:
            flip(Path(folder, name), generator)
        assert finish() == clean
        assert len(made) <= bool(name)  # The other pieces are reused.


def test_a_flipped_bit_in_a_manifest_is_harmless_or_named(cli):
    finish, _ = clicks(cli)
    finish()
    (store,), generator = Path("cache/stores").glob("*.zarr"), np.random.default_rng(0)
    whole, expected, n_named = (store / "zarr.json").read_bytes(), Store(store).manifest, 0
    for _ in range(150):
        (store / "zarr.json").write_bytes(whole)
        flip(store / "zarr.json", generator)
        cli.run("stores", "--cache-dir", "cache").succeeded()
        try:
            assert [*Store(store).manifest.values()] == [*expected.values()]
        except InputError as error:
            n_named += store.name in str(error)
    assert n_named > 100


def test_a_large_store_counts_as_verified_only_once_it_was_read_and_flushed(cli, monkeypatch):
    monkeypatch.setattr(stores, "VERIFY_CONTENT_UP_TO_BYTES", 0)
    clicks(cli)[0]()
    assert not Path("cache", stores.RECEIPTS).exists()
    flushed = []
    monkeypatch.setattr("os.fsync", flushed.append)
    opened = Store(next(Path("cache/stores").glob("*.zarr")), Path("cache"))
    assert (len(flushed), len([*Path("cache", stores.RECEIPTS).iterdir()])) == (len(opened._files()), 1)
