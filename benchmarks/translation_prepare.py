"""Preparing a corpus of WMT14's size, by the real command. Its words are made up, and follow Zipf's law."""

from collections.abc import Iterator
from itertools import islice, pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import interleaved_times, run_command
from benchmarks.scorecard import Scorecard, main
from fastexp.datasets.translation.vocabulary import SentencePieces
from fastexp.formats.text import read_lines

N_PAIRS, N_WORDS, MEAN_LENGTH, PAIRS_PER_BLOCK = 4_500_000, 2_000_000, 25, 50_000
N_PIECES, N_TOKENISED = 32_000, 500_000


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


def tokenising_times(lines: list[str]) -> dict[str, list[float]]:
    """From strings to ids, with an empty cache of words each time. Both learn BPE from the first 100,000 lines."""
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers

    content = SentencePieces.train(lines[:100_000], N_PIECES, 1.0).content
    theirs = Tokenizer(models.BPE())
    theirs.pre_tokenizer = pre_tokenizers.Metaspace()
    theirs.train_from_iterator(lines[:100_000], trainers.BpeTrainer(vocab_size=N_PIECES, show_progress=False))
    blocks, saved = [lines[start : start + 32_768] for start in range(0, len(lines), 32_768)], theirs.to_str()

    def with_ours() -> None:
        vocabulary = SentencePieces(content)
        for block in blocks:
            vocabulary.encode_flat(pa.array(block))

    def with_theirs() -> None:
        tokenizer = Tokenizer.from_str(saved)
        for block in blocks:
            tokenizer.encode_batch_fast(block, add_special_tokens=False)

    return interleaved_times({"ours": with_ours, "theirs": with_theirs}, rounds=2)


def run(card: Scorecard) -> None:
    fingerprints = set()
    with TemporaryDirectory() as scratch:
        write_corpus(folder := Path(scratch), N_PAIRS)
        size = f"{sum(file.stat().st_size for file in folder.glob('lines/*')) / 1e9:.1f} GB"
        for name, work in [("lines", f"Preparing {N_PAIRS:,} pairs, {size} of lines"), ("parquet", "from Parquet")]:
            paths = {"dataset__path": folder / name, "cache_dir": folder / "cache"}
            result = run_command("prepare", folder / f"run-{name}", f"dataset.vocab_size={N_PIECES}", **paths)
            fingerprints.add(result["data"]["fingerprint"])
            card.figure(work, result["prepare"]["time_s"], " s")
            card.figure("", result["prepare"]["peak_rss_mb"], " MiB", at_most=1900)
        times = tokenising_times(list(islice(read_lines(folder / "lines/train.de"), N_TOKENISED)))
        card.faster(f"Tokenising {N_TOKENISED:,} lines", times["ours"], "tokenizers", times["theirs"], at_least=3)
    assert len(fingerprints) == 1, "The formats give other tokens."


if __name__ == "__main__":
    main(run)
