"""MAP@R of 50,000 embeddings in six classes, and the equal error rate of four million trials."""

import time

import numpy as np

from benchmarks.scorecard import Scorecard, main
from fastexp.metrics import equal_error_rate, retrieval_scores
from fastexp.support.memory import own_peak_rss_mb


def run(card: Scorecard) -> None:
    generator = np.random.default_rng(0)
    labels = generator.integers(6, size=50_000)
    embeddings = (generator.normal(size=(6, 64))[labels] / 2 + generator.normal(size=(50_000, 64))).astype(np.float32)
    start = time.perf_counter()
    retrieval_scores(embeddings, labels)
    card.figure("MAP@R of 50,000 embeddings in six classes", time.perf_counter() - start, " s")
    card.figure("", own_peak_rss_mb(), " MiB", at_most=1000)

    targets = generator.integers(2, size=4_000_000)
    scores, start = targets + generator.normal(size=len(targets)), time.perf_counter()
    equal_error_rate(scores, targets)
    card.figure("The equal error rate of four million trials", time.perf_counter() - start, " s", at_most=10)


if __name__ == "__main__":
    main(run)
