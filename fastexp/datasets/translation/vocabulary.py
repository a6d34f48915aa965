"""One vocabulary for both languages: a SentencePiece model, or the pieces of text that is already segmented."""

import io
import json
import re
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import sentencepiece
from numpy.typing import NDArray

from fastexp.datasets.translation.segmentation import Segmentation, join
from fastexp.support.errors import InputError

BLANK, PAD, MASK, UNKNOWN = range(4)
"""Text never encodes to the first three."""
START, END = MASK, BLANK
"""Around an autoregressive model's targets, which need neither a mask nor a blank."""
N_RESERVED = 4

MAX_SIZE = 1_000_000
MAX_TRAINING_BYTES = 4192
"""SentencePiece does not learn from longer sentences."""
MAX_MODEL_BYTES = 1 << 28
MAX_CACHED_WORDS, MAX_CACHED_LENGTH = 1_500_000, 64


class Vocabulary(ABC):
    segmentation: Segmentation = "none"
    """The segmentation that input text must already have."""

    def __init__(self, content: bytes) -> None:
        self.content = content  # serialised, as stores and checkpoints keep it
        self._words = _WordCache(self._encode_word)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.content,)

    @abstractmethod
    def __len__(self) -> int: ...

    def encode(self, sentences: Sequence[str]) -> list[list[int]]:
        ids, sizes = self.encode_flat(sentences)
        return [part.tolist() for part in np.split(ids, sizes.cumsum())[:-1]]

    def encode_flat(self, sentences: Sequence[str]) -> tuple[NDArray[np.uint32], NDArray[np.int32]]:
        """Return the concatenated ids and each sentence's length. No piece spans two words, so words are cached."""
        look_up = self._words.__getitem__
        encoded = [b"".join(map(look_up, sentence.split())) for sentence in sentences]
        return np.frombuffer(b"".join(encoded), np.uint32), np.fromiter(map(len, encoded), np.int32) // 4

    def decode(self, tokens: list[int]) -> str:
        """Return the text with all white space as single spaces, so that it is always one line."""
        return " ".join(self._decode([token for token in tokens if token >= UNKNOWN]).split())

    @abstractmethod
    def _encode_word(self, word: str) -> list[int]: ...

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
    def read(cls, path: Path) -> "SentencePieces":
        try:
            if 0 < path.stat().st_size <= MAX_MODEL_BYTES:
                return cls(path.read_bytes())
        except (RuntimeError, IndexError, UnicodeDecodeError):
            pass
        raise InputError(f"dataset.sentencepiece_path: {path} is not a SentencePiece model. Pass the .model file.")

    @classmethod
    def train(cls, sentences: Iterable[str], size: int, character_coverage: float) -> "SentencePieces":
        """Byte-pair encoding with `size` pieces, or fewer if the text has no more to merge."""
        model = io.BytesIO()
        try:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(sentences),
                model_writer=model,
                model_type="bpe",
                vocab_size=size,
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
            )
        except RuntimeError as error:
            if needed := re.search(r"smaller than required_chars\. \d+ vs (\d+)", str(error)):
                raise InputError(
                    f"dataset.vocab_size is {size}, but the characters of the training text alone need {needed[1]}. "
                    "Raise it, or lower dataset.character_coverage."
                ) from error
            raise
        return cls(model.getvalue())

    def encode_flat(self, sentences: Sequence[str]) -> tuple[NDArray[np.uint32], NDArray[np.int32]]:
        if not self._offset:
            return super().encode_flat(sentences)
        encoded = self._model.encode(list(sentences))  # Its pieces may span words.
        ids = np.array([token for sentence in encoded for token in sentence], np.uint32)
        sizes = np.fromiter(map(len, encoded), np.int32)
        return np.where(ids == self._model.unk_id(), UNKNOWN, ids + self._offset), sizes

    def _encode_word(self, word: str) -> list[int]:
        ids: list[int] = self._model.encode(word)
        return ids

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
    def of(cls, pieces: Iterable[str], segmentation: Segmentation) -> "ListedPieces":
        """Build a vocabulary of sorted pieces, so that the ids do not depend on the input format."""
        listed = {"segmentation": segmentation, "pieces": sorted({*pieces} - {"<unk>"})}
        return cls(json.dumps(listed, ensure_ascii=False).encode())

    def _encode_word(self, word: str) -> list[int]:
        return [self._ids.get(word, UNKNOWN)]

    def _decode(self, tokens: list[int]) -> str:
        return join(" ".join(self._pieces[token] for token in tokens), self.segmentation)


def load_vocabulary(content: NDArray[np.uint8]) -> Vocabulary:
    return (ListedPieces if content[0] == ord("{") else SentencePieces)(content.tobytes())


class _WordCache(dict[str, bytes]):
    def __init__(self, encode: Callable[[str], list[int]]) -> None:
        self._encode = encode

    def __missing__(self, word: str) -> bytes:
        if len(self) == MAX_CACHED_WORDS:
            self.clear()
        ids = array("I", self._encode(word)).tobytes()
        if len(word) <= MAX_CACHED_LENGTH:
            self[word] = ids
        return ids
