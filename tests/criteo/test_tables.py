"""Tables that are read by the names of their columns."""

import csv
import gzip
import io
import math
import random
from collections import Counter
from contextlib import nullcontext

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from click_logs import NAMES, arrays, as_text, random_rows

from fastexp import InputError
from fastexp.formats import cells, text

KEYS = {"label": "clicked", "dense": ["price", "age"], "categorical": ["user", "city", "item"]}
HEADER = ["note", "clicked", "price", "user", "age", "city", "item"]
CITIES = ["Paris, TX", "paris", "Paris", 'the "Hub"', "東京", "", "0", "00", "NA", "a;b", "=1+1", "'x", "-1", "x" * 70]
ITEMS = [2**63 - 1, 2**63 - 2, -(2**63), 2**32, 0, 17]


def made_up(n_rows, seed=0):
    draw = random.Random(seed)
    return [
        [
            draw.choice(["", "fine", "a, b"]),
            str(draw.randrange(2)),
            draw.choice(["", f"{draw.uniform(0, 500):.2f}"]),
            f"user-{int(draw.paretovariate(0.5))}",
            str(draw.randrange(90)),
            draw.choice(CITIES),
            str(draw.choice(ITEMS)),
        ]
        for _ in range(n_rows)
    ]


ROWS = made_up(60)


def as_csv(rows=ROWS, header=HEADER, **dialect):
    csv.writer(file := io.StringIO(), **{"lineterminator": "\n", **dialect}).writerows([header, *rows])
    return file.getvalue().encode()


def as_parquet(**columns):
    cells = dict(zip(HEADER, zip(*ROWS, strict=True), strict=True))
    usual = {
        "clicked": [x == "1" for x in cells["clicked"]],
        "price": [float(x) if x else None for x in cells["price"]],
        "age": pa.array(map(int, cells["age"]), pa.int8()),
        "city": pa.array([x or None for x in cells["city"]]).dictionary_encode(),
        "item": list(map(int, cells["item"])),
    }
    pq.write_table(pa.table(cells | usual | columns), file := io.BytesIO(), row_group_size=7)
    return file.getvalue()


def edited(row, **cells):
    return [
        [cells.get(name, x) if k == row else x for name, x in zip(HEADER, r, strict=True)] for k, r in enumerate(ROWS)
    ]


def by_hand(rows, n_train, threshold, separate_missing=False):
    columns = {name: [row[k] for row in rows] for k, name in enumerate(HEADER)}
    missing = -1 if separate_missing else 0
    dense = [[math.log1p(float(x)) if x else missing for x in columns[name]] for name in KEYS["dense"]]
    ids = []
    for name in KEYS["categorical"]:
        counts = Counter(x for x in columns[name][:n_train] if x or not separate_missing)
        index = {x: k for k, x in enumerate((x for x in counts if counts[x] >= threshold), 2)}
        ids.append([0 if separate_missing and not x else index.get(x, 1) for x in columns[name]])
    return list(map(int, columns["clicked"])), np.transpose(dense), np.transpose(ids)


@pytest.mark.parametrize("seed", range(6))
def test_the_arrays_are_those_worked_out_by_hand(make, monkeypatch, seed):
    draw = random.Random(seed)
    monkeypatch.setattr(text, "CHUNK_BYTES", draw.choice([150, 700, 1 << 20]))
    rows = made_up(300, seed)
    for row in draw.sample(rows, 20 * (seed % 2)):
        row[0], row[5] = draw.choice([("two\nlines", "x"), ("", "three\r\n\nlines")])
    options = {"frequency_threshold": 1 + seed % 3, "separate_missing": seed > 2}
    content = as_csv(rows, delimiter=",;\t|"[seed % 4], quoting=draw.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]))
    found = arrays(make(content, **KEYS, **options, threads=1 + seed % 3))
    labels, dense, ids = by_hand(rows, 240, *options.values())
    np.testing.assert_array_equal(found[0], labels)
    np.testing.assert_allclose(found[1], dense, rtol=2e-7)
    np.testing.assert_array_equal(found[2], ids)


