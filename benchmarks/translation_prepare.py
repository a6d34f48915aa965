"""Preparing a corpus of WMT14's size, by the real command. Its words are made up, and follow Zipf's law."""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import target

N_WORDS, MEAN_LENGTH, PAIRS_PER_BLOCK = 2_000_000, 25, 50_000


def sentences(n_pairs: int, seed: int) -> Iterator[list[str]]:
    """About 150 bytes each. Rarer words are longer."""
    generator = np.random.default_rng(seed)
    syllables = generator.permutation([first + second for first in "bdfghklmnprstvwz" for second in "aeiouäö"])
    choices = (len(syllables) * generator.random((N_WORDS, 6)) ** 2).astype(int)
    words = np.array(["".join(syllables[row[: len(str(k))]]) for k, row in enumerate(choices)], object)
    for start in range(0, n_pairs, PAIRS_PER_BLOCK):
        ends = (1 + generator.gamma(3, MEAN_LENGTH / 3, min(PAIRS_PER_BLOCK, n_pairs - start)).astype(int)).cumsum()
        drawn = words[(N_WORDS ** generator.random(ends[-1])).astype(int)].tolist()
        yield [" ".join(drawn[a:b]) for a, b in pairwise([0, *ends.tolist()])]


def write_corpus(folder: Path, n_pairs: int) -> None:
    """As line-aligned files in `folder / "lines"`, and likewise in Parquet."""
    for name in ("lines", "parquet"):
        (folder / name).mkdir()
    schema = pa.schema({"translation": pa.struct({"de": pa.string(), "en": pa.string()})})
    with (
        (folder / "lines/train.de").open("w", encoding="utf-8") as german,
        (folder / "lines/train.en").open("w", encoding="utf-8") as english,
        pq.ParquetWriter(folder / "parquet/train.parquet", schema) as table,
    ):
        for block in zip(sentences(n_pairs, 0), sentences(n_pairs, 1), strict=True):
            for file, lines in zip((german, english), block, strict=True):
                file.write("\n".join(lines) + "\n")
            table.write(pa.table([pa.StructArray.from_arrays(list(block), ["de", "en"])], schema=schema))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=4_500_000)
    results = []
    with tempfile.TemporaryDirectory() as scratch:
        write_corpus(folder := Path(scratch), parser.parse_args().pairs)
        print(f"{sum(file.stat().st_size for file in folder.glob('lines/*')) / 1e9:.2f} GB of text")
        for name in ("lines", "parquet"):
            places = {"dataset.path": name, "cache_dir": "cache", "hydra.run.dir": f"run-{name}"}
            overrides = ["dataset.vocab_size=32000", *(f"{key}='{folder / path}'" for key, path in places.items())]
            subprocess.run([sys.executable, "-m", "fastexp.prepare", *overrides], check=True, capture_output=True)
            results.append(json.loads((folder / f"run-{name}/result.json").read_text()))
            print(f"{name}: {results[-1]['prepare']['time_s']:.0f} s", flush=True)
    assert len({result["data"]["fingerprint"] for result in results}) == 1, "The formats give other tokens."
    sys.exit(not all([target("memory", r["prepare"]["peak_rss_mb"], at_most=1900, unit=" MiB") for r in results]))  # noqa: C419


if __name__ == "__main__":
    main()
