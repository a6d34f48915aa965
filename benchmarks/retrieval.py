"""MAP@R of 50,000 embeddings in six classes, and the equal error rate of four million trials."""

import sys
import time

import numpy as np

from benchmarks.harness import target
from fastexp.metrics import equal_error_rate, retrieval_scores
from fastexp.support.machine import describe_machine
from fastexp.support.memory import own_peak_rss_mb


def main() -> None:
    print(describe_machine())
    generator = np.random.default_rng(0)
    labels = generator.integers(6, size=50_000)
    embeddings = (generator.normal(size=(6, 64))[labels] / 2 + generator.normal(size=(50_000, 64))).astype(np.float32)
    start = time.perf_counter()
    print(retrieval_scores(embeddings, labels), f"in {time.perf_counter() - start:.1f} s")
    met = [target("peak of the whole process", own_peak_rss_mb(), at_most=1000, unit=" MiB")]

    targets = generator.integers(2, size=4_000_000)
    scores, start = targets + generator.normal(size=len(targets)), time.perf_counter()
    equal_error_rate(scores, targets)
    met.append(target("equal error rate", time.perf_counter() - start, at_most=10, unit=" s"))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
