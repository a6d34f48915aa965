import gzip
import shutil

import numpy as np
import pytest

from fastexp import InputError
from fastexp.datasets import TranslationDataset
from fastexp.datasets.translation import prepare
from fastexp.datasets.translation.vocabulary import PAD, load_vocabulary
from fastexp.formats.text import read_lines

GERMAN = [f"Die Tür {k} ist {'sehr ' * (k % 4)}groß." for k in range(40)]
ENGLISH = [f"Door {k} is {'very ' * (k % 3)}large." for k in range(40)]


def encoded(lines):
    return "".join(f"{line}\n" for line in lines).encode()


@pytest.fixture
def make(tmp_path):
    """A dataset from a new folder, whose files are the clean ones but for `changes`. None removes a file."""

    def make(changes=None, **options):
        folder = tmp_path / f"corpus{len(list(tmp_path.iterdir()))}"
        folder.mkdir()
        files = {"train.de": GERMAN, "train.en": ENGLISH, "valid.de": GERMAN[:5], "valid.en": ENGLISH[:5]}
        for name, content in (files | (changes or {})).items():
            if content is not None:
                (folder / name).write_bytes(content if isinstance(content, bytes) else encoded(content))
        return TranslationDataset(folder, cache_dir=tmp_path / "cache", **options)

    return make


def texts(dataset, split):
    pairs, vocabulary = dataset.open(split), load_vocabulary(dataset.info["vocabulary"])
    batch = pairs.read(*[np.arange(len(pairs))] * 2)
    return [[vocabulary.decode(row) for row in side.tolist()] for side in (batch.sources, batch.targets)]


def test_the_text_comes_back_across_blocks(make, monkeypatch):
    monkeypatch.setattr(prepare, "PAIRS_PER_BLOCK", 7)
    dataset = make()
    assert dataset.prepare().splits == {"train": 40, "val": 5}
    assert dataset.prepare().notes == ["5 pair(s) of train have a source that val has too, which flatters its scores."]
    assert texts(dataset, "train") == [GERMAN, ENGLISH]
    assert texts(make(source="en", target="de"), "train") == [ENGLISH, GERMAN]
    batch = dataset.open("val").read(np.array([3, 0, 3]), np.arange(3))
    assert batch.references == [ENGLISH[3], ENGLISH[0], ENGLISH[3]]
    assert (batch.sources != PAD).sum(1).equal(batch.source_lengths)


@pytest.mark.parametrize(
    "changes",
    [
        {"train.de": b"\xef\xbb\xbf" + encoded(GERMAN), "valid.en": b"\xef\xbb\xbf" + encoded(ENGLISH[:5])},
        {"train.de": encoded(GERMAN).replace(b"\n", b"\r\n"), "valid.en": encoded(ENGLISH[:5]).replace(b"\n", b"\r\n")},
        {"train.en": encoded(ENGLISH)[:-1]},
        {"train.en": encoded(ENGLISH).replace(b"\n", b"\r")},
        {"train.de": None, "train.de.gz": gzip.compress(encoded(GERMAN[:9])) + gzip.compress(encoded(GERMAN[9:]))},
        {"train.de": gzip.compress(b"\xef\xbb\xbf" + encoded(GERMAN))},
        {"valid.de": None, "valid.en": None, "dev.de": GERMAN[:5], "DEV.EN": ENGLISH[:5]},
        {"train.de": None, "train.de-en.de": GERMAN, "README": ["other"]},
        {"train.de": [*GERMAN, "", " "], "train.en": [*ENGLISH, "", "alone"]},
    ],
    ids=[
        "bom",
        "crlf",
        "no final newline",
        "cr",
        "gzip members",
        "gzip unnamed",
        "names",
        "fairseq names",
        "blank lines",
    ],
)
def test_files_as_people_save_them_give_the_same_data(make, changes):
    assert make(changes).prepare().fingerprint == make().prepare().fingerprint


@pytest.mark.parametrize("character", ["\r", "\u2028", "\u2029", "\x85", "\x0b", "\x0c", "\x1e", "\t"])
def test_only_lf_ends_a_line(make, character):
    dataset = make({"train.de": [f"Eins{character}zwei", *GERMAN[1:]]})
    assert [side[1:] for side in texts(dataset, "train")] == [GERMAN[1:], ENGLISH[1:]]


