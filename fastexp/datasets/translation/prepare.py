"""Tokenising validated text into a store, a few thousand sentence pairs at a time.

A split holds `tokens` (each pair's source and then its target, concatenated) and `lengths` (pairs, 2). Validation and
test splits add `references`, the raw target text as UTF-8, and `reference_lengths`, since scores must not depend on
the vocabulary.
"""

import re
import unicodedata
from collections import Counter, deque
from collections.abc import Iterable
from itertools import chain, compress
from pathlib import Path

import numpy as np
import pyarrow as pa

from fastexp.datasets.translation.data_bin import read_dictionary
from fastexp.datasets.translation.segmentation import Segmentation, join
from fastexp.datasets.translation.selection import Selection
from fastexp.datasets.translation.tokenising import Encoded, Tokenising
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

MAX_VOCABULARY_PAIRS, MAX_VOCABULARY_BYTES = 250_000, 1 << 27
PAIRS_TO_BE_SURE = 100
RARELY_ALL_SEEN = re.compile("[\u200b-\u200f\u2e80-\ud7ff\U00010000-\U0010ffff]")
"""The large scripts of East Asia, and emoji; and the invisible marks that SentencePiece deletes, as Persian has."""


def fill_store(
    store: StoreWriter, splits: dict[str, Selection], real: Selection, options: Tokenising, model: Path | None
) -> dict[str, int]:
    """Write the vocabulary and the splits. Without a SentencePiece `model`, the vocabulary is built from `real`."""
    segmentation = options.segmentation
    if segmentation == "auto":
        segmentation = _segmentation(real, splits.values(), is_recut=model is not None)
    vocabulary: Vocabulary
    could_be_lossless = False
    if model:
        vocabulary = SentencePieces.read(model)
        if segmentation != "none":
            store.notes.append(f"The text's pieces ({segmentation}) are joined, and cut anew by {model.name}.")
    elif segmentation == "none":
        sample, would_lose = _sample(real)
        lossless = would_lose if options.lossless == "auto" else options.lossless
        pa.default_memory_pool().release_unused()
        handed_over = (sample.popleft() for _ in range(len(sample)))  # SentencePiece keeps a copy.
        vocabulary = SentencePieces.train(
            handed_over, options.vocab_size, options.character_coverage, lossless=lossless
        )
        could_be_lossless = not lossless
        if lossless:
            store.facts.append(
                "The vocabulary is lossless: it does not normalise, and spells rare characters as bytes."
            )
    else:
        training = [real] if real is splits["train"] else [real, splits["train"]]
        vocabulary = ListedPieces.of(_pieces(training), segmentation)
        store.facts.append(
            f"The text is segmented ({segmentation}), so its {len(vocabulary):,} pieces are the vocabulary, whatever "
            "dataset.vocab_size says. Scores are of the joined pieces."
        )
    if splits["train"].text.is_distilled:
        store.facts.append("The training targets are distilled. Validation and test references are not.")
    store.put("vocabulary", np.frombuffer(vocabulary.content, np.uint8))
    store.info.update(vocab_size=len(vocabulary), max_length=options.max_length)
    return {
        split: _write_split(store, split, pairs, vocabulary, segmentation, options.max_length, could_be_lossless)
        for split, pairs in splits.items()
    }


def _segmentation(real: Selection, others: Iterable[Selection], *, is_recut: bool) -> Segmentation:
    def of_each_side(pairs: Selection) -> list[Segmentation]:
        return pairs.text.segmentations(pairs.read())

    found = {style: pairs.text for pairs in others if pairs.size >= PAIRS_TO_BE_SURE for style in of_each_side(pairs)}
    found |= dict.fromkeys(of_each_side(real), real.text)
    if is_recut and found.keys() == {"none", "subword_nmt"} and found["none"].is_distilled:
        return "subword_nmt"  # The teacher wrote whole words, which joining leaves as they are.
    if len(found) > 1:
        styles = "; ".join(f"{style} in {text}" for style, text in found.items())
        raise InputError(f"The text seems to be segmented in several ways: {styles}. If not, set dataset.segmentation.")
    return next(iter(found), "none")


