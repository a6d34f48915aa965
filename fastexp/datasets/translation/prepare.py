"""Filling a store with a corpus: assigning its sentence pairs to splits, and tokenising them."""

import re
import unicodedata
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, combinations, compress, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from fastexp.datasets.splits import held_out
from fastexp.datasets.translation.corpus import Corpus
from fastexp.datasets.translation.texts import Fields, SentencePair, Text, read_dictionary
from fastexp.datasets.translation.vocabulary import (
    MAX_SIZE,
    MAX_TRAINING_BYTES,
    UNKNOWN,
    Encoded,
    ListedPieces,
    Segmentation,
    SentencePieces,
    Tokenising,
    Vocabulary,
    join,
)
from fastexp.features.ids.strings import Strings
from fastexp.formats.text import MAX_LINE_BYTES
from fastexp.storage.writer import StoreWriter
from fastexp.support.errors import InputError
from fastexp.support.terminal import progress

# Assigning the sentence pairs of a corpus to splits. Each file is parsed once, into a spool that is quick to read.

MAX_HELD_OUT = 1000
MOST_IN_A_GROUP = 10
"""A sentence that is repeated more often stays in training, since it would outweigh the rest of validation."""
PAIRS_PER_BLOCK, CHARACTERS_PER_BLOCK = 1 << 14, 1 << 23
SCHEMA = pa.schema({"sentence": pa.string()})


@dataclass(frozen=True)
class Selection:
    """Some of the non-empty sentence pairs of validated files."""

    text: Text
    spool: Path
    is_kept: NDArray[np.bool_]
    """For each pair in the spool."""
    n_empty: int = 0

    @property
    def size(self) -> int:
        return int(self.is_kept.sum())

    def blocks(self) -> Iterator[Strings]:
        """Yield sentences, each source followed by its target."""
        with pa.OSFile(str(self.spool)) as file:
            start = 0
            for batch in pa.ipc.open_stream(file):
                is_kept = self.is_kept[start : (start := start + len(batch) // 2)]
                if is_kept.any():
                    yield batch[0] if is_kept.all() else batch[0].filter(is_kept.repeat(2))

    def read(self) -> Iterator[SentencePair]:
        for block in self.blocks():
            sentences = block.to_pylist()
            yield from zip(sentences[::2], sentences[1::2], strict=True)

    def only(self, which: slice | list[int] | NDArray[np.bool_]) -> "Selection":
        """Return a part of it. `which` indexes this selection's own pairs."""
        is_kept = np.zeros_like(self.is_kept)
        is_kept[np.flatnonzero(self.is_kept)[which]] = True
        return replace(self, is_kept=is_kept)


def select(
    corpus: Corpus, fields: Fields, limit: int | None, notes: list[str], scratch: Path
) -> tuple[dict[str, Selection], Selection]:
    """Return the splits, and the pairs for the vocabulary: the original ones, so distillation does not change it."""

    def note(text: str) -> None:
        if text not in notes:
            notes.append(text)

    splits = {split: _spool(text, text.read(note), limit, scratch / split) for split, text in corpus.texts.items()}
    fields.check_found({split: pairs.size for split, pairs in splits.items()})
    for split in ("val", "test"):  # A column of splits need not name each.
        if split in splits and not splits[split].size and splits[split].text.is_by_column:
            del splits[split]
    distilled = splits.pop("distilled", None)
    real = splits["train"] if "train" in splits or not distilled else distilled
    if "val" not in splits:
        kind = "training" if not distilled else "distilled" if real is distilled else "real training"
        real, splits["val"] = _hold_out(real)
        note(f"There are no validation files, so {splits['val'].size:,} {kind} pairs are held out.")
        distilled = distilled and distilled.only(~_are_among(distilled, splits["val"]))
    splits.pop("train", None)
    splits = {"train": distilled or real, **dict(sorted(splits.items(), reverse=True))}
    for earlier, later in combinations(splits, 2):
        if n_repeated := int(_are_among(splits[earlier], splits[later]).sum()):
            note(f"{n_repeated:,} pair(s) of {earlier} have a source that {later} has too, which flatters its scores.")
    return splits, real


def _spool(text: Text, pairs: Iterator[SentencePair], limit: int | None, path: Path) -> Selection:
    # It reads past `limit`, since a missing line shows only at the end of a file.
    n_read = size = 0
    with progress(f"Reading {text.files[0].name}", None) as advance, pa.ipc.new_stream(str(path), SCHEMA) as spool:
        for block in _blocks(islice(pairs, limit)):
            sentences = pa.array(block, pa.string())
            lengths = np.asarray(pc.binary_length(sentences))
            if lengths.max() > MAX_LINE_BYTES:
                raise InputError(f"{text}, pair {n_read + lengths.argmax() // 2 + 1}: longer than the limit of 1 MiB.")
            is_whole = (lengths[::2] > 0) & (lengths[1::2] > 0)
            spool.write(
                pa.record_batch([sentences if is_whole.all() else sentences.filter(is_whole.repeat(2))], SCHEMA)
            )
            n_read, size = n_read + len(is_whole), size + int(is_whole.sum())
            advance(len(is_whole), "")
        for _ in pairs:
            pass
    return Selection(text, path, np.ones(size, bool), n_read - size)


def _blocks(pairs: Iterable[SentencePair]) -> Iterator[list[str]]:
    block: list[str] = []
    n_characters = 0
    for pair in pairs:
        block += pair
        n_characters += len(pair[0]) + len(pair[1])
        if n_characters > CHARACTERS_PER_BLOCK or len(block) == 2 * PAIRS_PER_BLOCK:
            yield block
            block, n_characters = [], 0
    if block:
        yield block


def _hold_out(pairs: Selection) -> tuple[Selection, Selection]:
    """Hold out whole groups of pairs that are linked by a source or a target, so that training shares no sentence."""
    digests = np.fromiter(
        (xxh3_64_intdigest(text) for block in pairs.blocks() for text in block.cast("binary").to_pylist()), np.uint64
    )
    groups = np.arange(pairs.size)
    firsts = [np.unique(side, return_index=True, return_inverse=True) for side in (digests[::2], digests[1::2])]
    links = np.concatenate([first[inverse] for _, first, inverse in firsts])
    if (links != np.tile(groups, 2)).any():
        from scipy.sparse import coo_array, csgraph  # It takes a third of a second.

        graph = coo_array((np.ones(len(links), bool), (np.tile(groups, 2), links)), (pairs.size, pairs.size))
        groups = csgraph.connected_components(graph, directed=False)[1]
    sizes = np.bincount(groups)
    if len(sizes) < 2:
        raise InputError(f"{pairs.text}: too few different sentences to train and validate. Add validation files.")
    small = np.flatnonzero(sizes <= max(MOST_IN_A_GROUP, np.median(sizes)))
    is_held = np.isin(groups, small[held_out(len(small), at_most=MAX_HELD_OUT)])
    return pairs.only(~is_held), replace(pairs.only(is_held), n_empty=0)


def _are_among(pairs: Selection, others: Selection) -> NDArray[np.bool_]:
    """Return, for each pair, whether the others have its source."""
    sources = pa.array([source for source, _ in others.read()], pa.string())
    found = (np.asarray(pc.is_in(block, sources))[::2] for block in pairs.blocks())
    return np.concatenate([np.zeros(0, bool), *found])


# Tokenising validated text into a store, a few thousand sentence pairs at a time.
# A split holds `tokens` (each pair's source and then its target, concatenated) and `lengths` (pairs, 2). Validation and
# test splits add `references`, the raw target text as UTF-8, and `reference_lengths`, since scores must not depend on
# the vocabulary.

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
