"""Days that are folders of parts, as in the Terabyte download."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click_logs import NAMES, as_text, random_rows

from fastexp import InputError

HUB_NAMES = [
    "label",
    *(f"integer_feature_{k}" for k in range(1, 14)),
    *(f"categorical_feature_{k}" for k in range(1, 27)),
]
DATES = ["2015-02-27", "2015-02-28", "2015-03-01"]
DAYS = [random_rows(41, seed) for seed in range(3)]
DAYS[1][30][1] = "-9"  # The day's minimum lies in one part only.
TEXT = {f"day_{k}": as_text(rows) for k, rows in enumerate(DAYS)}


def write_parts(folder, rows, names=HUB_NAMES):
    folder.mkdir(parents=True)
    for number, part in enumerate([rows[:7], [], rows[7:29], rows[29:]]):
        columns = [pa.array([row[k] or None for row in part], "string") for k in range(40)]
        table = pa.table([column.cast("int32") for column in columns[:14]] + columns[14:], names=names)
        pq.write_table(table, folder / f"part-{number:05}-{9 - number}f3e.c000.snappy.parquet")
    pq.write_metadata(table.schema, folder / "_common_metadata")
    (folder / "_SUCCESS").touch()


@pytest.fixture
def hub(tmp_path):
    for date, rows in zip(DATES, DAYS, strict=True):
        write_parts(tmp_path / f"hub/data/day={date}", rows)
    (tmp_path / "hub/README.md").touch()
    return tmp_path / "hub"


@pytest.mark.parametrize("below", [".", "data"])
@pytest.mark.parametrize(
    "options", [{}, {"compat": "torchrec", "shuffle": True}, {"split": [1, 1, 1], "limit": 30}], ids=str
)
def test_the_hub_gives_the_fingerprint_of_the_same_rows_in_text(make, hub, below, options):
    prepared = make(hub / below, **options).prepare()
    assert prepared.fingerprint == make(TEXT, **options).prepare().fingerprint
    assert prepared.notes == []


def test_one_folder_of_parts_is_one_day_unless_the_split_counts_them(make, hub):
    folder = hub / f"data/day={DATES[0]}"
    assert make(folder).prepare().fingerprint == make(TEXT["day_0"]).prepare().fingerprint
    assert make(folder, split=[2, 1, 1]).prepare().splits == {"train": 7, "val": 22, "test": 12}


def test_the_export_has_the_names_that_torchrec_loads(make, hub, tmp_path):
    for name, source in {"a": hub, "b": TEXT}.items():
        make(source, compat="torchrec", shuffle=True, frequency_threshold=0).export(tmp_path / name)
    a, b = ({path.name: path.read_bytes() for path in (tmp_path / name).iterdir()} for name in "ab")
    assert a == b
    assert "day_2_sparse.npy" in a


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs.github.com/spec/v1\n", b"PAR1 and no more"])
def test_a_part_that_failed_to_download_stops_the_run(make, hub, content):
    min(hub.glob(f"data/day={DATES[1]}/part-00002*")).write_bytes(content)
    with pytest.raises(InputError, match="part-00002"):
        make(hub).prepare()


def test_folders_may_be_named_for_splits_and_hold_any_table(make, tmp_path):
    for name, rows in zip(["test", "train", "valid"], DAYS, strict=True):
        write_parts(tmp_path / "logs" / name, rows[: 30 + len(name) + (name == "train")])
    prepared = make(tmp_path / "logs", label="label", categorical=HUB_NAMES[14:]).prepare()
    assert prepared.splits == {"train": 36, "val": 35, "test": 34}


def test_a_folder_beside_days_is_still_left_out(make, tmp_path):
    write_parts(tmp_path / "logs/day_9", DAYS[0], NAMES)
    (tmp_path / "logs/day_0").write_bytes(TEXT["day_0"])
    assert make(tmp_path / "logs").prepare().notes == ["Left out, as folders from which nothing is read: day_9/."]


def test_every_partition_is_read(make, tmp_path):
    for day, rows in zip(["B2", "DE", "__HIVE_DEFAULT_PARTITION__"], [DAYS[0], DAYS[2], DAYS[1]], strict=True):
        write_parts(tmp_path / f"logs/country={day}/hour=9", rows[:30])
        write_parts(tmp_path / f"logs/country={day}/hour=10", rows[30:])
    prepared = make(tmp_path / "logs").prepare()
    in_order = {f"day_{k}": as_text(DAYS[day]) for k, day in enumerate([1, 0, 2])}
    assert prepared.fingerprint == make(in_order).prepare().fingerprint


def test_a_table_in_a_series_that_lacks_its_header_stops_the_run(make):
    days = {"day_0.csv": b"y,x\n1,a\n", "day_1.csv": b"0,b\n", "day_2.csv": b"y,x\n0,c\n"}
    with pytest.raises(InputError, match=r"day_1\.csv has no column x"):
        make(days, label="y", categorical=["x"]).prepare()


def test_boolean_ids_are_the_same_in_text_and_parquet(make, tmp_path):
    pq.write_table(pa.table({"y": [0, 1], "mobile": [True, False]}), path := tmp_path / "day.parquet")
    days = {"day_0": path.read_bytes(), "day_1": b"y,mobile\n0,False\n1,True\n"}
    dataset = make(days, label="y", categorical=["mobile"], frequency_threshold=1)
    assert dataset.store["ids"].read()[:, 0].tolist() == [2, 3, 3, 2]
