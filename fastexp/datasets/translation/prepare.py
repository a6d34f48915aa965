"""From checked text to a token store, a few thousand pairs at a time.

A split holds `tokens` (each pair's source and then its target, end to end) and `lengths` (pairs, 2). Validation and
test splits add `references`, the raw target text as UTF-8, and `reference_lengths`, since scores must not depend on
the vocabulary.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np

from fastexp.datasets.translation.corpus import ParallelText
from fastexp.datasets.translation.vocabulary import MAX_TRAINING_BYTES, UNKNOWN, Vocabulary
from fastexp.storage import StoreWriter
from fastexp.support.errors import InputError
from fastexp.support.terminal import progress

PAIRS_PER_BLOCK = 4096
MAX_VOCABULARY_PAIRS = 250_000
HELD_OUT_SHARE, MAX_HELD_OUT = 0.05, 1000

Pair = tuple[str, str]


class Selection:
    """Some of a text's pairs: all but those at `positions`, or only those."""

    def __init__(self, text: ParallelText, positions: frozenset[int] = frozenset(), *, only: bool = False) -> None:
        self.text, self._positions, self._only = text, positions, only
        self.n_blank = 0 if only else text.n_lines - text.n_pairs

    def __len__(self) -> int:
        return len(self._positions) if self._only else self.text.n_pairs - len(self._positions)

    def __iter__(self) -> Iterator[Pair]:
        return (pair for position, pair in enumerate(self.text) if (position in self._positions) == self._only)


def fill_store(
    store: StoreWriter,
    files: dict[str, Path],
    *,
    vocab_size: int,
    character_coverage: float,
    max_length: int,
    limit: int | None,
) -> dict[str, int]:
    splits = {
        split: Selection(ParallelText.check(files[f"{split}/source"], files[f"{split}/target"], limit))
        for split in ("train", "val", "test")
        if f"{split}/source" in files
    }
    if "val" not in splits:
        splits["train"], splits["val"] = _hold_out(splits["train"].text)
        store.notes.append(f"There are no validation files, so {len(splits['val']):,} training pairs are held out.")

    vocabulary = Vocabulary.train(_vocabulary_sample(splits["train"]), vocab_size, character_coverage)
    store.put("vocabulary", vocabulary.model)
    store.info.update(vocab_size=len(vocabulary), max_length=max_length)
    return {split: _write_split(store, split, pairs, vocabulary, max_length) for split, pairs in splits.items()}


def _hold_out(text: ParallelText) -> tuple[Selection, Selection]:
    if text.n_pairs < 2:
        raise InputError(f"{text.source} and {text.target} hold too few pairs to train and validate: {text.n_pairs}.")
    count = min(max(int(text.n_pairs * HELD_OUT_SHARE), 1), MAX_HELD_OUT)
    # RandomState, unlike Generator, promises the same draws in every version of NumPy.
    positions = frozenset(np.random.RandomState(0).choice(text.n_pairs, count, replace=False).tolist())
    return Selection(text, positions), Selection(text, positions, only=True)


def _vocabulary_sample(pairs: Selection) -> list[str]:
    """Evenly spaced pairs, which bound the memory that SentencePiece takes."""
    stride = max(-(-len(pairs) // MAX_VOCABULARY_PAIRS), 1)
    sentences = chain.from_iterable(islice(pairs, 0, None, stride))
    sample = [sentence for sentence in sentences if len(sentence.encode()) <= MAX_TRAINING_BYTES]
    if not any(character.isprintable() for sentence in sample for character in sentence):
        raise InputError(f"{pairs.text.source} and {pairs.text.target} hold no pair of sentences to train on.")
    return sample


def _write_split(store: StoreWriter, split: str, pairs: Selection, vocabulary: Vocabulary, max_length: int) -> int:
    dtype = np.uint16 if len(vocabulary) <= 1 << 16 else np.uint32
    tokens, lengths = store.array(f"{split}/tokens", dtype), store.array(f"{split}/lengths", np.int32, (2,))
    scored = split != "train"
    if scored:
        references = store.array(f"{split}/references", np.uint8)
        reference_lengths = store.array(f"{split}/reference_lengths", np.int32)

    counts = Counter(empty=pairs.n_blank)
    with progress(f"Tokenising {split}", len(pairs)) as advance:
        for block in _blocks(pairs):
            encoded = vocabulary.encode(list(chain.from_iterable(block)))
            sizes = np.array([len(sentence) for sentence in encoded], np.int32).reshape(-1, 2)
            empty = sizes.min(1) == 0
            long = ~empty & (sizes.max(1) > max_length)
            keep = ~empty if scored else ~empty & ~long  # Dropping hard sentences from a test would flatter the score.
            ids = np.fromiter(chain.from_iterable(encoded), dtype)[keep.repeat(sizes.sum(1))]
            tokens.append(ids)
            lengths.append(sizes[keep])
            if scored:
                texts = [target.encode() for (_, target), kept in zip(block, keep, strict=True) if kept]
                references.append(np.frombuffer(b"".join(texts), np.uint8))
                reference_lengths.append(np.array([len(text) for text in texts], np.int32))
            counts.update(empty=int(empty.sum()), long=int(long.sum()), unknown=int((ids == UNKNOWN).sum()))
            advance(len(block), "")

    problems = {
        "empty": "pair(s) with an empty side skipped",
        "long": f"pair(s) over dataset.max_length={max_length} {'translated in parts' if scored else 'skipped'}",
        "unknown": "token(s) unknown to the vocabulary",
    }
    summary = ", ".join(f"{counts[problem]:,} {text}" for problem, text in problems.items() if counts[problem])
    if not len(lengths):
        raise InputError(f"{pairs.text.source} and {pairs.text.target} hold no usable pair: {summary or 'no lines'}.")
    if summary:
        store.notes.append(f"{split}: {summary}.")
    return len(lengths)


def _blocks(pairs: Iterable[Pair]) -> Iterator[list[Pair]]:
    iterator = iter(pairs)
    while block := list(islice(iterator, PAIRS_PER_BLOCK)):
        yield block
