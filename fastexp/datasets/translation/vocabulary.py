"""One vocabulary for both languages: a SentencePiece model, or the pieces of text that is already segmented."""

from __future__ import annotations

import io
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, compress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
import sentencepiece
from numpy.typing import NDArray

from fastexp.datasets.parallel import batched
from fastexp.support.errors import InputError
from fastexp.support.machine import usable_cores

if TYPE_CHECKING:
    from fastexp.datasets.translation.words import WordCache
    from fastexp.features.ids.strings import Strings


# Detecting and undoing subword segmentation.

Segmentation = Literal["none", "subword_nmt", "sentencepiece"]
OPENS_WORD = "▁"
CONTINUES = re.compile(r"\S@@ \S")
LEAST_SHARE = 0.05
"""The fraction of lines that must contain @@: low, as common words are not split, but above raw text's stray @@."""


def detect(lines: Sequence[str]) -> Segmentation:
    lines = [line for line in lines if line]
    if sum(OPENS_WORD in line for line in lines) > len(lines) / 2:
        return "sentencepiece"
    return "subword_nmt" if sum(bool(CONTINUES.search(line)) for line in lines) > LEAST_SHARE * len(lines) else "none"


def join(text: str, segmentation: Segmentation) -> str:
    if segmentation == "sentencepiece":
        return " ".join(text.replace(" ", "").replace(OPENS_WORD, " ").split())
    return f"{text} ".replace("@@ ", "").strip() if segmentation == "subword_nmt" else text


def whole_words(text: str, segmentation: Segmentation) -> str:
    """Return segmented text that `join` turns back into `text`."""
    return " ".join(OPENS_WORD + word for word in text.split()) if segmentation == "sentencepiece" else text


# The options of tokenising a corpus, and its result.


@dataclass(frozen=True)
class Tokenising:
    vocab_size: int
    character_coverage: float
    max_length: int
    segmentation: Segmentation | Literal["auto"]
    lossless: bool | Literal["auto"]


class Encoded(NamedTuple):
    ids: NDArray[np.uint32]
    """Of all sentences, end to end."""
    sizes: NDArray[np.int32]
    is_altered: NDArray[np.bool_]
    """Whether decoding a sentence's ids gives other words."""

    @classmethod
    def of(cls, ids: list[list[int]], is_altered: list[bool]) -> Encoded:
        sizes = np.fromiter(map(len, ids), np.int32, len(ids))
        return cls(np.fromiter(chain.from_iterable(ids), np.uint32), sizes, np.array(is_altered, bool))


BLANK, PAD, MASK, UNKNOWN = range(4)
"""Text never encodes to the first three."""
START, END = MASK, BLANK
"""Around an autoregressive model's targets, which need neither a mask nor a blank."""
N_RESERVED = 4

MAX_SIZE = 1_000_000
MAX_TRAINING_BYTES = 4192
"""SentencePiece does not learn from longer sentences."""
MAX_MODEL_BYTES = 1 << 28
N_BYTES, WORDS_AT_ONCE = 256, 128
COMPILED_FROM_BYTES = 1 << 18
"""Less text is encoded sooner than numba loads."""


class Vocabulary(ABC):
    segmentation: Segmentation = "none"
    """The segmentation that input text must already have."""

    def __init__(self, content: bytes) -> None:
        self.content = content  # serialised, as stores and checkpoints keep it

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.content,)

    @abstractmethod
    def __len__(self) -> int: ...

    def encode(self, sentences: Sequence[str]) -> list[list[int]]:
        ids, sizes, _ = self._encode_plainly(sentences)
        return [part.tolist() for part in np.split(ids, sizes.cumsum())[:-1]]

    def encode_flat(self, sentences: Strings) -> Encoded:
        if self._may_span_words or sentences.nbytes < COMPILED_FROM_BYTES:
            return self._encode_plainly(sentences.to_pylist())
        return self._words.encode(sentences)

    def decode(self, tokens: list[int]) -> str:
        """Return the text with all white space as single spaces, so that it is always one line."""
        return " ".join(self._decode([token for token in tokens if token >= UNKNOWN]).split())

    def spell(self, tokens: list[int]) -> str:
        """Return text that has this vocabulary's segmentation."""
        return self.decode(tokens)

    @property
    def _may_span_words(self) -> bool:
        return False

    def _encode_plainly(self, sentences: Sequence[str]) -> Encoded:
        """Return what `WordCache` computes: each sentence's ids, word by word, and whether any word is altered."""
        split = [sentence.split() for sentence in sentences]
        distinct = list(dict.fromkeys(chain.from_iterable(split)))
        ids, are_altered = self._encode_each(distinct)
        ids_of, altered = dict(zip(distinct, ids, strict=True)), set(compress(distinct, are_altered))
        return Encoded.of(
            [[token for word in words for token in ids_of[word]] for words in split],
            [not altered.isdisjoint(words) for words in split],
        )

    @cached_property
    def _words(self) -> WordCache:
        from fastexp.datasets.translation.words import WordCache

        return WordCache(self._encode_words)

    def _encode_words(self, words: list[str]) -> Encoded:
        return Encoded.of(*self._encode_each(words))

    @abstractmethod
    def _encode_each(self, texts: list[str]) -> tuple[list[list[int]], list[bool]]:
        """Return each text's ids, and whether decoding them gives other words."""

    @abstractmethod
    def _decode(self, tokens: list[int]) -> str: ...


