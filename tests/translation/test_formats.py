"""One corpus in every format."""

import csv
import gzip
import io
import json
import struct
from itertools import count

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import sentencepiece

from fastexp import InputError
from fastexp.datasets import TranslationDataset
from fastexp.datasets.translation.vocabulary import UNKNOWN, load_vocabulary

PAIRS = [(f"Die Tür {k} ist {'sehr ' * (k % 4)}groß.", f"Door {k}, it's {'very ' * (k % 3)}large.") for k in range(40)]
PAIRS[3:6] = ('"Ja"', '"Yes"'), ('Er sagt "nein', 'He says "no"; twice'), ("NA", "null")
GERMAN, ENGLISH = map(list, zip(*PAIRS, strict=True))


def lines(rows, end="\n"):
    return "".join((row if isinstance(row, str) else "\t".join(map(str, row))) + end for row in rows).encode()


def spreadsheet(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue().encode("utf-8-sig")


def json_lines(records):
    return lines(map(json.dumps, records))


def parquet(records):
    pq.write_table(pa.Table.from_pylist(list(records)), file := io.BytesIO(), row_group_size=7)
    return file.getvalue()


def data_bin(split, language, sentences, dictionary, code=8, dtype="<u2"):
    ids = [
        [dictionary.index(p) + 4 if p in dictionary else 3 for p in sentence.split()] + [2] for sentence in sentences
    ]
    sizes = np.array(list(map(len, ids)), "<i4")
    starts = ((sizes.cumsum() - sizes) * np.dtype(dtype).itemsize).astype("<i8")
    return {
        f"dict.{language}.txt": lines(f"{piece} 7" for piece in dictionary),
        f"{split}.de-en.{language}.bin": np.concatenate(ids).astype(dtype).tobytes(),
        f"{split}.de-en.{language}.idx": b"MMIDIDX\0\0"
        + struct.pack("<QBQ", 1, code, len(ids))
        + sizes.tobytes()
        + starts.tobytes(),
    }


def cut(sentence, style):
    words = [[word[k : k + 3] for k in range(0, len(word), 3)] for word in sentence.split()]
    return " ".join("@@ ".join(word) if style == "subword_nmt" else "▁" + " ".join(word) for word in words)


def aligned(split="train", german=GERMAN, english=ENGLISH):
    return {f"{split}.de": lines(german), f"{split}.en": lines(english)}


FLAT = [{"id": k, "en": en, "de": de} for k, (de, en) in enumerate(PAIRS)]
NESTED = [{"id": k, "translation": {"en": en, "de": de}} for k, (de, en) in enumerate(PAIRS)]


@pytest.fixture
def write(tmp_path):
    def write(files):
        (folder := tmp_path / f"corpus{next(numbers)}").mkdir()
        for name, content in files.items():
            (folder / name).write_bytes(content)
        return folder

    numbers = count()
    return write


@pytest.fixture
def make(write, tmp_path):
    return lambda files, within="", **options: TranslationDataset(write(files) / within, cache_dir=tmp_path, **options)


def whole(dataset, split):
    pairs, vocabulary = dataset.open(split), load_vocabulary(dataset.info["vocabulary"])
    batch = pairs.read(*[np.arange(len(pairs))] * 2)
    sides = ([vocabulary.decode(row) for row in side.tolist()] for side in (batch.sources, batch.targets))
    return list(zip(*sides, strict=True)), batch


TALK = ["<url>http://example.org</url>", "<talkid>1</talkid>", "<title>A talk</title>"]
SAME = {
    "tsv": ({"train.tsv": lines(PAIRS)}, {}),
    "tsv, CR alone": ({"train.tsv": lines(PAIRS, "\r")}, {}),
    "csv, CR alone": ({"train.csv": lines([("de", "en"), *PAIRS], "\r")}, {}),
    "tsv, header": (
        {"TRAIN.TSV": lines(["My corpus", "", ("n", "EN", "De"), *((0, b, a) for a, b in PAIRS), "\t\t"], "\r\n")},
        {},
    ),
    "tsv, named order": ({"train.en-de.tsv.gz": gzip.compress(lines(pair[::-1] for pair in PAIRS))}, {}),
    "tsv, quoted": ({"train.tsv": spreadsheet([("source", "target"), *PAIRS], delimiter="\t")}, {}),
    "tsv, quoted tab": (
        {"train.tsv": spreadsheet([(a.replace(" ", "\t", 1), b) for a, b in PAIRS], delimiter="\t")},
        {},
    ),
    "Tatoeba": ({"deu.txt": lines((b, a, "CC-BY") for a, b in PAIRS)}, {"within": "deu.txt", "columns": [1, 0]}),
    "csv": ({"train.csv": spreadsheet([("de", "en"), *PAIRS])}, {}),
    "csv, own names": ({"train.csv": spreadsheet([("A b", "C"), *PAIRS], delimiter=";")}, {"columns": ["A b", "C"]}),
    "jsonl": ({"train.jsonl": b"\xef\xbb\xbf" + json_lines(FLAT) + b"\n"}, {}),
    "jsonl, nested": ({"all.json.gz": gzip.compress(json_lines(NESTED))}, {"within": "all.json.gz"}),
    "OPUS-100": ({"opus.de-en-train.de": lines(GERMAN), "opus.de-en-train.en": lines(ENGLISH)}, {}),
    "Europarl": (aligned("europarl-v7.de-en"), {}),
    "a blind test": (aligned() | {"test.de": lines(GERMAN[:3])}, {}),
    "IWSLT": (
        aligned("train.tags.de-en", *([*TALK, *x[:9], *TALK, *x[9:]] for x in (GERMAN, ENGLISH))) | {"train.en": b"x"},
        {},
    ),
    "languages in each row": (
        {"train.tsv": lines(("deu", "eng", *pair) for pair in PAIRS)},
        {"columns": [2, 3], "source": "deu", "target": "eng"},
    ),
    "pandas without names": ({"train.csv": spreadsheet([("", 0, 1), *((k, *x) for k, x in enumerate(PAIRS))])}, {}),
    "jsonl, null": ({"train.jsonl": json_lines([{"de": None, "en": "x"}, *FLAT])}, {}),
    "parquet": ({"train.parquet": parquet(FLAT)}, {}),
    "parquet, nested": (
        {f"train-0000{k}-of-00002.parquet": parquet([*NESTED[20 * k :][:20], {"translation": None}]) for k in (0, 1)},
        {},
    ),
}


@pytest.mark.parametrize(("files", "options"), SAME.values(), ids=SAME)
def test_each_format_gives_the_same_tokens(make, files, options):
    assert make(files, **options).prepare().fingerprint == make(aligned()).prepare().fingerprint


def test_iwslts_xml_files_validate_and_test(make):
    def xml(name, pairs):
        return {
            f"IWSLT14.{name}.de-en.{language}.xml": lines(
                ["<doc>", *(f'<seg id="1"> {x} </seg>' for x in side), "</doc>"]
            )
            for language, side in zip(["de", "en"], zip(*pairs, strict=True), strict=True)
        }

    files = (
        xml("TED.dev2010", [("A &amp; B", "C & D")]) | xml("TED.tst2010", PAIRS[:2]) | xml("TEDX.tst2013", PAIRS[2:3])
    )
    dataset = make(aligned("train.tags.de-en") | files)
    assert [whole(dataset, split)[1].references for split in ("val", "test")] == [["C & D"], ENGLISH[:3]]
    assert "3 pair(s) of train have a source that test has too" in " ".join(dataset.prepare().notes)


BINARY = data_bin("train", "de", ["a b", "b"], ["a", "b"]) | data_bin("train", "en", ["c", "c c"], ["c"])
BAD = [
    ({"train.tsv": lines([*PAIRS, ("a", "b", "c")])}, "train.tsv, line 41: it has 3 fields instead of 2"),
    ({"train.tsv": lines([*PAIRS, "alone"])}, "line 41: it has 1 fields"),
    ({"train.tsv": lines(GERMAN)}, "must have two columns"),
    ({"train.tsv": lines([("ja", "yes, sir")] * 9)}, "too few different sentences"),
    ({"train.tsv": lines(("deu", "eng", *pair) for pair in PAIRS)}, r"dataset.columns=\[2,3\]"),
    (aligned() | aligned("valid"), "the same data, in two splits"),
    (aligned("train.tok") | aligned("train.bpe"), "several files for train"),
    (aligned("europarl") | aligned("news"), "several corpora"),
    ({"train.tsv": lines(f"Door {k}; it is large." for k in range(9))}, "must have two columns"),
    ({"train.csv": lines(["en", *(f"Door {k}; it is large." for k in range(9))])}, "must have de and en"),
    ({"train.xlsx": b"PK"}, "workbook"),
    ({"train.tsv": lines([("German", "English"), *PAIRS])}, "must have de and en, once each, but has: German, English"),
    ({"train.tsv": lines([("de", "fr"), *PAIRS])}, "but has: de, fr"),
    ({"train.tsv": lines((k, *pair) for k, pair in enumerate(PAIRS))}, "dataset.columns"),
    ({"train.csv": b'de,en\na,"b\n'}, "line 2: its quotes"),
    ({"train.jsonl": json_lines(FLAT) + b'{"de": "a",'}, "line 41: not a JSON object"),
    ({"train.jsonl": json_lines([{"de": "a", "en": ["b"]}])}, "line 1: en must be valid text or a number"),
    ({"train.jsonl": json_lines([{"de": "a", "en": "\ud800"}])}, "line 1: en must be valid text"),
    ({"train.json": json.dumps(FLAT).encode()}, "line 1: not a JSON object"),
    ({"train.jsonl": b"[" * 100_000}, "line 1: not a JSON"),
    ({"train.parquet": parquet(FLAT)[:-9]}, "train.parquet: .* damaged"),
    ({"train.parquet": parquet([{"translation": {"de": "a", "fr": "b"}}])}, "translation.de, translation.fr"),
    ({"train.parquet": parquet([{"de": "a", "en": [1]}])}, "en must hold UTF-8 text"),
    ({"train-00001-of-00002.parquet": parquet(FLAT)}, "only 1 of the 2 parts"),
    ({"train.tsv": b"", "train.jsonl": b""}, "several tables"),
    (aligned(german=[cut(line, "subword_nmt") for line in GERMAN]), "segmented in several ways"),
    (BINARY | {"dict.en.txt": b""}, r"en.bin, sentence 1: the id 4 is not among the 4"),
    (BINARY | {"dict.en.txt": b"c\n"}, "dict.en.txt, line 1"),
    (BINARY | {"train.de-en.en.bin": b"\4\0"}, "does not match its index"),
    (BINARY | {"train.de-en.en.idx": BINARY["train.de-en.en.idx"][:-1]}, "cut short"),
    (BINARY | {"train.de-en.en.idx": b"TNTIDX\0\0"}, "not a fairseq index"),
    (BINARY | data_bin("train", "en", ["c"], ["c"]), "has 2 lines, but .* has 1"),
    ({name: content for name, content in BINARY.items() if name != "dict.de.txt"}, "has no dict.de.txt"),
]


@pytest.mark.parametrize(("files", "message"), BAD, ids=[message for _, message in BAD])
def test_bad_files_are_named(make, files, message):
    with pytest.raises(InputError, match=message):
        make(files).prepare()


@pytest.mark.parametrize("style", ["subword_nmt", "sentencepiece"])
def test_segmented_text_keeps_its_pieces_and_equals_fairseqs_binaries_of_it(make, style):
    german, english = ([cut(line, style) for line in side] for side in (GERMAN, ENGLISH))
    dataset = make(
        aligned("train", german, english) | aligned("valid", [f"{german[0]} new"], english[:1]), vocab_size=8
    )
    pairs, batch = whole(dataset, "train")
    assert pairs == PAIRS
    assert batch.target_lengths.tolist() == [len(line.split()) for line in english]
    _, batch = whole(dataset, "val")
    assert (batch.references, batch.sources[0, -1]) == (ENGLISH[:1], UNKNOWN)

    files = {}
    for language, side, valid in [("de", german, f"{german[0]} new"), ("en", english, english[0])]:
        dictionary = list(dict.fromkeys(" ".join(side).split()))
        files |= data_bin("train", language, side, dictionary) | data_bin(
            "valid", language, [valid], dictionary, 4, "<i4"
        )
    assert make(files).prepare().fingerprint == dataset.prepare().fingerprint
    assert not make(files).prepare().notes[1:]


@pytest.mark.parametrize("is_segmented", [False, True])
def test_a_users_own_sentencepiece_model(make, write, is_segmented):
    options = {"vocab_size": 60, "minloglevel": 2, "split_by_whitespace": False, "character_coverage": 1}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(GERMAN + ENGLISH), model_writer=(model := io.BytesIO()), **options
    )
    theirs = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    sides = [
        [" ".join(theirs.encode(line, out_type=str)) if is_segmented else line for line in side]
        for side in (GERMAN, ENGLISH)
    ]
    valid = aligned("valid", ["▁ 日" if is_segmented else "日"], sides[1][:1])
    dataset = make(aligned("train", *sides) | valid, sentencepiece_path=write({"m": model.getvalue()}) / "m")
    pairs, batch = whole(dataset, "train")
    assert pairs == PAIRS
    assert (batch.sources[0, : batch.source_lengths[0]] - 4).tolist() == theirs.encode(GERMAN[0])
    assert whole(dataset, "val")[1].sources[0, -1] == UNKNOWN
    with pytest.raises(InputError, match="is not a SentencePiece model"):
        make(aligned(), sentencepiece_path=write({"m": b"<unk>\t0\n"}) / "m").prepare()