CLEAN = as_csv()
WITH_COMMAS = [[x.replace(".", ",") if k == 2 else x for k, x in enumerate(row)] for row in ROWS]
SPELLINGS = {
    "windows": b"\xef\xbb\xbf" + as_csv(lineterminator="\r\n"),
    "csv.writer on windows": as_csv(lineterminator="\r\r\n"),
    "cr alone": as_csv(lineterminator="\r"),
    "joined exports": as_csv(ROWS[:9]) + as_csv(ROWS[9:]),
    "a separator after each row": as_csv([[*row, ""] for row in ROWS]),
    "a space before each quote": as_csv(quoting=csv.QUOTE_ALL).replace(b'","', b'", "'),
    "R": as_csv([[str(k), *row] for k, row in enumerate(ROWS, 1)], delimiter="\t", quoting=csv.QUOTE_ALL),
    "no final newline": CLEAN[:-1],
    "gzip": gzip.compress(CLEAN),
    "spreadsheet": b"Clicks, week 1;;\n;;\n"
    + as_csv([*WITH_COMMAS[:9], [""] * 7, *WITH_COMMAS[9:], []], delimiter=";"),
    "other order and case": as_csv([row[::-1] for row in ROWS], [f" {name.upper()}" for name in HEADER[::-1]]),
    "words": as_csv([[r[0], ["False", "TRUE"][int(r[1])], r[2] or "NA", r[3], f" +{r[4]}e0", *r[5:]] for r in ROWS]),
    "an inch mark": CLEAN.replace(b"fine", b'5" wide', 1),
    "parquet": as_parquet(),
    "parquet of text": as_parquet(price=[row[2] for row in ROWS], item=pa.array([row[6] for row in ROWS], "binary")),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_data(make, spelling):
    options = {**KEYS, "separate_missing": True, "frequency_threshold": 1}
    expected = make(CLEAN, **options, impl="reference").prepare()
    assert make(SPELLINGS[spelling], **options).prepare().fingerprint == expected.fingerprint


@pytest.mark.parametrize("impl", ["optimized"])
@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True, "shuffle_seed": 3},
        {"limit": 11, "frequency_threshold": [1, 9, 2]},
        {"dense": [], "shuffle": True, "separate_missing": True},
        {"categorical": [], "shuffle": True, "separate_missing": True},
        {"dense_transform": "signed_log"},
        {"dense_transform": "log_plus_3", "split": [1, 0, 0]},
        {"dense_transform": "none"},
    ],
    ids=str,
)
def test_both_sides_build_equal_stores_that_zarr_opens(make, monkeypatch, options):
    monkeypatch.setattr(cells, "BLOCK_CELLS", 50)
    files = {"day_0.csv": as_csv(edited(3, price="-7.5")), "day_1.parquet": as_parquet(), "day_2.csv": as_csv([])}
    reference, optimized = (make(files, **KEYS | options, impl=side) for side in ("reference", "optimized"))
    assert reference.prepare().fingerprint == optimized.prepare().fingerprint
    assert reference.prepare().notes == optimized.prepare().notes
    for name, expected in zip(["labels", "dense", "ids"], arrays(reference), strict=True):
        np.testing.assert_array_equal(zarr.open_group(optimized.store.path, mode="r")[name][:], expected)
    assert {path.name for path in optimized.store.path.iterdir()} == {
        "labels",
        "dense",
        "ids",
        "vocabulary",
        "zarr.json",
    }


def test_more_columns_than_a_mask_has_bits(make):
    names = [f"c{k}" for k in range(70)]
    rows = [["1", *("" if k == row else "x" for k in range(70))] for row in range(70)]
    dataset = make(as_csv(rows, ["y", *names]), label="y", categorical=names, separate_missing=True)
    np.testing.assert_array_equal(arrays(dataset)[2], 2 - 2 * np.eye(70))


def test_criteos_own_text_can_be_read_by_its_usual_names(make):
    rows = random_rows(50)
    whole = arrays(make(as_text(rows)))
    some = arrays(make(as_text(rows), label="label", dense=["I2"], dense_transform="log1p", categorical=["C26", "C1"]))
    np.testing.assert_allclose(some[1], whole[1][:, [1]], rtol=2e-7)
    np.testing.assert_array_equal(some[2], whole[2][:, [25, 0]])


@pytest.mark.parametrize(
    ("values", "transform", "expected", "said"),
    [
        (["0.25", "-3"], None, [0.25, -3], "seem already transformed"),
        (["0.25", "-3"], "log1p", [math.log(1.25), 0], "10 negative dense value(s) read as 0"),
        (["0.25", "-3"], "signed_log", [math.log(1.25), -math.log(4)], ""),
        (["-5", "99"], None, [-math.log(6), math.log(100)], "seem raw"),
        (["1", "99"], "none", [1, 99], "up to 99 go to the model as they are"),
    ],
)
def test_the_dense_transform_is_guessed_aloud_and_a_key_overrides_it(make, values, transform, expected, said):
    dataset = make(as_csv([["1", x] for x in values * 10], "yx"), label="y", dense=["x"], dense_transform=transform)
    np.testing.assert_allclose(arrays(dataset)[1][:2, 0], expected, rtol=1e-6)
    assert said in " ".join([*dataset.prepare().facts, *dataset.prepare().notes])


