"""Tokenising validated text into a store, a few thousand sentence pairs at a time.

A split holds `tokens` (each pair's source and then its target, concatenated) and `lengths` (pairs, 2). Validation and
test splits add `references`, the raw target text as UTF-8, and `reference_lengths`, since scores must not depend on
the vocabulary.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Literal

import numpy as np

from fastexp.datasets.translation.corpus import Pair
from fastexp.datasets.translation.formats.data_bin import read_dictionary
from fastexp.datasets.translation.segmentation import OPENS_WORD, Segmentation, detect, join
from fastexp.datasets.translation.selection import Selection
from fastexp.datasets.translation.vocabulary import (
    MAX_SIZE,
    MAX_TRAINING_BYTES,
    UNKNOWN,
    ListedPieces,
    SentencePieces,
    Vocabulary,
)
from fastexp.storage.writer import StoreWriter
from fastexp.support.errors import InputError
from fastexp.support.terminal import progress

PAIRS_PER_BLOCK, CHARACTERS_PER_BLOCK = 4096, 1 << 23
MAX_VOCABULARY_PAIRS, MAX_VOCABULARY_BYTES = 250_000, 1 << 27
PAIRS_TO_DETECT, PAIRS_TO_BE_SURE = 1000, 100


@dataclass(frozen=True)
class Tokenising:
    vocab_size: int
    character_coverage: float
    max_length: int
    segmentation: Segmentation | Literal["auto"]


def fill_store(
    store: StoreWriter, splits: dict[str, Selection], real: Selection, options: Tokenising, model: Path | None
) -> dict[str, int]:
    """Write the vocabulary and the splits. Without a SentencePiece `model`, the vocabulary is built from `real`."""
    segmentation = _segmentation(real, splits.values()) if options.segmentation == "auto" else options.segmentation
    vocabulary: Vocabulary
    if model:
        vocabulary = SentencePieces.read(model)
        if segmentation != "none":
            store.notes.append(f"The text's pieces ({segmentation}) are joined, and cut anew by {model.name}.")
    elif segmentation == "none":
        vocabulary = SentencePieces.train(_sample(real), options.vocab_size, options.character_coverage)
    else:
        training = [real] if real is splits["train"] else [real, splits["train"]]
        vocabulary = ListedPieces.of(_pieces(training), segmentation)
        store.facts.append(
            f"The text is segmented ({segmentation}), so its {len(vocabulary):,} pieces are the vocabulary, whatever "
            "dataset.vocab_size says. Scores are of the joined pieces."
        )
    store.put("vocabulary", np.frombuffer(vocabulary.content, np.uint8))
    store.info.update(vocab_size=len(vocabulary), max_length=options.max_length)
    return {
        split: _write_split(store, split, pairs, vocabulary, segmentation, options.max_length)
        for split, pairs in splits.items()
    }


def _segmentation(real: Selection, others: Iterable[Selection]) -> Segmentation:
    def of_each_side(pairs: Selection) -> list[Segmentation]:
        if dictionaries := pairs.text.dictionaries:  # A dictionary of whole words is subword_nmt with no @@.
            opens = [any(piece[0] == OPENS_WORD for piece in read_dictionary(path)) for path in dictionaries]
            return ["sentencepiece" if any_opens else "subword_nmt" for any_opens in opens]
        return [detect(side) for side in zip(*islice(pairs.read(), PAIRS_TO_DETECT), strict=True)]

    found = {style: pairs.text for pairs in others if pairs.size >= PAIRS_TO_BE_SURE for style in of_each_side(pairs)}
    found |= dict.fromkeys(of_each_side(real), real.text)
    if len(found) > 1:
        styles = "; ".join(f"{style} in {text}" for style, text in found.items())
        raise InputError(f"The text seems to be segmented in several ways: {styles}. If not, set dataset.segmentation.")
    return next(iter(found), "none")


def _sample(pairs: Selection) -> list[str]:
    """Return the sentences of evenly spaced pairs, few enough to bound SentencePiece's memory."""
    stride = max(-(-pairs.size // MAX_VOCABULARY_PAIRS), 1)
    sample, room = [], MAX_VOCABULARY_BYTES
    for sentence in chain.from_iterable(islice(pairs.read(), 0, None, stride)):
        if (size := len(sentence.encode())) <= min(MAX_TRAINING_BYTES, room):
            sample.append(sentence)
            room -= size
    if not any(character.isprintable() for sentence in sample for character in sentence):
        raise InputError(f"{pairs.text}: no pair of sentences to train on.")
    return sample


def _pieces(selections: list[Selection]) -> set[str]:
    pieces: set[str] = set()
    for pairs in selections:
        pieces.update(*map(read_dictionary, pairs.text.dictionaries))
        for block in [] if pairs.text.dictionaries else _blocks(pairs.read()):
            pieces.update(" ".join(chain.from_iterable(block)).split())
            if len(pieces) > MAX_SIZE:
                break
        if len(pieces) > MAX_SIZE:
            raise InputError(
                f"{pairs.text}: over {MAX_SIZE:,} different pieces. Raw text needs dataset.segmentation=none."
            )
    return pieces


def _write_split(
    store: StoreWriter,
    split: str,
    pairs: Selection,
    vocabulary: Vocabulary,
    segmentation: Segmentation,
    max_length: int,
) -> int:
    dtype = np.uint16 if len(vocabulary) <= 1 << 16 else np.uint32
    tokens, lengths = store.array(f"{split}/tokens", dtype), store.array(f"{split}/lengths", np.int32, (2,))
    scored = split != "train"
    if scored:
        references = store.array(f"{split}/references", np.uint8)
        reference_lengths = store.array(f"{split}/reference_lengths", np.int32)

    counts = Counter(empty=pairs.n_empty)
    with progress(f"Tokenising {split}", pairs.size) as advance:
        for block in _blocks(pairs.read()):
            sentences = list(chain.from_iterable(block))
            if vocabulary.segmentation != segmentation:
                sentences = [join(sentence, segmentation) for sentence in sentences]
            ids, sizes = vocabulary.encode_flat(sentences)
            sizes = sizes.reshape(-1, 2)
            empty = sizes.min(1) == 0
            long = ~empty & (sizes.max(1) > max_length)
            keep = ~empty if scored else ~empty & ~long  # Dropping hard sentences from a test would flatter the score.
            ids = ids[keep.repeat(sizes.sum(1))].astype(dtype)
            tokens.append(ids)
            lengths.append(sizes[keep])
            if scored:
                texts = [
                    join(target, segmentation).encode() for (_, target), kept in zip(block, keep, strict=True) if kept
                ]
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
        raise InputError(f"{pairs.text}: no usable pair: {summary or 'no lines'}.")
    if summary:
        store.notes.append(f"{split}: {summary}.")
    return len(lengths)


def _blocks(pairs: Iterable[Pair]) -> Iterator[list[Pair]]:
    block: list[Pair] = []
    n_characters = 0
    for pair in pairs:
        block.append(pair)
        n_characters += len(pair[0]) + len(pair[1])
        if len(block) == PAIRS_PER_BLOCK or n_characters > CHARACTERS_PER_BLOCK:
            yield block
            block, n_characters = [], 0
    if block:
        yield block
