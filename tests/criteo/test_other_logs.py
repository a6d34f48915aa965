"""Training on, and scoring, logs that are not in Criteo's layout."""

import csv
import random
import shlex
from pathlib import Path

import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest
from click_logs import NAMES, as_text, random_rows

from fastexp.metrics import log_loss

HEADER = ["id", "Was clicked", "unit price, $", "109_14", "user's id", "größe", "null"]
KEYS = ["dataset.label=y", "dataset.dense=[x]", "dataset.categorical=[a,b]"]


def write(path, header, rows):
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])


def made_up(n_rows=300):
    draw = random.Random(0)
    return [[draw.randrange(2), draw.random(), draw.choice("pq,"), draw.choice(["", 2**62, 7])] for _ in range(n_rows)]


def scores(cli, run, source):
    said = cli.run("predict", run.folder, source, "--output", "scores.csv").succeeded().err
    return np.genfromtxt("scores.csv", names=True)["probability"], said


def listed(run):
    (columns,) = shlex.split(run.refused("Its columns are", "dataset.label").err.strip().splitlines()[-1])
    return columns


@pytest.mark.parametrize("path", ["logs", "logs/clicks.csv", "clicks.parquet"])
def test_the_listed_columns_can_be_pasted(cli, path):
    Path("logs").mkdir()
    write("logs/clicks.csv", HEADER, [[k, y, x, k % 9, k % 7, a, b] for k, (y, x, a, b) in enumerate(made_up(99))])
    pyarrow.parquet.write_table(pyarrow.csv.read_csv("logs/clicks.csv"), "clicks.parquet")
    columns = listed(cli.criteo(f"dataset.path={path}"))
    assert columns == """[id,"Was clicked","unit price, $","109_14","user's id","größe","null"]"""
    keys = ['dataset.label="Was clicked"', "dataset.categorical=" + columns.replace('id,"Was clicked",', "")]
    warnings = cli.criteo(f"dataset.path={path}", *keys).succeeded().result()["warnings"]
    assert "Columns that are not used: id." in warnings


@pytest.mark.parametrize("names", [NAMES, NAMES[:-1], ["y", *(f"feature_{k}" for k in range(39))]])
@pytest.mark.parametrize("impl", ["reference", "optimized"])
def test_near_misses_of_criteos_layout_get_the_list_too(cli, names, impl):
    rows = [[row[0], *(f"0.{k}5" for k in range(13)), *row[14 : len(names)]] for row in random_rows(50)]
    Path("train.csv").write_bytes(as_text([names, *rows], ","))
    assert listed(cli.criteo("dataset.path=train.csv", f"impl={impl}")) == f"[{','.join(names)}]"


@pytest.mark.parametrize("option", ["separate_missing=true", "dense=[]", "categorical=[]", "dense_transform=log1p"])
@pytest.mark.slow
def test_the_sweep_passes_and_predict_encodes_as_training_did(cli, option):
    write("log.csv", "yxab", rows := made_up())
    sweep = cli.criteo("-m", "impl=reference,optimized,checked", "dataset.path=log.csv", *KEYS, f"dataset.{option}")
    assert {pair["verdict"] for pair in sweep.succeeded().pairs} <= {"identical", "equivalent"}
    write("new.csv", "bax", [row[:0:-1] for row in rows[270:]])
    cli.run("predict", sweep.folder / "1", "new.csv", "--output", "scores.csv").succeeded()
    found = np.genfromtxt("scores.csv", names=True)["probability"]
    loss = log_loss(np.log(found / (1 - found)), [row[0] for row in rows[270:]])
    assert loss == pytest.approx(sweep.result("1")["metrics"]["test/log_loss"], rel=1e-5)


