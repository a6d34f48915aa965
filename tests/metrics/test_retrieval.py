import math

import numpy as np
import pytest

from fastexp.metrics import (
    equal_error_rate,
    pairwise_equal_error_rate,
    retrieval,
    retrieval_scores,
)
from fastexp.metrics import retrieval as ranking


@pytest.mark.parametrize("case", ["loo", "ragged", "query_gallery", "fsdd"])
@pytest.mark.parametrize("offset", [0, 1e6])
def test_golden_retrieval(golden, monkeypatch, case, offset):
    monkeypatch.setattr(retrieval, "BLOCK_ELEMENTS", 1000)
    saved = np.load(golden(f"clips/retrieval_{case}.npz"))
    roles = {key: saved[key] for key in ("is_query", "is_gallery")}
    found = retrieval_scores(saved["embeddings"] + offset, saved["labels"], ks=saved["ks"], **roles)
    assert list(found.values()) == pytest.approx(
        [float(saved["map_at_r"]), float(saved["r_precision"]), *saved["cmc"], 0], abs=1e-6
    )


@pytest.mark.parametrize("case", ["smooth", "ties"])
def test_golden_equal_error_rate(golden, case):
    saved = np.load(golden(f"clips/verification_{case}.npz"))
    assert equal_error_rate(saved["scores"], saved["targets"]) == pytest.approx(saved["eer_speechbrain"], abs=1e-6)


def test_pairs_in_bins_give_the_exact_rate(monkeypatch):
    generator = np.random.default_rng(0)
    labels = generator.integers(5, size=200)
    points = generator.normal(size=(200, 4)) + labels[:, None]
    first, second = np.triu_indices(200, 1)
    exact = equal_error_rate(-np.linalg.norm(points[first] - points[second], axis=1), labels[first] == labels[second])
    monkeypatch.setattr(retrieval, "BLOCK_ELEMENTS", 9000)
    assert pairwise_equal_error_rate(points, labels) == pytest.approx(exact, abs=1e-12)
    monkeypatch.setattr(retrieval, "EXACT_UP_TO_PAIRS", 0)
    assert pairwise_equal_error_rate(points, labels) == pytest.approx(exact, abs=2e-4)


def test_collapsed_embeddings_score_badly_in_any_order():
    assert retrieval_scores(np.ones((6, 2)), list("aaabbb"))["map@r"] == 0
    assert pairwise_equal_error_rate(np.ones((6, 2)), list("aaabbb")) == 0.5


def test_queries_with_nothing_to_find_are_counted():
    scores = retrieval_scores([[0.0], [1], [9]], [0, 0, 1], ks=(1, 50))
    assert scores == {"map@r": 1, "r_precision": 1, "cmc@1": 1, "cmc@50": 1, "lone_queries": 1}
    assert math.isnan(retrieval_scores([[0.0], [1]], [0, 1])["map@r"])
    assert math.isnan(retrieval_scores([[0.0], [np.nan]], [0, 0])["map@r"])
    assert math.isnan(pairwise_equal_error_rate([[0.0], [1]], [0, 1]))


@pytest.mark.parametrize("shape", ["plain", "grid", "tight clusters", "outlier", "huge", "tiny", "collapsed"])
def test_a_shortlist_in_float32_changes_no_score(monkeypatch, shape):
    generator = np.random.default_rng(0)
    labels = generator.integers(300, size=1003)
    points = generator.normal(size=(300, 6))[labels] + 0.5 * generator.normal(size=(1003, 6))
    points = {
        "grid": points.round(),
        "tight clusters": 1e-4 * points + (labels % 3)[:, None],
        "outlier": points * np.where(np.arange(1003) == 5, 1e4, 1)[:, None],
        "huge": 1e25 * points,
        "tiny": 1e-25 * points,
        "collapsed": 0 * points,
    }.get(shape, points)
    roles = {"is_gallery": np.arange(1003) % 9 > 0, "ks": (1, 4)}
    monkeypatch.setattr(ranking, "SHORTLIST_UP_TO", 0)
    exact = retrieval_scores(points, labels, **roles)
    monkeypatch.setattr(ranking, "SHORTLIST_UP_TO", 1)
    monkeypatch.setattr(ranking, "TILE_COLUMNS", 300)
    assert retrieval_scores(points, labels, **roles) == exact
