"""A compiled hash table that numbers strings. It compares them whole, so two strings never share a number.

The arena holds each string as 64-bit words: its length and code in the first, then its bytes, padded with zeros.
A slot holds 32 bits of the string's hash and its place in the arena, so a look-up misses the cache twice at most.
"""

from threading import Lock
from typing import Any

import numpy as np
import pyarrow as pa
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy import uint64 as u64
from numpy.typing import NDArray

from fastexp.features.ids.strings import Strings, buffers_of, from_buffers
from fastexp.kernels.jit import kernel, prefetch, word_at
from fastexp.support.errors import InputError
from fastexp.support.spelling import respell

ABSENT = 2**32 - 1
MAX_LOAD, MAX_WORDS, MAX_AT_ONCE = 0.5, 2**32, 1 << 16
CACHED_CODES, AHEAD = 1 << 10, 16  # With more codes, each string's slot and words are prefetched.
GOLDEN, LOW_HALF, HALF = u64(0x9E3779B97F4A7C15), u64(2**32 - 1), u64(32)

SPACE, PLUS, HASH, DOT, ZERO, LOWER_E = b" +#.0e"

Text = NDArray[np.uint8]
Offsets = NDArray[np.int64]
Words = NDArray[np.uint64]
Codes = NDArray[np.uint32]