def test_empty_and_long_pairs_are_counted_and_evaluation_keeps_the_long(make):
    german, english = [*GERMAN, "", "\u200b", "Tür " * 50, "Tür"], [*ENGLISH, "x", "y", "z", "Door " * 50]
    files = {"train.de": german, "train.en": english, "valid.de": german[-4:], "valid.en": english[-4:]}
    for prepared in (make(files, max_length=30).prepare() for _ in ("built", "cached")):
        assert prepared.splits == {"train": 40, "val": 2}
        assert prepared.notes[1:] == [
            "train: 2 pair(s) with an empty side skipped, 2 pair(s) over dataset.max_length=30 skipped.",
            "val: 2 pair(s) with an empty side skipped, 2 pair(s) over dataset.max_length=30 translated in parts.",
        ]


def test_validation_is_held_out_where_there_is_none(make):
    dataset = make({"valid.de": None, "valid.en": None, "newstest.de": ["x"]})
    train, held_out = texts(dataset, "train")[1], dataset.open("val").read(np.arange(4), np.arange(4)).references
    assert sorted(train + held_out) == sorted(ENGLISH)
    assert "newstest.de" in dataset.prepare().notes[0]
    assert "4 training pairs are held out" in dataset.prepare().notes[1]


def test_a_store_is_found_by_content_and_settings(make):
    first = make()
    assert not first.is_prepared()
    assert not first.prepare().cached
    assert make().prepare().cached
    assert not make({"train.en": ["Door 0 is small.", *ENGLISH[1:]]}).is_prepared()
    assert not make(vocab_size=100).is_prepared()
    assert make(limit=3).prepare().splits == {"train": 3, "val": 3}
    assert sorted(path.name for path in first.path.iterdir()) == ["train.de", "train.en", "valid.de", "valid.en"]


def test_a_given_store_needs_no_raw_files(make, tmp_path):
    prepared = make(vocab_size=100).prepare()
    moved = shutil.move(prepared.store, tmp_path / "moved")
    assert TranslationDataset(store=moved).prepare().fingerprint == prepared.fingerprint
    limited = TranslationDataset(store=moved, limit=7)
    assert texts(limited, "train") == [GERMAN[:7], ENGLISH[:7]]
    assert limited.prepare().fingerprint != prepared.fingerprint
    with pytest.raises(InputError, match=r"dataset.vocab_size is 90, but the store .* was built with 100"):
        TranslationDataset(store=moved, vocab_size=90).prepare()


def test_a_file_that_changes_while_it_is_read(make):
    dataset = make()
    assert not dataset.is_prepared()
    (dataset.path / "valid.en").write_bytes(encoded(["other"] * 5))
    with pytest.raises(InputError, match=r"valid.en changed"):
        dataset.prepare()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train.en": ENGLISH[:-1]}, r"train.de has 40 lines, but .*train.en has 39"),
        ({"valid.de": GERMAN[:6]}, r"valid.de has 6 lines, but .*valid.en has 5"),
        ({"train.de": b"gut\n" + "ä Tür\n".encode()[:4] + b"\xfcr\n"}, r"train.de, line 2, column 4: .*0xfc.*UTF-8"),
        ({"train.de": encoded(GERMAN).decode().encode("utf-16")}, r"train.de, line 1, .*UTF-16"),
        ({"train.en": encoded(ENGLISH).decode().encode("utf-16-le")}, r"train.en, line 1, column 2: a NUL"),
        (
            {"train.de": gzip.compress(encoded(GERMAN))[:-9]},
            r"train.de, at or after line \d+: the compressed data is cut short",
        ),
        ({"train.de": b"a" * (1 << 20) + b"b\n"}, r"train.de, line 1: longer than the limit"),
        ({"train.de": b"", "train.en": b""}, "no pair of sentences"),
        ({"train.de": ["\u200b"], "train.en": ["\u200b"]}, "no pair of sentences"),
        ({"valid.de": b"", "valid.en": b""}, r"valid.en: no usable pair"),
        ({"train.en": None}, r"has no train.en; it holds train.de, valid.de, valid.en"),
        ({"test.en": ["x"]}, r"has no test.de"),
        ({"train.de.gz": b""}, r"several files for train.de"),
    ],
)
def test_bad_files_are_named_and_leave_no_store(make, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        make(changes).prepare()
    assert not [path for path in tmp_path.glob("cache/stores/*") if path.is_dir()]


def test_multi30k_is_read_whole(shared, tmp_path):
    folder = shared / "data/translation/multi30k"
    dataset = TranslationDataset(folder, cache_dir=tmp_path)
    assert dataset.prepare().splits == {"train": 29_000, "val": 1014, "test": 1000}
    assert texts(dataset, "train")[1] == [" ".join(line.split()) for line in read_lines(folder / "train.en")]
