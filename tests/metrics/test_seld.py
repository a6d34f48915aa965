import gzip
import json
import math
from pathlib import Path

import numpy as np
import pytest

from fastexp import InputError
from fastexp.metrics import seld_scores
from fastexp.metrics.seld.events import Events, read_events, to_vectors, write_events

EXPECTED = json.loads((Path(__file__).parents[1] / "golden/seld/metrics/expected.json").read_text())
VARIANTS = {
    "dcase2021": {"version": "2021"},
    "dcase2023_micro": {"version": "2023", "average": "micro"},
    "dcase2023_macro": {"version": "2023"},
    "dcase2024_macro": {"version": "2024"},
}
NAMES = {
    "ER": "error_rate",
    "F": "f_score",
    "LE": "localization_error",
    "DOAE": "localization_error",
    "LR": "localization_recall",
    "RDE": "relative_distance_error",
    "SELD": "seld_score",
}


@pytest.fixture
def score(golden):
    def call(case, **options):
        files = ([golden(f"seld/metrics/{name}.{side}.csv") for name in case.split("+")] for side in ("ref", "pred"))
        return seld_scores(*files, n_classes=13, **options)

    return call


@pytest.mark.parametrize(("case", "variant"), [(case, variant) for case in EXPECTED for variant in EXPECTED[case]])
def test_golden(score, case, variant):
    scores = score(case, **VARIANTS[variant])
    assert variant[5:9] == scores.version
    for key, expected in EXPECTED[case][variant].items():
        if key in NAMES:
            tolerance = 0.002 if NAMES[key] == "localization_error" else 1e-5
            assert scores[f"official/{NAMES[key]}"] == pytest.approx(
                math.nan if expected is None else expected, abs=tolerance, nan_ok=True
            ), key


def test_scores_over_the_classes_present(score):
    scores = score("perfect")
    assert (scores["f_score"], scores["present/f_score"]) == (pytest.approx(1 / 13), 1)
    assert scores["present/seld_score"] == pytest.approx(0, abs=1e-6)
    assert repr(scores).startswith("DCASE 2023, corrected, macro")


def test_corrected_scores_have_none_of_the_official_faults(score):
    a, b = score("row_order_a"), score("row_order_b")
    assert {name.partition("/")[0] for name in a if a[name] != b[name]} == {"official"}
    for case in ("late_false_alarm", "last_frame_dropped"):
        assert score(case, official=True)["error_rate"] == 0 < score(case)["error_rate"]
    assert score("no_common_frame", average="micro")["localization_recall"] == 0


def test_an_empty_reference_makes_every_prediction_a_false_alarm():
    silence, one = Events.of([], [], []), Events.of([3, 4], 0, [[1, 0, 0]] * 2)
    assert seld_scores([one, silence], [one, one], n_classes=1)["error_rate"] == 1
    assert math.isnan(seld_scores([silence], [silence], n_classes=1)["error_rate"])


def test_missing_files_and_distances_are_named(tmp_path):
    (plain := tmp_path / "a.csv").write_text("0,0,0,10,20\n")
    for predictions, version, message in [
        ([tmp_path / "b.csv"], 2023, "no file"),
        ([plain], 2024, "distances"),
        ([plain] * 2, 2023, "2 files for 1"),
    ]:
        with pytest.raises(InputError, match=message):
            seld_scores([plain], predictions, n_classes=1, version=version)


def read(tmp_path, content, **options):
    (path := tmp_path / "labels.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return read_events(path, 3, **options)


@pytest.mark.parametrize(
    "content",
    [
        "7,2,-90,0\n4,1,0,30\n",
        "4,1,0,0,30\n7,2,0,270,0",
        "\ufeff4,1,0,0,30,150\r\n\r\n,,,,,\r\n7,2,0,-90,0,200\r\n",
        "4,1,0,0.8660254,0,0.5\n7,2,0,0,-1,0\n",
        "4,1,0,1.7320508,0,1,2.0\n7,2,0,0,-0.5,0,0\n",
        "4;1;0;0,0;30,0\n7;2;0;-90,0;0\n",
        "4\t1\t0\t0\t30\r7\t2\t0\t-90\t0\r",
        "4 1  0 0 30\n 7 2 0 -90 0\n",
        '"4", "1", "0", "0", "30",\n7.0, 2.0, 0.0, −90, 0,\n',
        "Room 21, take 3\nFrame,Class,Elevation,Azimuth\n4,1,30,0\n7,2,0,-90\n",
        "4,1,0,17.320508,0,10\n7,2,0,0,-12,-0.0000001\n",
        ",frame,class,azimuth,elevation,remark\n0,4,1,0,30,ok\n1,7,2,-90,0,\n",
        ",0,1,2,3\n0,4,1,0,30\n1,7,2,-90,0\n",
        '"V1" "V2" "V3" "V4"\n"1" 4 1 0 30\n"2" 7 2 -90 0\n',
        pytest.param(gzip.compress(b"4,1,0,30\n7,2,-90,0\n"), id="gzip"),
    ],
)
def test_labels_as_people_save_them(tmp_path, content):
    events = read(tmp_path, content)
    assert (events.frames.tolist(), events.classes.tolist()) == ([4, 7], [1, 2])
    np.testing.assert_allclose(events.angles(), [[0, 30], [-90, 0]], atol=1e-5)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("0,3,0,10,0\n", "line 1: the class is 3, but there are 3 classes"),
        ("0,0,0,10,0\n0.5,0,0,10,0\n", "line 2: the frame is 0.5"),
        ("0,-1,0,10,0\n", "the class is -1"),
        ("0,0,0,10,120\n", "the elevation is 120"),
        ("0,0,0,10,0\n1,0,0,10\n", "line 2: it has 4 fields"),
        ("0,0,0,10,0\n1,dog,0,10,0\n", "line 2, column 2: 'dog' is not a number"),
        ("0,0,0,nan,0\n", "column 4"),
        ("0,0,10\n", "3 column"),
        ("9999999,0,0,10,0\n", "the limit"),
        ("frame,class,source,azimuth,distance,onscreen\n0,0,0,10,200,1\n", "another format"),
        ("sound_event_recording,start_time,end_time,ele,azi,dist\nknock,0.3,1.2,10,20,1\n", "another format"),
        ("0,0,0,0,0,1\n", "Set coordinates to polar or cartesian"),
        ("0,0,0,2.5,1.5,0.3\n", "Set coordinates to polar or cartesian"),
        ("0,0,0,1.57,-0.3\n", "look like radians"),
        ("0,1,2,3,4\n7,0,0,10,0\n", "header=False"),
        ("0,1,-30,10,80\n", "give a header"),
        ("0,0,120,10,2\n", "five columns could be"),
        ("0,0,1,-61,\n", "column 5: '' is not a number"),
        ("".join(f"{k},{k + 3},1,0,-30,-10\n" for k in range(9)), "index=False"),
        ("hello\n", "neither numbers nor a header"),
    ],
)
def test_bad_labels_are_named(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)


def test_the_option_settles_ambiguous_columns(tmp_path):
    found = [read(tmp_path, "0,0,0,0,0,1\n", coordinates=kind).directions[0] for kind in ("polar", "cartesian")]
    assert np.array(found).tolist() == [[1, 0, 0], [0, 0, 1]]


def test_written_events_are_whole_degrees(tmp_path):
    write_events(tmp_path / "a.csv", Events.of([0, 9], [1, 2], to_vectors([179.7, 44.6], [-0.2, 89])))
    assert (tmp_path / "a.csv").read_text() == "0,1,0,-180,0\n9,2,0,45,89\n"