class Interner:
    """Gives strings the codes 0, 1, 2, … as it meets them. Any thread may call `add_ids` and `find_ids`."""

    def __init__(self, strings: Strings = ()) -> None:
        self._slots = np.zeros(2, np.uint64)
        self._arena, self._n_words = np.zeros(1, np.uint64), 1  # A place of 0 marks an empty slot.
        self._places, self._n_codes = np.empty(0, np.uint32), 0
        self._lock = Lock()
        self.add(strings)

    def __len__(self) -> int:
        return self._n_codes

    def add(self, strings: Strings) -> Codes:
        """Return each string's code, which is a new one if need be."""
        return self._codes(strings, adds=True)

    def add_ids(self, strings: Strings, where: str) -> Codes:
        """Add ids, with one code for all spellings of each. `where` starts the message for a mangled one."""
        with self._lock:
            n_before = self._n_codes
            codes = self.add(strings)
            if self._n_codes == n_before:
                return codes
            # Only new strings are respelled. The arena then answers for each with the code of its plain spelling.
            new = np.arange(n_before, self._n_codes)
            odd = new[_are_odd(self.strings(new))]
            if not len(odd):
                return codes
            plain = self.add(_respelled(self.strings(odd), where))
            self._arena[self._places[odd]] = self._arena[self._places[odd]] & ~LOW_HALF | plain
            return self._codes(strings, adds=False)

    def find_ids(self, strings: Strings, where: str) -> Codes:
        """Return the code of each string as it is spelled, or else of its plain spelling, or else `ABSENT`."""
        if hasattr(strings, "dictionary"):
            return self.find_ids(strings.dictionary, where).take(np.asarray(strings.indices))
        codes = self._codes(strings, adds=False)
        absent = np.flatnonzero(codes == ABSENT)
        odd = absent[_are_odd(strings.take(absent))]
        codes[odd] = self._codes(_respelled(strings.take(odd), where), adds=False)
        return codes

    def strings(self, codes: NDArray[np.integer]) -> Strings:
        places = self._places[codes]
        offsets = np.concatenate([[0], (self._arena[places] >> HALF).cumsum(dtype=np.int64)])
        _spell(self._arena.view(np.uint8), places, offsets, text := np.empty(offsets[-1], np.uint8))
        return from_buffers(text, offsets)

    def _codes(self, strings: Strings, *, adds: bool) -> Codes:
        if hasattr(strings, "dictionary"):
            return self._codes(strings.dictionary, adds=adds).take(np.asarray(strings.indices))
        codes = np.empty(len(strings), np.uint32)
        for start in range(0, len(strings), MAX_AT_ONCE):
            text, offsets = buffers_of(strings[start : start + MAX_AT_ONCE])
            own = codes[start : start + MAX_AT_ONCE]
            if adds:
                self._make_room(len(own), 2 * len(own) + len(text) // 8)
            _hash(text, offsets, own)
            self._n_codes, self._n_words = _probe(
                self._slots, self._arena, self._places, self._n_codes, self._n_words, text, offsets, own, adds
            )
        return codes

    def _make_room(self, n_codes: int, n_words: int) -> None:
        if self._n_words + n_words > MAX_WORDS:
            raise InputError(f"The distinct ids of one column exceed the limit of {MAX_WORDS >> 27} GiB.")
        self._arena = _with_room(self._arena, self._n_words, n_words)
        self._places = _with_room(self._places, self._n_codes, n_codes)
        if (needed := int((self._n_codes + n_codes) / MAX_LOAD)) > len(self._slots):
            smaller, self._slots = self._slots, np.zeros(1 << min(needed.bit_length(), 32), np.uint64)
            _move(smaller, self._slots)


def _respelled(strings: Strings, where: str) -> Strings:
    try:
        return pa.array(map(respell, strings.to_pylist()), pa.large_string())
    except InputError as error:
        raise InputError(f"{where} {error}") from None


def _are_odd(strings: Strings) -> NDArray[np.bool_]:
    """Return a mask with all the strings that `respell` would change or refuse, and few others."""
    is_odd = np.zeros(len(strings), bool)
    _mark_odd(*buffers_of(strings), is_odd)
    return is_odd


@kernel
def _mark_odd(text: Text, offsets: Offsets, is_odd: NDArray[np.bool_]) -> None:
    for k in range(len(is_odd)):
        own = text[offsets[k] : offsets[k + 1]]
        if len(own):
            found = own[0] <= SPACE or own[-1] <= SPACE or own[0] == HASH
            found |= len(own) > 2 and own[-2] == DOT and own[-1] == ZERO
            found |= 4 <= len(own) <= 5 and own[-1] | 0x20 == LOWER_E
            for byte in own:
                found |= (byte >= 0x80) | (byte == PLUS)
            is_odd[k] = found


def _with_room(array: NDArray[Any], n_used: int, n_more: int) -> NDArray[Any]:
    if n_used + n_more <= len(array):
        return array
    larger = np.empty(2 * (n_used + n_more), array.dtype)  # Pages take no memory until they are written.
    larger[:n_used] = array[:n_used]
    return larger


@kernel
def _last_word(text: Text, at: Any, stop: Any) -> Any:
    """Load the 0 to 8 bytes before `stop`, padded with zeros. Bytes before `at` may be read, but none after `stop`."""
    if stop >= u64(8):
        half_shift = u64(4) * (u64(8) - (stop - at))  # A shift by all 64 bits is undefined.
        return word_at(text, stop - u64(8)) >> half_shift >> half_shift
    word = u64(0)
    for k in range(stop - at):
        word |= u64(text[at + u64(k)]) << u64(8) * u64(k)
    return word


@kernel
def _home(slots: Words, hashed: Any) -> Any:
    return u64(hashed) >> u64(32 - trailing_zeros(len(slots)))


@kernel
def _hash(text: Text, offsets: Offsets, hashes: Codes) -> None:
    for k in range(len(hashes)):
        at, stop = u64(offsets[k]), u64(offsets[k + 1])
        hashed = stop - at
        while at + u64(8) < stop:
            hashed = _mix(hashed ^ word_at(text, at))
            at += u64(8)
        hashes[k] = _mix(hashed ^ _last_word(text, at, stop)) * GOLDEN >> HALF


@kernel
def _mix(word: Any) -> Any:
    word *= GOLDEN
    return word ^ word >> HALF


@kernel
def _holds(arena: Words, place: Any, text: Text, at: Any, stop: Any) -> bool:
    if arena[place] >> HALF != stop - at:
        return False
    differences = u64(0)
    while at + u64(8) < stop:
        place += u64(1)
        differences |= arena[place] ^ word_at(text, at)
        at += u64(8)
    return bool(differences | arena[place + u64(1)] ^ _last_word(text, at, stop) == 0)


@kernel
def _slot(slots: Words, arena: Words, hashed: Any, text: Text, at: Any, stop: Any) -> Any:
    """Return the string's slot, or the empty one where it belongs."""
    slot = _home(slots, hashed)
    while slots[slot]:
        if slots[slot] >> HALF == hashed and _holds(arena, slots[slot] & LOW_HALF, text, at, stop):
            break
        slot = (slot + u64(1)) & u64(len(slots) - 1)
    return slot


@kernel
def _probe(
    slots: Words,
    arena: Words,
    places: Codes,
    n_codes: int,
    n_words: int,
    text: Text,
    offsets: Offsets,
    codes: Codes,
    adds: bool,
) -> tuple[int, int]:
    """Replace the hashes in `codes` with codes. Return the new numbers of codes and of the arena's words."""
    last = len(codes) - 1
    for k in range(len(codes)):
        if n_codes > CACHED_CODES:
            prefetch(slots, _home(slots, codes[u64(min(k + 2 * AHEAD, last))]))
            prefetch(arena, slots[_home(slots, codes[u64(min(k + AHEAD, last))])] & LOW_HALF)
        hashed, at, stop = u64(codes[k]), u64(offsets[k]), u64(offsets[k + 1])
        slot = _slot(slots, arena, hashed, text, at, stop)
        if slots[slot]:
            codes[k] = arena[slots[slot] & LOW_HALF] & LOW_HALF
        elif not adds:
            codes[k] = ABSENT
        else:
            slots[slot], arena[n_words] = hashed << HALF | u64(n_words), (stop - at) << HALF | u64(n_codes)
            codes[k], places[n_codes] = n_codes, n_words
            n_codes, n_words = n_codes + 1, n_words + 1
            while at + u64(8) < stop:
                arena[n_words] = word_at(text, at)
                at += u64(8)
                n_words += 1
            arena[n_words] = _last_word(text, at, stop)
            n_words += 1
    return n_codes, n_words


@kernel
def _move(old: Words, slots: Words) -> None:
    for entry in old:
        if entry:
            slot = _home(slots, entry >> HALF)
            while slots[slot]:
                slot = (slot + u64(1)) & u64(len(slots) - 1)
            slots[slot] = entry


@kernel
def _spell(arena: Text, places: Codes, offsets: Offsets, text: Text) -> None:
    for k in range(len(places)):
        first = 8 * (np.int64(places[k]) + 1)
        for at in range(offsets[k + 1] - offsets[k]):
            text[offsets[k] + at] = arena[first + at]