def _sample(pairs: Selection) -> tuple[deque[str], bool]:
    """Return the sentences of evenly spaced pairs, few enough to bound SentencePiece's memory.

    Also return whether their targets show that a vocabulary must be lossless to produce them.
    """
    stride = max(-(-pairs.size // MAX_VOCABULARY_PAIRS), 1)
    sample, room, would_lose = deque[str](), MAX_VOCABULARY_BYTES, False
    for k, sentence in enumerate(chain.from_iterable(pairs.only(slice(0, None, stride)).read())):
        if k % 2 and not would_lose and not sentence.isascii():
            is_normal = unicodedata.is_normalized("NFKC", " ".join(sentence.split()))
            would_lose = not is_normal or bool(RARELY_ALL_SEEN.search(sentence))
        if (size := len(sentence.encode())) <= min(MAX_TRAINING_BYTES, room):
            sample.append(sentence)
            room -= size
    if not any(character.isprintable() for sentence in sample for character in sentence):
        raise InputError(f"{pairs.text}: no pair of sentences to train on.")
    return sample, would_lose


def _pieces(selections: list[Selection]) -> set[str]:
    from fastexp.datasets.translation.words import WordCache  # numba would add to SentencePiece's peak.

    pieces: set[str] = set()

    def note(words: list[str]) -> Encoded:
        pieces.update(words)
        return Encoded.of([[]] * len(words), [False] * len(words))

    distinct = WordCache(note)
    for pairs in selections:
        pieces.update(*map(read_dictionary, pairs.text.dictionaries))
        for block in [] if pairs.text.dictionaries else pairs.blocks():
            distinct.encode(block)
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
    could_be_lossless: bool,
) -> int:
    dtype = np.uint16 if len(vocabulary) <= 1 << 16 else np.uint32
    tokens, lengths = store.array(f"{split}/tokens", dtype), store.array(f"{split}/lengths", np.int32, (2,))
    scored = split != "train"
    if scored:
        references = store.array(f"{split}/references", np.uint8)
        reference_lengths = store.array(f"{split}/reference_lengths", np.int32)

    counts = Counter(empty=pairs.n_empty)
    with progress(f"Tokenising {split}", pairs.size) as advance:
        for block in pairs.blocks():
            is_recut = vocabulary.segmentation != segmentation
            sentences = pa.array([join(text, segmentation) for text in block.to_pylist()]) if is_recut else block
            ids, sizes, is_altered = vocabulary.encode_flat(sentences)
            sizes = sizes.reshape(-1, 2)
            empty = sizes.min(1) == 0
            long = ~empty & (sizes.max(1) > max_length)
            keep = ~empty if scored else ~empty & ~long  # Dropping hard sentences from a test would flatter the score.
            ids = (ids if keep.all() else ids[keep.repeat(sizes.sum(1))]).astype(dtype)
            tokens.append(ids)
            lengths.append(sizes[keep])
            if scored:
                texts = [join(target, segmentation).encode() for target in compress(block.to_pylist()[1::2], keep)]
                references.append(np.frombuffer(b"".join(texts), np.uint8))
                reference_lengths.append(np.array([len(text) for text in texts], np.int32))
            counts.update(empty=int(empty.sum()), long=int(long.sum()), unknown=int((ids == UNKNOWN).sum()))
            counts.update(altered=int(is_altered[1::2][keep].sum()))
            advance(len(sizes), "")

    problems = {
        "empty": "pair(s) with an empty side skipped",
        "long": f"pair(s) over dataset.max_length={max_length} {'translated in parts' if scored else 'skipped'}",
        "unknown": "token(s) unknown to the vocabulary",
        "altered": "target(s) that the vocabulary cannot reproduce",
    }
    summary = ", ".join(f"{counts[problem]:,} {text}" for problem, text in problems.items() if counts[problem])
    if counts["altered"] and could_be_lossless:
        summary += ". dataset.lossless=true trains one that can"
    if not len(lengths):
        raise InputError(f"{pairs.text}: no usable pair: {summary or 'no lines'}.")
    if summary:
        store.notes.append(f"{split}: {summary}.")
    return len(lengths)
