"""Tokenising text by its distinct words: each is encoded once, and compiled loops do the rest."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import uint64 as u64
from numpy.typing import NDArray

from fastexp.datasets.translation.vocabulary import Encoded
from fastexp.features.ids.interning import Codes, Interner, Offsets, Text
from fastexp.features.ids.strings import Strings, buffers_of, from_buffers
from fastexp.kernels.jit import kernel, prefetch

MAX_WORDS, MAX_IDS = 1 << 22, 1 << 25
"""The cache starts anew beyond either. In a script without spaces, every sentence is a word of its own."""
AHEAD, USUAL_IDS = 16, 4
LETTER, SPACE, MAYBE_SPACE = range(3)
KINDS = np.array([chr(byte).isspace() and byte < 0x80 for byte in range(256)], np.uint8)
KINDS[[0xC2, 0xE1, 0xE2, 0xE3]] = MAYBE_SPACE
WIDE_SPACES = np.array([chr(code).isspace() for code in range(0x4000)])
"""By code point. With `KINDS`, by byte, it cuts words exactly where `str.split` does."""


class WordCache:
    def __init__(self, encode_words: Callable[[list[str]], Encoded]) -> None:
        self._encode_words = encode_words
        self._clear()

    def encode(self, sentences: Strings) -> Encoded:
        if len(self._words) > MAX_WORDS or self._entries[len(self._words), 0] > MAX_IDS:
            self._clear()
        text, offsets = buffers_of(sentences)
        letters, starts = np.empty(len(text) + 1, np.uint8), np.empty(len(text) // 2 + len(offsets), np.int64)
        _split(text, offsets, KINDS, WIDE_SPACES, letters, starts, ends := np.empty(len(sentences), np.int64))
        codes = self._codes(from_buffers(letters, starts[: ends[-1:].sum() + 1]))
        sizes, is_altered = np.empty(len(ends), np.int32), np.empty(len(ends), bool)
        _measure(codes, ends, self._entries, sizes, is_altered)
        _gather(codes, self._entries, self._ids, ids := np.empty(sizes.sum() + USUAL_IDS, np.uint32))
        return Encoded(ids[:-USUAL_IDS], sizes, is_altered)

    def _clear(self) -> None:
        self._words, self._ids = Interner(), np.empty(0, np.uint32)
        self._entries = np.zeros((1, 2), np.uint32)
        """For each word, where its ids start, and whether it is altered. A last row says where they all end."""

    def _codes(self, words: Strings) -> Codes:
        first, codes = len(self._words), self._words.add(words)
        if (end := len(self._words)) > first:
            new, n_ids = (
                self._encode_words(self._words.strings(np.arange(first, end)).to_pylist()),
                self._entries[first, 0],
            )
            self._ids, self._entries = (
                _at_least(self._ids, n_ids + len(new.ids) + USUAL_IDS),
                _at_least(self._entries, end + 1),
            )
            self._ids[n_ids : n_ids + len(new.ids)] = new.ids
            self._entries[first + 1 : end + 1, 0] = n_ids + new.sizes.cumsum()
            self._entries[first:end, 1] = new.is_altered
        return codes


def _at_least(array: NDArray[np.uint32], n_rows: Any) -> NDArray[np.uint32]:
    return array if n_rows <= len(array) else np.concatenate([array, np.empty((n_rows, *array.shape[1:]), np.uint32)])


@kernel
def _split(
    text: Text, offsets: Offsets, kinds: Text, wide_spaces: Any, letters: Text, starts: Offsets, ends: Offsets
) -> None:
    """Copy the words to `letters`, noting where each starts, and how many there are at the end of each sentence."""
    n_letters = n_words = u64(0)
    for sentence in range(len(ends)):
        at, stop, after_space = u64(offsets[sentence]), u64(offsets[sentence + 1]), u64(1)
        while at < stop:
            letters[n_letters], starts[n_words], is_space = text[at], n_letters, u64(kinds[text[at]])
            if is_space == MAYBE_SPACE:
                code, width = u64(text[at] & 0x1F) << u64(6) | u64(text[at + u64(1)] & 0x3F), u64(1)
                if text[at] >= 0xE0:
                    code, width = code << u64(6) | u64(text[at + u64(2)] & 0x3F), u64(2)
                is_space = u64(wide_spaces[code])
                at += is_space * width
            # Without a branch, which would be mispredicted once for every word.
            n_words += after_space & ~is_space
            n_letters, after_space, at = n_letters + (is_space ^ u64(1)), is_space, at + u64(1)
        ends[sentence] = n_words
    starts[n_words] = n_letters


@kernel
def _measure(codes: Codes, ends: Offsets, entries: Codes, sizes: NDArray[np.int32], is_altered: Any) -> None:
    start = 0
    for sentence in range(len(ends)):
        size = n_altered = 0
        for code in codes[start : ends[sentence]]:
            size += entries[code + u64(1), 0] - entries[code, 0]
            n_altered += entries[code, 1]
        sizes[sentence], is_altered[sentence], start = size, n_altered > 0, ends[sentence]


@kernel
def _gather(codes: Codes, entries: Codes, known: Codes, ids: Codes) -> None:
    n_ids = u64(0)
    for k in range(len(codes)):
        prefetch(entries, codes[u64(min(k + 2 * AHEAD, len(codes) - 1))])
        prefetch(known, entries[codes[u64(min(k + AHEAD, len(codes) - 1))], 0])
        first, end = u64(entries[codes[k], 0]), u64(entries[codes[k] + u64(1), 0])
        for place in range(USUAL_IDS):  # Too many cost less than a branch, and the next word overwrites them.
            ids[n_ids + u64(place)] = known[first + u64(place)]
        for place in range(USUAL_IDS, end - first):
            ids[n_ids + u64(place)] = known[first + u64(place)]
        n_ids += end - first
