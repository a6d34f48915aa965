import csv
import json
import re

import numpy as np
import pytest

from fastexp import InputError
from fastexp.metrics import min_detection_cost, trial_scores
from fastexp.metrics.trials import read_trials

HEADER = {"one": "label", "word": "target", "a": "enrol", "b": "test", "dashed_a": "enrol", "dashed_b": "test"}


def by_counting(scores, targets):
    """The two rates at every threshold, and from those the metrics."""
    rates = [(np.mean(scores[targets] <= t), np.mean(scores[~targets] > t)) for t in sorted({*scores})]
    eer = np.mean(min(rates, key=lambda pair: abs(pair[0] - pair[1])))
    costs = {f"min_dcf@{p}": min(frr + (1 - p) / p * far for frr, far in [(0, 1), *rates]) for p in (0.01, 0.05)}
    return {"eer": eer, **costs, "trials": len(scores), "targets": targets.sum()}


def test_the_detection_cost_by_hand():
    scores, targets = [0.9, 0.6, 0.4, 0.7, 0.3, 0.2, 0.1], [1, 1, 1, 0, 0, 0, 0]
    assert [min_detection_cost(scores, targets, p) for p in (0.01, 0.5)] == pytest.approx([2 / 3, 0.25])
    assert [min_detection_cost([0, 1], [1, 0], p) for p in (0.01, 0.9)] == pytest.approx([1, 1])
    assert np.isnan(min_detection_cost([0, 1], [1, 1]))


@pytest.mark.parametrize(
    "form",
    [
        "{one} {a}.m4a {b}.m4a",
        "{one}\t{a}.wav\t{b}.wav\r",
        "{a} {b} {word}",
        "{dashed_a}  {dashed_b} {word}\n",
        "{one},{a},{b}",
        '{one} "{a}" "{b}"',
    ],
)
@pytest.mark.parametrize("has_header", [False, True])
def test_each_form_of_a_list_gives_the_count(tmp_path, form, has_header):
    generator = np.random.default_rng(0)
    names, speakers = [f"id{k % 5}/video/{k // 5}" for k in range(40)], np.arange(40) % 5
    points = np.eye(5)[speakers] + generator.normal(0, 0.6, (40, 5))
    pairs = np.array([(a, b) for a in range(40) for b in range(a)])
    targets, units = speakers[pairs[:, 0]] == speakers[pairs[:, 1]], points / np.linalg.norm(points, axis=1)[:, None]
    lines = [
        form.format(
            a=names[a],
            b=names[b],
            one=int(same),
            word="target" if same else "nontarget",
            dashed_a=names[a].replace("/", "-"),
            dashed_b=names[b].replace("/", "-"),
        )
        for (a, b), same in zip(pairs, targets, strict=True)
    ]
    (tmp_path / "trials").write_text("\n".join([re.sub(r"\.\w+", "", form.format(**HEADER))] * has_header + lines))
    found = trial_scores(tmp_path / "trials", {f"aac/{name}.m4a": x for name, x in zip(names, points, strict=True)})
    assert found == pytest.approx(by_counting((units[pairs[:, 0]] * units[pairs[:, 1]]).sum(1), targets))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("1 a/0 b/0\n0 a/0\n", "line 2"),
        ("1 a/0 b/0\n1 a/0 a/0\n", "both kinds"),
        ("1 a/0 b/0\n0 a/0 c/0\n", "not there: c/0"),
        ("1 a/0 b/0\n0 a/0 0\n", "several clips"),
        ("1 a/0 b/0\n0 a/0 zero\n", "zero is zero"),
    ],
)
def test_bad_lists(tmp_path, text, words):
    (tmp_path / "trials").write_text(text)
    with pytest.raises(InputError, match=words):
        trial_scores(tmp_path / "trials", {"a/0.wav": [1, 0], "b/0.wav": [1, 1], "zero.wav": [0, 0]})


def test_a_header_gives_the_order_of_the_columns(tmp_path):
    (tmp_path / "trials.csv").write_text("test;remark;label;enrol\nb;;TRUE;a\nc;hard;FALSE;a\n")
    trials = read_trials(tmp_path / "trials.csv")
    assert (trials.names, trials.pairs.tolist(), trials.targets.tolist()) == (["a", "b", "c"], [[0, 1], [0, 2]], [1, 0])


def test_predict_scores_trials_over_fsdds_speakers(cli, shared, tmp_path):
    table = shared / "data/clips/fsdd/clips.csv"
    run = cli.clips(
        f"dataset.path={table}", "dataset.label_column=speaker", "dataset.sample_rate=8000", "dataset.limit=96"
    )
    rows = [row for row in csv.DictReader(table.read_text().splitlines()) if row["split"] == "test"][::6]
    pairs = [(a, b) for k, a in enumerate(rows) for b in rows[:k]]
    targets = np.array([a["speaker"] == b["speaker"] for a, b in pairs])
    lines = (f"{int(same)} {a['path']} {b['path']}\n" for (a, b), same in zip(pairs, targets, strict=True))
    (trials := tmp_path / "trials.txt").write_text("".join(lines))
    (tmp_path / "some.csv").write_text("\n".join(["path", *(row["path"] for row in rows)]))
    cli.run("predict", run.folder, "some.csv", f"task.audio_path={table.parent}", "--output", "all.npz").succeeded()
    units = {path: x / np.linalg.norm(x) for path, x in zip(*np.load("all.npz").values(), strict=True)}
    scores = np.array([units[a["path"]] @ units[b["path"]] for a, b in pairs])

    done = cli.run("predict", run.folder, table.parent, f"task.trials_path={trials}", "--output", "s.txt").succeeded()
    assert json.loads(done.out) == pytest.approx(by_counting(scores, targets))
    np.testing.assert_allclose(np.loadtxt("s.txt", usecols=2), scores, atol=1e-5)
    cli.run("predict", run.folder, trials, "--output", "s.csv").refused("task.trials_path")
    cli.run("predict", run.folder, table, f"task.trials_path={trials}", "--output", trials).refused("overwrite")
