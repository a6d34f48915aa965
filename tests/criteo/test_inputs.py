import gzip
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click_logs import NAMES, arrays, as_text, random_rows, with_field

from fastexp import InputError

ROWS = with_field(random_rows(30), 29, 39, "1234e567")
CLEAN = as_text(ROWS)
FLOATS = [[f"{field}.0" if field and k < 14 else field for k, field in enumerate(row)] for row in ROWS]


def parquet(rows=ROWS, number=int, raw_id=str, id_type=None, names=NAMES):
    columns = [
        pa.array(
            [(number if k < 14 else raw_id)(row[k]) if row[k] else None for row in rows], id_type if k > 13 else None
        )
        for k in range(40)
    ]
    pq.write_table(pa.table(columns, names=names), file := io.BytesIO(), row_group_size=7)
    return file.getvalue()


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def triplet(dense=0.5, n_labels=4):
    parts = {
        "dense": np.full((4, 13), dense, np.float32),
        "sparse": np.full((4, 26), -1),
        "labels": np.ones((n_labels, 1)),
    }
    return {f"day_0_{name}.npy": npy(array) for name, array in parts.items()}


SPELLINGS = {
    "bom and crlf": b"\xef\xbb\xbf" + as_text(ROWS, end="\r\n"),
    "no final newline": CLEAN[:-1],
    "cr alone": as_text(ROWS, end="\r"),
    "joined exports": b"\xef\xbb\xbf".join([b"", as_text([NAMES, *ROWS[:9]], ","), as_text([NAMES, *ROWS[9:]], ",")]),
    "pandas' index": as_text([["", *map(str, range(40))], *([str(k), *row] for k, row in enumerate(ROWS))], ","),
    "R's row names": as_text([NAMES, *([f'"{k}"', *row] for k, row in enumerate(ROWS, 1))]),
    "R's NA": as_text([[x or "NA" if k < 14 else f'"{x}"' for k, x in enumerate(row)] for row in [NAMES, *ROWS]], ","),
    "a title without a header": b"Clicks of week 1\n" + CLEAN,
    "json lines": b"".join(json.dumps(dict(zip(NAMES, row, strict=True))).encode() + b"\n" for row in ROWS),
    "upper case": CLEAN.upper(),
    "trimmed": b"\n".join(line.rstrip(b"\t") for line in CLEAN.split(b"\n")),
    "gzip members": gzip.compress(CLEAN[:999]) + gzip.compress(CLEAN[999:]),
    "csv": as_text([NAMES, *ROWS], ","),
    "csv without a header": as_text(ROWS, ","),
    "numbered header": as_text([map(str, range(40)), *ROWS], ","),
    "floats": as_text([[name.lower() for name in NAMES], *FLOATS], ","),
    "id column": as_text(
        [["Id", *map(str.upper, NAMES)], *([str(k), *row] for k, row in enumerate(ROWS))], ",", "\r\n"
    ),
    "spreadsheet": b"Clicks, week 1\n;;\n"
    + as_text([NAMES, *FLOATS[:9], [""] * 40, *FLOATS[9:]], ";").replace(b".", b",")
    + b"\n",
    "quoted and spaced": as_text([[f' "{field}"' for field in row] for row in [NAMES, *ROWS]], ","),
    "other order": as_text([row[::-1] for row in [NAMES, *ROWS]]),
    "parquet hex": parquet(names=["label", *(f"int_{k}" for k in range(13)), *(f"cat_{k}" for k in range(26))]),
    "parquet wrapped": parquet(raw_id=lambda x: (int(x, 16) + 2**31) % 2**32 - 2**31, id_type=pa.int32()),
    "parquet from pandas": parquet(number=float, raw_id=lambda x: float(int(x, 16))),
    "parquet of text": parquet(number=str, id_type=pa.dictionary(pa.int8(), pa.string())),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_data(make, spelling):
    options = {"separate_missing": True, "frequency_threshold": 1}
    assert make(SPELLINGS[spelling], **options).prepare().fingerprint == make(CLEAN, **options).prepare().fingerprint


@pytest.mark.parametrize("impl", ["optimized"])
@pytest.mark.parametrize("id_type", ["string", "large_string", "binary", "dictionary", "uint32", "int64"])
def test_parquet_with_any_type_of_ids_equals_the_text(make, monkeypatch, id_type):
    rows = random_rows(200, seed=1)
    for row, column, value in [(0, 14, "0"), (5, 20, "ffffffff"), (6, 20, "aB"), (9, 1, "2000000000"), (199, 39, "")]:
        rows = with_field(rows, row, column, value)
    kind = pa.dictionary(pa.int32(), pa.string()) if id_type == "dictionary" else pa.type_for_alias(id_type)
    content = parquet(rows, raw_id=(lambda x: int(x, 16)) if "int" in id_type else str, id_type=kind)
    monkeypatch.setattr("fastexp.formats.cells.BLOCK_CELLS", 200)
    options = {"separate_missing": True, "frequency_threshold": 1}
    expected = make(as_text(rows), **options, impl="reference")
    assert make(content, **options).prepare().fingerprint == expected.prepare().fingerprint


def test_what_is_skipped_or_filled_in_is_counted(make):
    n_trimmed = sum(not row[-1] for row in ROWS)
    bad = as_text(with_field(with_field(ROWS, 3, 20, "xyz"), 8, 0, "7"))
    files = {"day_0": SPELLINGS["trimmed"], "day_1": bad + b"\n\n", "README": b"Notes", "empty": b""}
    prepared = make(files | {"test.txt": as_text(row[1:] for row in ROWS)}, skip_bad_rows=True).prepare()
    assert prepared.splits == {"train": 30, "val": 14, "test": 14}
    assert prepared.notes == [
        "Left out, as unlabelled: test.txt.",
        "Left out, as files that are not of this dataset's kind or naming: empty.",
        f"day_0: {n_trimmed} line(s) with trimmed tabs read as having empty ids.",
        "day_1: 2 blank line(s) skipped.",
        "day_1: 2 bad row(s) skipped, the first at line 4, column 21 (C7): 'xyz' is not an id of 1 to 8 hex digits.",
    ]


def replacing_line_5(fields):
    return as_text([*ROWS[:4], fields, *ROWS[5:]])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (as_text(with_field(ROWS, 4, 0, "2")), r"day, line 5, column 1 \(label\): the label must be 0 or 1, not '2'"),
        (as_text(with_field(ROWS, 0, 0, "")), r"line 1, column 1 \(label\): the label is empty"),
        (as_text(with_field(ROWS, 4, 15, "12g45678")), r"line 5, column 16 \(C2\): '12g45678' is not an id"),
        (as_text(with_field(ROWS, 4, 39, "0123456789")), r"line 5, column 40 \(C26\)"),
        (as_text(with_field(ROWS, 4, 2, "2.5")), r"line 5, column 3 \(I2\): '2.5' is not"),
        (as_text(with_field(ROWS, 4, 2, "1.000")), r"line 5, column 3"),
        (as_text(with_field(ROWS, 4, 2, str(2**31))), r"line 5, column 3"),
        (as_text([NAMES, *with_field(ROWS, 4, 2, "none")], ","), r"line 6, column 3"),
        (replacing_line_5([*ROWS[4], ""]), r"line 5, column 41: the line has 41 fields instead of 40"),
        (replacing_line_5(["1", "2", "3"]), r"line 5, column 4 \(I3\): the line has 3 fields"),
        (replacing_line_5([*ROWS[4][:30], ""]), r"line 5, column 32 .* has 31 fields"),
        (replacing_line_5([*ROWS[4][:20], *ROWS[4][21:39], "12345678"]), "line 5, .* has 39 fields"),
        (SPELLINGS["trimmed"] + as_text([[*ROWS[4][:30], "12a"]]), r"line 31, column 31 .* cut off inside the id"),
        (as_text([NAMES, ROWS[0], [*ROWS[1][:38], "12345678"]], ","), r"line 3, column 40 .* has 39 fields"),
        (CLEAN[:-3], r"line 30, column 40 \(C26\): the line seems to be cut off"),
        (gzip.compress(CLEAN)[:-200], r"day, at or after line \d+: the compressed data is cut short"),
        (gzip.compress(CLEAN)[:-4], r"day, at or after line \d+: the compressed data is cut short"),
        (gzip.compress(CLEAN)[:20], r"day, at or after line 1: the compressed data is cut short"),
        (CLEAN + b"1" * 6_000_000, "line 31: longer than the limit"),
        (CLEAN.decode().encode("utf-16"), "UTF-16"),
        (as_text(row[1:] for row in ROWS), "is unlabelled"),
        (as_text([["Id", *NAMES[1:]], *ROWS], ","), "is unlabelled"),
        (as_text([NAMES[:-1], *ROWS], ","), "not a click log in Criteo's layout"),
        (as_text([NAMES]), "no rows to train on"),
        (b"", "is not a click log"),
        (parquet()[:-20], "Parquet file is cut short"),
        (parquet(with_field(ROWS, 11, 16, "nope")), r"row 12, column 17 \(C3\)"),
        (parquet(with_field(ROWS, 11, 0, "")), r"row 12, column 1 \(label\): the label is empty"),
        (parquet(raw_id=lambda x: int(x, 16), id_type=pa.int64()).replace(b"C26", b"D26"), "not a click log in Criteo"),
        (parquet(raw_id=lambda x: float(int(x, 16)), id_type=pa.float32()), "has rounded them"),
        (parquet(with_field(ROWS, 3, 2, "0.5"), number=float), r"row 4, column 3 \(I2\): 0.5 is not"),
        (parquet(raw_id=lambda x: [x]), "column C1: its type is list"),
        (b"train.txt".ljust(257, b"\0") + b"ustar".ljust(255, b"\0") + CLEAN, "a NUL byte"),
        (triplet(dense=-np.inf), r"day_0_\*.npy, row 1, column 2"),
        (triplet(n_labels=5), r"day_0_dense.npy holds float32 \(4, 13\)"),
        ({"day_0_dense.npy": npy(np.zeros(1))}, "no day_0_labels.npy"),
        (triplet() | {"day_1": CLEAN}, "only one has its dense values already transformed"),
        ({"day_0": CLEAN, "day_0.gz": gzip.compress(CLEAN)}, "seem to be the same day"),
        ({"README": b"Notes"}, "holds no labelled click log"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named_and_leaves_no_store(make, tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        make(content).prepare()
    assert not [path for path in tmp_path.glob("cache/stores/*") if path.is_dir()]


@pytest.mark.slow
def test_the_compiled_parser_agrees_with_the_reference_under_bounds_checks(tmp_path):
    environment = os.environ | {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "benchmarks.fuzz_criteo", "--files", "1500"]
    root = Path(__file__).parents[2]
    output = subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True)
    assert output.returncode == 0, output.stderr
    assert "no disagreement" in output.stdout


def test_real_samples_prepare_and_overlapping_ones_agree(make, shared):
    folder = shared / "data/criteo"
    unlabelled = {"kaggle_test_tiny_id.csv", "unlabelled_id_floats.csv"}
    rows = {}
    for path in folder.iterdir():
        if path.name in unlabelled:
            with pytest.raises(InputError, match="is unlabelled"):
                make(path).prepare()
        elif path.suffix != ".md":
            rows[path.name] = [tuple(row) for row in np.column_stack(arrays(make(path, remap=False))).tolist()]
    assert len(rows) == 10
    assert (len(rows["kaggle_train_10k.tsv"]), sum(row[0] for row in rows["kaggle_train_10k.tsv"])) == (10_000, 2182)
    assert rows["torchfm_fork_train.tsv"] == rows["kaggle_train_10k.tsv"][:1000]
    assert set(rows["kaggle_train_tiny_id.csv"]) < set(rows["kaggle_train_10k.tsv"])
    assert set(rows["rechub_sample.csv"]) < set(rows["deepctr_sample_floats.csv"])
    for name in ["terabyte_1k.tsv.gz", "converted_terabyte_1k_hex.parquet", "converted_terabyte_1k_int32.parquet"]:
        assert rows[name] == rows["terabyte_1k.tsv"]
    assert rows["terabyte_spark_processed.parquet"][0][1] == pytest.approx(np.log(4))


def test_names_decide_the_splits(make):
    files = {"a_test.txt": as_text(ROWS[:3]), "b_val_1.txt": as_text(ROWS[3:10]), "c_train.txt": as_text(ROWS[10:])}
    prepared = make(files).prepare()
    assert prepared.splits == {"train": 20, "val": 7, "test": 3}
    assert "train: c_train.txt; val: b_val_1.txt; test: a_test.txt." in prepared.facts
    with pytest.raises(InputError, match=r"dataset\.split cannot be set"):
        make(files, split=[0.9, 0.1, 0]).prepare()


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["day_1", "day_2"], r"day_1 \(train\) and .*day_2 \(test\) are the same data"),
        (["train", "test"], "the same data"),
        (["day_1", "day_2", "sample.txt"], r"sample\.txt is named unlike day_1"),
        (["train", "all", "test"], "but also all"),
        (["day_1", "holdout"], "holdout seems to name a split"),
        (["01-02-2024", "02-01-2024"], "several orders"),
    ],
)
def test_files_whose_split_is_in_doubt_are_refused(make, names, message):
    with pytest.raises(InputError, match=message):
        make(dict.fromkeys(names, CLEAN)).prepare()


@pytest.mark.parametrize(
    "names",
    [
        ["day_9", "day_10", "day_11"],
        ["30-01-2024", "31-01-2024", "01-02-2024"],
        ["12.30.23", "12.31.23", "01.01.24"],
        ["log_30122023", "log_31122023", "log_01012024"],
        ["20231231", "20240101", "20240102"],
        ["2024-01-31_9", "2024-01-31_10", "2024-02-01_0"],
        ["30 Jan 2024", "1 Feb 2024", "2 Apr 2024"],
        ["november", "december", "january"],
        ["12-2023", "01-2024", "02-2024"],
        ["day_1_2", "day_1_10", "day_2_1"],
    ],
    ids=lambda names: names[0],
)
def test_days_are_ordered_by_their_dates(make, names):
    dataset = make({f"{name}.tsv": as_text(ROWS[: 4 + k]) for k, name in enumerate(names)})
    assert dataset.store.manifest["origin"]["stems"] == names
