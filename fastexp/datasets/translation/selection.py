"""Assigning the sentence pairs of a corpus to splits. Each file is parsed once, into a spool that is quick to read."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import combinations, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from fastexp.datasets.splits import held_out
from fastexp.datasets.translation.corpus import Corpus
from fastexp.datasets.translation.texts import Fields, Pair, Text
from fastexp.features.ids.strings import Strings
from fastexp.formats.text import MAX_LINE_BYTES
from fastexp.support.errors import InputError
from fastexp.support.terminal import progress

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

    def read(self) -> Iterator[Pair]:
        for block in self.blocks():
            sentences = block.to_pylist()
            yield from zip(sentences[::2], sentences[1::2], strict=True)

    def only(self, which: slice | list[int] | NDArray[np.bool_]) -> "Selection":
        """`which` indexes this selection's own pairs."""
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


def _spool(text: Text, pairs: Iterator[Pair], limit: int | None, path: Path) -> Selection:
    """It reads past `limit`, since a missing line shows only at the end of a file."""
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


def _blocks(pairs: Iterable[Pair]) -> Iterator[list[str]]:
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