@pytest.mark.parametrize(
    ("value", "transform", "expected"), [(0.5, None, 0.5), (0.5, "log1p", math.log(1.5)), (3, "none", 3)]
)
def test_a_key_overrides_the_guess_for_criteos_parquet_too(make, value, transform, expected):
    pq.write_table(pa.table([[1] * 9, *[[value] * 9] * 13, *[["ab"] * 9] * 26], names=NAMES), file := io.BytesIO())
    np.testing.assert_allclose(arrays(make(file.getvalue(), dense_transform=transform))[1], expected, rtol=1e-6)


@pytest.mark.parametrize(("cell", "decimal"), [("1,250", "comma"), ("1.250", "point")])
def test_thousands_or_decimals_need_a_key(make, cell, decimal):
    content, keys = as_csv([["1", cell]] * 9, "yx", delimiter=";"), {"label": "y", "dense": ["x"]}
    with pytest.raises(InputError, match=f"such as {cell} may have decimals or thousands.*dataset.decimal={decimal}"):
        make(content, **keys).prepare()
    assert arrays(make(content, **keys, decimal=decimal))[1][0, 0] == 1.25


def test_what_is_skipped_is_named(make):
    rows = [*edited(4, price="cheap"), [], ["1", "2"]]
    assert make(as_csv(rows), **KEYS, skip_bad_rows=True).prepare().notes == [
        "Columns that are not used: note.",
        "day: 1 blank line(s) skipped.",
        "day: 2 bad row(s) skipped, the first at line 6, column 3 (price): "
        "'cheap' is not a finite number with a decimal point.",
    ]


@pytest.mark.parametrize(
    "spellings",
    [
        ["Paris", " Paris", "Paris ", "Paris\N{NO-BREAK SPACE}"],
        ["17.0", "17", " 17"],
        ["True", "true", "TRUE"],
        ["cafe\u0301", "caf\u00e9"],
        ["100000", "1e+05"],
        ["", " "],
    ],
    ids=lambda spellings: spellings[0],
)
def test_the_spellings_of_an_id_are_one_id(make, spellings):
    rows = [["1", cell] for cell in [*spellings, "other"] * 5]
    ids = arrays(make(as_csv(rows, "yx"), label="y", categorical=["x"]))[2]
    assert ids[: len(spellings) + 1, 0].tolist() == [2] * len(spellings) + [3]


@pytest.mark.parametrize(
    ("cells", "is_list"),
    [
        (["Action|Comedy", "Comedy", "Action", "Comedy|Drama", "Drama"], True),
        (["12^34^56", "78", "90^11"], True),
        (["12 34 56", "78", "90 11"], True),
        (["[1, 2]", "[3]"], True),
        (["a,b", "b,c", "c,a"], True),
        (["Paris, TX", "Austin, TX", "Paris", "Paris, FR", "Rome"], False),
        (["New York", "York", "New", "Rio de Janeiro"], False),
        (["shoes|red", "shoes|blue", "hats|red"], False),
    ],
    ids=str,
)
def test_cells_with_several_ids_need_a_key(make, cells, is_list):
    content, keys = as_csv([["1", cell] for cell in cells * 9], "yx"), {"label": "y", "categorical": ["x"]}
    with pytest.raises(InputError, match=r"trusted_columns=\[x\]") if is_list else nullcontext():
        make(content, **keys).prepare()
    assert make(content, **keys, trusted_columns=["x"]).info["table_sizes"] == [2 + len(cells)]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(
    ("kind", "cell"),
    [
        ("categorical", lambda y, k: 1 - y),
        ("categorical", lambda y, k: f"at {k}" if y else ""),
        ("categorical", lambda y, k: ["seen", "hidden", "clicked", "bought"][2 * y + k % 2]),
        ("dense", lambda y, k: y * (100 + k)),
    ],
)
def test_a_column_that_determines_the_label_needs_a_key(make, kind, cell, shuffle):
    labels = sorted(int(x < 0.1) for x in np.random.default_rng(0).random(2000))[::-1]
    content = as_csv([[y, k % 7, cell(y, k)] for k, y in enumerate(labels)], "yux")
    keys = {"label": "y", "shuffle": shuffle, "categorical": ["u"], "dense": []}
    assert make(content, **keys).prepare().splits["train"] == 1600
    keys[kind] = [*keys[kind], "x"]
    with pytest.raises(InputError, match="column x determines the label y"):
        make(content, **keys).prepare()
    assert make(content, **keys, trusted_columns=["x"]).prepare().splits["train"] == 1600


def lines(*rows):
    return b"clicked,price,age,user,city,item\n" + b"1,2,3,a,b,c\n" * 50 + b"".join(row + b"\n" for row in rows)