def test_predict_takes_any_format_and_doubts_other_spellings(cli):
    write("log.csv", "yxab", rows := made_up())
    run = cli.criteo("dataset.path=log.csv", *KEYS).succeeded()
    expected, said = scores(cli, run, "log.csv")
    assert "knows none" not in said
    pyarrow.parquet.write_table(pyarrow.csv.read_csv("log.csv"), "log.parquet")
    np.testing.assert_array_equal(scores(cli, run, "log.parquet")[0], expected)
    write("floats.csv", "yxab", [["?", x, a, b and f"{b}.0"] for _, x, a, b in rows])
    np.testing.assert_array_equal(scores(cli, run, "floats.csv")[0], expected)
    write("padded.csv", "yxab", [["?", x, a, b and f"0{b}"] for _, x, a, b in rows])
    assert "knows none of this file's ids in b." in scores(cli, run, "padded.csv")[1]
    write("short.csv", "xa", [row[1:3] for row in rows])
    cli.run("predict", run.folder, "short.csv", "--output", "out").refused("has no column b")
    given = cli.criteo(f"dataset.store={run.result()['data']['store']}").succeeded()
    assert given.result()["weights_sha256"] == run.result()["weights_sha256"]


def test_the_recipe_for_criteo_x1_runs(cli):
    Path("x1").mkdir()
    for seed, name in enumerate(["train", "valid", "test"]):
        rows = [[r[0], *["0.5"] * 13, *(str(int(x or "0", 16)) for x in r[14:])] for r in random_rows(40 + seed, seed)]
        write(f"x1/{name}.csv", NAMES, rows)
    run = cli.train("experiment=criteo_x1", "dataset.path=x1").succeeded()
    assert "train: train.csv; val: valid.csv; test: test.csv." in run.err


@pytest.mark.parametrize(
    ("keys", "text"),
    [([], "x,a,b\n1,u,v\n,,\n1,u,v\n"), (["dataset.dense=[]", "dataset.categorical=[a]"], "a\nu\n\nu\n")],
)
def test_a_row_without_values_is_scored_in_its_place(cli, keys, text):
    write("log.csv", "yxab", made_up())
    run = cli.criteo("dataset.path=log.csv", *KEYS, *keys).succeeded()
    Path("new.csv").write_text(text)
    cli.run("predict", run.folder, "new.csv", "--output", "scores.csv").succeeded()
    first, empty, last = np.genfromtxt("scores.csv", names=True)["probability"]
    assert first == pytest.approx(last)
    assert 0 < empty < 1


def test_columns_that_the_demo_data_lacks_need_a_path(cli):
    assert "dataset.path must be set, since the demo data has no column click." in cli.train("experiment=avazu").err


def test_avazus_sample_trains_and_is_scored(cli, shared):
    path = shared / "data/clicks/avazu_sample.csv"
    names = path.read_text().splitlines()[0].split(",")
    assert listed(cli.criteo(f"dataset.path={path}")) == f"[{','.join(names)}]"
    found, _ = scores(cli, cli.train("experiment=avazu", f"dataset.path={path}").succeeded(), path)
    assert len(found) == 100
    assert len(set(found)) > 30


def test_kaggles_rows_under_other_names_are_learned(cli, shared):
    rows = [line.split("\t") for line in (shared / "data/criteo/kaggle_train_10k.tsv").read_text().splitlines()]
    dense, ids = [f"count_{k}" for k in range(13)], [f"field_{k}" for k in range(26)]
    respelled = [[r[0], *(x and int(x) * 0.75 for x in r[1:14]), *(x and f"id, {x}" for x in r[14:])] for r in rows]
    write("log.csv", ["hit", *dense, *ids], respelled)
    keys = ["dataset.label=hit", f"dataset.dense=[{','.join(dense)}]", f"dataset.categorical=[{','.join(ids)}]"]
    sweep = cli.criteo("-m", "impl=reference,optimized", "dataset.path=log.csv", "dataset.split=[0.8,0.2,0.0]", *keys)
    assert sweep.succeeded().pair["verdict"] in ("identical", "equivalent")
    assert sweep.result("1")["metrics"]["val/auc"] >= 0.72