def test_an_exported_model_gives_another_corpus_the_same_vocabulary(make, tmp_path):
    (first := make(aligned())).export(tmp_path / "out")
    second = make(
        aligned(german=GERMAN[:9], english=ENGLISH[:9]), sentencepiece_path=tmp_path / "out/sentencepiece.model"
    )
    np.testing.assert_array_equal(first.info["vocabulary"], second.info["vocabulary"])


TAUGHT = [f"Door {k} is large." for k in range(40)]


@pytest.mark.parametrize(
    ("files", "name"),
    [
        ({"out.txt": lines(TAUGHT)}, "out.txt"),
        ({"train.en": lines(TAUGHT)}, ""),
        (aligned(english=TAUGHT), ""),
        ({"kd.tsv": lines(zip(GERMAN, TAUGHT, strict=True))}, "kd.tsv"),
    ],
)
def test_distilled_targets_train_and_real_ones_validate(make, write, files, name):
    dataset, plain = make(aligned(), distilled_path=write(files) / name), make(aligned())
    held_out, batch = whole(dataset, "val")
    assert (held_out, batch.references) == (whole(plain, "val")[0], [english for _, english in held_out])
    assert whole(dataset, "train")[0] == [
        pair for pair in zip(GERMAN, TAUGHT, strict=True) if pair[0] not in dict(held_out)
    ]
    assert "4 real training pairs are held out" in dataset.prepare().notes[-1]
    np.testing.assert_array_equal(dataset.info["vocabulary"], plain.info["vocabulary"])


def test_a_teachers_lines_go_with_a_table(make, write):
    teacher = write(aligned(english=TAUGHT)) / "train.en"
    expected = whole(make(aligned(), distilled_path=teacher), "train")[0]
    assert whole(make({"train.jsonl": json_lines(NESTED)}, distilled_path=teacher), "train")[0] == expected
    with pytest.raises(InputError, match=r"train\.jsonl has 39 lines, but .*train\.en has 40"):
        make({"train.jsonl": json_lines(NESTED[1:])}, distilled_path=teacher).prepare()


def test_distilled_pairs_are_not_taken_for_a_teachers_lines(make, write):
    with pytest.raises(InputError, match="seems to hold both sides"):
        make(aligned(), distilled_path=write({"kd.txt": lines(PAIRS)}) / "kd.txt").prepare()


def test_a_distilled_set_needs_no_real_training_files(make, write):
    dataset = make(aligned("valid"), distilled_path=write(aligned(english=TAUGHT)))
    assert (whole(dataset, "train")[0][7], whole(dataset, "val")[1].references) == ((GERMAN[7], TAUGHT[7]), ENGLISH)