class SentencePieces(Vocabulary):
    """A SentencePiece model. The ids of a model that was trained elsewhere are shifted past the reserved ids."""

    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        self._model = sentencepiece.SentencePieceProcessor(model_proto=content)
        is_ours = self._model.unk_id() == UNKNOWN and self._model.id_to_piece(BLANK) == "<blank>"
        self._offset = 0 if is_ours else N_RESERVED

    def __len__(self) -> int:
        return int(self._model.get_piece_size()) + self._offset

    @classmethod
    def read(cls, path: Path) -> SentencePieces:
        try:
            if 0 < path.stat().st_size <= MAX_MODEL_BYTES:
                return cls(path.read_bytes())
        except (RuntimeError, IndexError, UnicodeDecodeError):
            pass
        raise InputError(f"dataset.sentencepiece_path: {path} is not a SentencePiece model. Pass the .model file.")

    @classmethod
    def train(
        cls, sentences: Iterable[str], size: int, character_coverage: float, *, lossless: bool = False
    ) -> SentencePieces:
        """Byte-pair encoding with `size` pieces, or fewer if the text has no more to merge.

        A `lossless` one does not normalise, and has a further piece for each byte, to spell unknown characters.
        """
        model, n_bytes = io.BytesIO(), N_BYTES * lossless
        options: dict[str, Any] = {"normalization_rule_name": "identity", "byte_fallback": True} if lossless else {}
        try:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(sentences),
                model_writer=model,
                model_type="bpe",
                vocab_size=size + n_bytes,
                hard_vocab_limit=False,
                character_coverage=character_coverage,
                max_sentence_length=MAX_TRAINING_BYTES,
                # SentencePiece has no blank or mask. Its BOS and EOS ids serve, since text never encodes to them.
                bos_id=BLANK,
                bos_piece="<blank>",
                pad_id=PAD,
                eos_id=MASK,
                eos_piece="<mask>",
                unk_id=UNKNOWN,
                minloglevel=2,
                **options,
            )
        except RuntimeError as error:
            if needed := re.search(r"smaller than required_chars\. \d+ vs (\d+)", str(error)):
                raise InputError(
                    f"dataset.vocab_size is {size}, but the characters of the training text alone need "
                    f"{int(needed[1]) - n_bytes}. Raise it, or lower dataset.character_coverage."
                ) from error
            raise
        return cls(model.getvalue())

    @property
    def _may_span_words(self) -> bool:
        """The pieces of a model that was trained elsewhere may."""
        return self._offset > 0

    def _encode_plainly(self, sentences: Sequence[str]) -> Encoded:
        if not self._may_span_words:
            return super()._encode_plainly(sentences)
        encoded = Encoded.of(*self._encode_each(list(sentences)))
        return encoded._replace(ids=np.where(encoded.ids == self._model.unk_id(), UNKNOWN, encoded.ids + self._offset))

    def _encode_words(self, words: list[str]) -> Encoded:
        """Many at a time, which takes half as long. Where they survive, each starts with a piece that opens a word."""
        groups = list(batched(words, WORDS_AT_ONCE))
        ids, are_altered = self._encode_each([" ".join(group) for group in groups])
        parts = []
        for group, of_group, is_altered in zip(groups, ids, are_altered, strict=True):
            flat = np.array(of_group, np.uint32)
            if is_altered or len(starts := np.flatnonzero(self._opens_word[flat])) != len(group):
                parts.append(super()._encode_words(group))
            else:
                parts.append(Encoded(flat, np.diff(starts, append=len(flat)), np.zeros(len(group), bool)))
        return Encoded._make(map(np.concatenate, zip(*parts, strict=True)))

    @cached_property
    def _opens_word(self) -> NDArray[np.bool_]:
        return np.array([piece[0] == OPENS_WORD for piece in self._model.id_to_piece(list(range(len(self))))])

    def _encode_each(self, texts: list[str]) -> tuple[list[list[int]], list[bool]]:
        ids = self._model.encode(texts, num_threads=usable_cores())
        decoded = self._model.decode(ids, num_threads=usable_cores()) if any(ids) else [""] * len(ids)
        return ids, [ours != text and ours.split() != text.split() for ours, text in zip(decoded, texts, strict=True)]

    def _decode(self, tokens: list[int]) -> str:
        return str(self._model.decode([self._model.unk_id() if t == UNKNOWN else t - self._offset for t in tokens]))


class ListedPieces(Vocabulary):
    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        listed = json.loads(content)
        self.segmentation = listed["segmentation"]
        self._pieces = [*[""] * UNKNOWN, "⁇", *listed["pieces"]]
        self._ids = {piece: k for k, piece in enumerate(listed["pieces"], N_RESERVED)}

    def __len__(self) -> int:
        return len(self._pieces)

    @classmethod
    def of(cls, pieces: Iterable[str], segmentation: Segmentation) -> ListedPieces:
        """Build a vocabulary of sorted pieces, so that the ids do not depend on the input format."""
        listed = {"segmentation": segmentation, "pieces": sorted({*pieces} - {"<unk>"})}
        return cls(json.dumps(listed, ensure_ascii=False).encode())

    def spell(self, tokens: list[int]) -> str:
        return " ".join("<unk>" if token == UNKNOWN else self._pieces[token] for token in tokens if token >= UNKNOWN)

    def _encode_each(self, texts: list[str]) -> tuple[list[list[int]], list[bool]]:
        return [[self._ids.get(text, UNKNOWN)] for text in texts], [text not in self._ids for text in texts]

    def _decode(self, tokens: list[int]) -> str:
        return join(" ".join(self._pieces[token] for token in tokens), self.segmentation)


def load_vocabulary(content: NDArray[np.uint8]) -> Vocabulary:
    return (ListedPieces if content[0] == ord("{") else SentencePieces)(content.tobytes())
