"""Naming a winner."""

import json

import pytest

from fastexp.report import story, tables
from fastexp.report.files import publish
from fastexp.runs.comparison import compare_folders


@pytest.mark.parametrize(
    ("others", "words"),
    [
        ([0.49, 0.69, 0.595], "The winner is optimizer.lr=0.2"),  # The seeds move both alike.
        ([0.52, 0.65, 0.59], "could be as good: optimizer.lr=0.1"),
        ([0.1], "One seed cannot tell"),
    ],
)
def test_a_lead_is_clear_only_over_paired_seeds(make_run, tmp_path, others, words):
    for lr, scores in [(0.1, others), (0.2, [0.5, 0.7, 0.607])]:
        for seed, score in enumerate(scores):
            make_run(f"{lr}-{seed}", "optimized", lr=lr, seed=seed, scores=[score])
    (winner,) = story.winners(compare_folders([tmp_path]))
    assert words in winner


def test_the_time_to_the_score_that_all_reach(make_run, tmp_path):
    make_run("slow", "optimized", [2.0] * 20, lr=0.1, scores=[0.5, 0.6, 0.7, 0.9])
    make_run("quick", "optimized", [1.0] * 20, lr=0.2, scores=[0.5, 0.8, 0.7, 0.6])
    make_run("failed", "optimized", lr=0.3, scores=[0.99], status="failed")
    report = compare_folders([tmp_path])
    (table,) = tables.rankings(report)
    assert table.headers[1:] == ["val/auc", "samples/s", "seconds to 0.8"]
    assert [row[1:] for row in table.rows] == [["0.9000", "4", "40"], ["0.8000", "8", "10"]]
    publish(report, tmp_path)
    assert json.loads((tmp_path / "comparison.json").read_text())["ranking"] == ["slow", "quick"]
    assert "seconds of training" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_lower_can_be_better_and_other_validation_sets_are_ranked_apart(make_run, tmp_path):
    for name, score, n_items in [("a", 0.3, 10), ("b", 0.2, 10), ("c", 0.1, 99)]:
        data = {"splits": {"val": n_items}, "synthetic": False}
        make_run(name, "optimized", lr=score, scores=[score], maximizes=False, data=data)
    rankings, _ = compare_folders([tmp_path]).rankings
    assert [[run.folder.path.name for run in ranking.best_first] for ranking in rankings] == [["b", "a"], ["c"]]