@pytest.mark.parametrize("chunk_bytes", [64, 1 << 20])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lines(b"2,2,3,a,b,c"), r"day, line 52, column 1 \(clicked\): the label must be 0 or 1, not 2\."),
        (lines(b"", b'1,2,3,"a\nb",b,c', b",2,3,a,b,c"), r"line 55, column 1 \(clicked\): the label is empty"),
        (lines(b"1,inf,3,a,b,c"), r"line 52, column 2 \(price\): inf is not a finite number"),
        (lines(b"1,2,1e39,a,b,c"), r"line 52, column 3 \(age\)"),
        (lines(b'1,"1,500",3,a,b,c'), "such as 1,500 may have decimals or thousands"),
        (lines(b"1,2,3,a,Paris, TX,c"), "line 52: it has 7 fields instead of 6"),
        (lines(b'1,2,3,a,b,"c'), "line 52: its quotes do not match"),
        (lines(b'1,2,3,"a"b,b,c'), "line 52: its quotes do not match"),
        (lines(b'1,2,3,"a,b,c', b'1,2,3,a",b,c'), "line 52: its quotes do not match.*takes in the rows up to line 53"),
        (lines(b"1,2,3,Jos\xe9,b,c"), "line 52, column 10: the byte 0xe9 is not valid UTF-8"),
        (lines(b"1,2,3,a,b,c\0\0"), "line 52, column 12: a NUL byte"),
        (lines().decode().encode("utf-16"), "UTF-16"),
        (lines(b"1,2,3,1.00001E+18,b,c"), r"column user holds 1.00001E\+18"),
        (lines(b"1,2,3,a,#REF!,c"), "column city holds #REF!"),
        (lines().replace(b"1,2,3", b"4,2,3"), "The label's values are 4"),
        ({"a.xlsx": b"PK"}, "workbook"),
        ({"train.tfrecord": b"\1\0"}, "TFRecord"),
        (b"1 0:3:1 1:14:1\n0 0:5:1 1:12:1\n", "libffm"),
        (gzip.compress(CLEAN)[:-9], "cut short"),
        (
            lines().replace(b"price", b"prices"),
            r"has no column price\. Did you mean prices\? Its columns are clicked, ",
        ),
        (lines().replace(b"clicked", b"click"), r"is unlabelled.*has no column clicked\. Did you mean click\?"),
        (as_csv(header=["age", *HEADER[1:]]), "has 2 columns named age"),
        (lines().partition(b"\n")[2], "has no column price"),
        (as_csv([]), "no rows to train on"),
        (as_parquet(item=[2.0**53] * 60), "column item: the ids are floats, and so large that they have been rounded"),
        (as_parquet(item=[[1]] * 60), "column item holds lists"),
        (as_parquet(item=[b"\xff"] * 60), "column item: .* UTF-8"),
        (as_parquet(age=[[1]] * 60), "column age: its type is list"),
        (as_parquet(clicked=[1] * 40 + [None] * 20), r"row 41, column 2 \(clicked\): the label is empty"),
        ({"a.csv": CLEAN, "b.csv": CLEAN.replace(b"city", b"town")}, r"b\.csv has no column city"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named(make, monkeypatch, chunk_bytes, content, message):
    monkeypatch.setattr(text, "CHUNK_BYTES", chunk_bytes)
    with pytest.raises(InputError, match=message):
        make(content, **KEYS).prepare()


@pytest.mark.parametrize("impl", ["optimized"])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dense": "price"}, "dense must be a list"),
        ({"dense": ["clicked"]}, "dense repeats clicked"),
        ({"categorical": ["age"]}, "categorical repeats age"),
        ({"label": None}, "set dataset.label.* only 0 and 1: clicked"),
        ({"dense": None, "categorical": None}, "set dataset.label"),
        ({"frequency_threshold": [1, 2]}, "or 3 of them"),
        ({"id_modulus": 5}, "id_modulus is for Criteo's"),
        ({"remap": False}, "remap is for Criteo's"),
        ({"compat": "torchrec"}, "compat cannot be torchrec"),
    ],
)
def test_bad_keys(make, options, message):
    with pytest.raises(InputError, match=message):
        make(CLEAN, **KEYS | options).prepare()


@pytest.mark.parametrize("dense", [[], ["age"]])
def test_the_export_gives_back_each_rows_ids(make, tmp_path, dense):
    make(CLEAN, **KEYS | {"dense": dense}, frequency_threshold=1, split=[1, 0, 0]).export(tmp_path / "out")
    with (tmp_path / "out/vocabulary.csv").open(encoding="utf-8", newline="") as file:
        entries = list(csv.DictReader(file))
    assert {"'=1+1", "''x", "-1"} <= {entry["raw_id"] for entry in entries}
    raw = {(entry["column"], int(entry["index"])): entry["raw_id"].removeprefix("'") for entry in entries}
    indices = np.load(tmp_path / "out/day_sparse.npy").tolist()
    found = [[raw[pair] for pair in zip(KEYS["categorical"], row, strict=True)] for row in indices]
    assert found == [[row[3], row[5], row[6]] for row in ROWS]
    assert np.load(tmp_path / "out/day_dense.npy").shape == (60, len(dense))
