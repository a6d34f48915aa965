"""Every file of a folder, and every row and column of a table, is used, counted or named."""

import re
import tarfile
import zipfile

import numpy as np
import pytest
import soundfile
from click_logs import as_text, random_rows
from xopen import xopen

from fastexp import InputError
from fastexp.datasets import ClipsDataset, CriteoDataset, SeldDataset, TranslationDataset

LEFTOVERS = ("{}.bak", "{}~", "{}.crdownload", "{}.part", "{}.orig", "{}.tmp", "#{}#")
STRANGERS = ("song.m4a", "notes.docx", "labels.json", "more.zip", "extra/deep.bin")
WORDS = ["ein", "Haus", '"so', 'ja"', '"', "a,b", "=1", "x;y", "naïve", "#N/A", "'t"]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    with xopen(path, "wb") as file:
        file.write(content)
    return path


def write_sound(path, seed, seconds=0.1, channels=1):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, np.random.default_rng(seed).normal(0, 0.1, (int(24_000 * seconds), channels)), 24_000)
    return path


def clips(root, ending=""):
    files = [write_sound(root / label / f"{k}.wav", k) for label in "ab" for k in range(5)]
    return ClipsDataset, {}, files


def criteo(root, ending=""):
    return CriteoDataset, {}, [write(root / f"day_{k}{ending}", as_text(random_rows(20, k))) for k in range(3)]


def translation(root, ending=""):
    names = [f"{split}.{language}" for split in ("train", "valid") for language in ("de", "en")]
    texts = {name: "".join(f"{name} says {k} words\n" for k in range(12)).encode() for name in names}
    files = [write(root / f"{name}{ending}", text) for name, text in texts.items()]
    return TranslationDataset, {"source": "de", "target": "en", "vocab_size": 40}, files


def seld(root, ending=""):
    sounds = [write_sound(root / f"take{k}.wav", k, 1, 4) for k in range(3)]
    labels = [write(root / f"take{k}.csv{ending}", b"1,0,0,30,10\n") for k in range(3)]
    return SeldDataset, {"window_s": 1.0, "hop_s": 1.0}, sounds + labels


KINDS = [clips, criteo, translation, seld]


def is_reported(name, notes):
    """By its own name or its folder's, or among the rest of a list."""
    return any(name in note or f"{name.partition('/')[0]}/" in note for note in notes)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(4))
def test_what_else_lies_in_a_folder_is_named_and_changes_nothing(tmp_path, kind, seed):
    generator = np.random.default_rng(seed)
    dataset, options, files = kind(root := tmp_path / "raw")
    clean = dataset(root, cache_dir=tmp_path / "cache", **options).prepare()
    assert not any("Left out" in note for note in clean.notes)

    added = [write(root / name, b"\0 no data") for name in generator.choice(STRANGERS, 2, replace=False)]
    for pattern in generator.choice(LEFTOVERS, 3, replace=False):
        original = files[generator.integers(len(files))]
        added.append(original.with_name(pattern.format(original.name)))
        added[-1].write_bytes(original.read_bytes())
    messy = dataset(root, cache_dir=tmp_path / "cache", **options).prepare()
    assert messy.fingerprint == clean.fingerprint
    assert [file for file in added if not is_reported(file.relative_to(root).as_posix(), messy.notes)] == []


@pytest.mark.parametrize("seed", range(12))
def test_each_row_of_a_table_of_clips_is_a_clip_and_each_other_column_is_named(tmp_path, seed):
    generator = np.random.default_rng(seed)
    others = list(generator.choice(["sentence", "Speaker age", "gender", "votes", "notes"], 2, replace=False))
    header, n_rows = list(generator.permutation(["path", "label", *others])), generator.integers(10, 30)
    for k in range(n_rows):
        write_sound(tmp_path / f"{k}.wav", k)
    rows = [
        {"path": f"{k}.wav", "label": "xy"[k % 2]} | {name: " ".join(generator.choice(WORDS, 3)) for name in others}
        for k in range(n_rows)
    ]
    lines = ["\t".join(header), *("\t".join(row[name] for name in header) for row in rows)]
    table = write(tmp_path / "clips.tsv", generator.choice(["\n", "\r\n"]).join(lines).encode())
    prepared = ClipsDataset(table, cache_dir=tmp_path / "cache").prepare()
    assert sum(prepared.splits.values()) == n_rows
    assert all(any(name in note for note in prepared.notes) for name in others)


@pytest.mark.parametrize("seed", range(6))
def test_each_row_of_a_table_of_sentences_is_a_pair_and_each_other_column_is_named(tmp_path, seed):
    generator = np.random.default_rng(seed)
    header, n_rows = list(generator.permutation(["de", "en", "score"])), generator.integers(20, 40)
    lines = ["\t".join(" ".join([*generator.choice(WORDS, 3), f"w{k}"]) for _ in header) for k in range(n_rows)]
    table = write(tmp_path / "pairs.tsv", "\n".join(["\t".join(header), *lines]).encode())
    prepared = TranslationDataset(table, source="de", target="en", vocab_size=60, cache_dir=tmp_path).prepare()
    assert sum(prepared.splits.values()) == n_rows
    assert any("not used: score" in note for note in prepared.notes)


@pytest.mark.parametrize("kind", [criteo, translation, seld])
def test_each_compression_gives_the_plain_files_data(tmp_path, kind):
    fingerprints = set()
    for ending in ("", ".gz", ".bz2", ".xz", ".zst"):
        dataset, options, _ = kind(root := tmp_path / f"raw{ending}", ending)
        fingerprints.add(dataset(root, cache_dir=tmp_path / "cache", **options).prepare().fingerprint)
    assert len(fingerprints) == 1


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["data.zip", "data.tar.gz"])
@pytest.mark.parametrize("is_given", [True, False])
def test_an_archive_is_named_as_one(tmp_path, kind, name, is_given):
    dataset, options, files = kind(tmp_path / "raw")
    (archive := tmp_path / "download" / name).parent.mkdir()
    with zipfile.ZipFile(archive, "w") if name.endswith("zip") else tarfile.open(archive, "w:gz") as packed:
        for file in files:
            getattr(packed, "write", getattr(packed, "add", None))(file, file.relative_to(tmp_path))
    with pytest.raises(InputError, match=re.escape(name)) as refusal:
        dataset(archive if is_given else archive.parent, cache_dir=tmp_path / "cache", **options).prepare()
    assert "unpack" in str(refusal.value).lower()


@pytest.mark.parametrize("impl", ["reference", "optimized"])
def test_skipping_is_advised_only_where_it_can_work(tmp_path, impl):
    rows = random_rows(40)
    for n_bad, is_advised in [(1, True), (40, False)]:
        lines = as_text(rows).splitlines(keepends=True)
        log = write(tmp_path / f"day_{n_bad}", b"".join([b"7" + line[1:] for line in lines[:n_bad]] + lines[n_bad:]))
        with pytest.raises(InputError) as refusal:
            CriteoDataset(log, impl=impl, cache_dir=tmp_path / "cache").prepare()
        assert ("skip_bad_rows" in str(refusal.value)) == is_advised
