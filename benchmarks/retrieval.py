"""MAP@R of 50,000 embeddings beside faiss, and verification on millions of trials."""

import time
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from numpy.typing import NDArray

from benchmarks.harness import in_fresh_process
from benchmarks.scorecard import Scorecard, main
from fastexp.metrics import equal_error_rate, retrieval_scores, trial_scores
from fastexp.support.memory import own_peak_rss_mb

N_ROWS, DIM, QUERIES_PER_SEARCH = 50_000, 64, 4096


def make_data(n_classes: int) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    generator, labels = np.random.default_rng(0), np.arange(N_ROWS) % n_classes
    centres = generator.normal(size=(n_classes, DIM)) * (0.5 if n_classes < 100 else 0.8)
    return (centres[labels] + generator.normal(size=(N_ROWS, DIM))).astype(np.float32), labels


def with_faiss(embeddings: NDArray[np.float32], labels: NDArray[np.int64]) -> float:
    import faiss

    (index := faiss.IndexFlatL2(DIM)).add(embeddings)
    n_relevant, total = np.bincount(labels)[labels] - 1, 0.0
    ranks = np.arange(1, n_relevant.max() + 1)
    for rows in np.split(np.arange(N_ROWS), range(QUERIES_PER_SEARCH, N_ROWS, QUERIES_PER_SEARCH)):
        nearest = index.search(embeddings[rows], len(ranks) + 1)[1][:, 1:]
        hits = (labels[nearest] == labels[rows, None]) & (ranks <= n_relevant[rows, None])
        total += ((hits.cumsum(1, dtype=np.int32) * hits) @ (1 / ranks) / n_relevant[rows]).sum()
    return total / N_ROWS


def measure(side: str, n_classes: int) -> tuple[float, float, float]:
    """MAP@R, seconds, and the memory added. Each side gets a process, since each has its own pool of threads."""
    data = make_data(n_classes)
    if side == "faiss":
        import_module("faiss")
    before, start = own_peak_rss_mb(), time.perf_counter()
    score = with_faiss(*data) if side == "faiss" else retrieval_scores(*data)["map@r"]
    return score, time.perf_counter() - start, own_peak_rss_mb() - before


def scoring_a_list(n_trials: int = 1_000_000, n_clips: int = 150_000) -> float:
    """Seconds, for about as many clips as VoxCeleb1-E has, with 256 dimensions."""
    generator = np.random.default_rng(0)
    names = [f"id{10_000 + k // 120}/video{k // 8:06}/{k % 8:05}.wav" for k in range(n_clips)]
    embeddings = dict(zip(names, generator.normal(size=(n_clips, 256)).astype(np.float32), strict=True))
    pairs = generator.integers(n_clips, size=(n_trials, 2)).tolist()
    with TemporaryDirectory() as scratch:
        (path := Path(scratch, "trials.txt")).write_text("".join(f"{a % 2} {names[a]} {names[b]}\n" for a, b in pairs))
        start = time.perf_counter()
        trial_scores(path, embeddings)
        return time.perf_counter() - start


def run(card: Scorecard) -> None:
    for n_classes, rounds in [(6, 1), (5000, 3)]:
        found = [[in_fresh_process(measure, side, n_classes) for side in ("ours", "faiss")] for _ in range(rounds)]
        (scores, ours, memory), (their_scores, theirs, their_memory) = np.transpose(found, (1, 2, 0)).tolist()
        np.testing.assert_allclose(scores, their_scores, atol=1e-5)
        card.faster(f"MAP@R of {N_ROWS:,} embeddings in {n_classes:,} classes", ours, "faiss", theirs, at_least=1.2)
        if n_classes < 100:  # With short rankings, neither side exceeds the peak of making the data.
            card.memory("", max(memory), "faiss", max(their_memory))

    generator = np.random.default_rng(0)
    targets = generator.integers(2, size=4_000_000)
    scores, start = targets + generator.normal(size=len(targets)), time.perf_counter()
    equal_error_rate(scores, targets)
    card.figure("The equal error rate of four million trials", time.perf_counter() - start, " s", at_most=10)
    card.figure("Reading and scoring a list of a million trials", scoring_a_list(), " s", at_most=10)


if __name__ == "__main__":
    main(run)
