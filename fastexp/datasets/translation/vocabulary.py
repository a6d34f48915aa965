"""A SentencePiece vocabulary shared by both languages."""

import io
import re
from collections.abc import Iterable, Sequence
from typing import cast

import numpy as np
import sentencepiece
from numpy.typing import NDArray

from fastexp.support.errors import InputError

BLANK, PAD, MASK, UNKNOWN = range(4)
"""Text never encodes to the first three. MASK is reserved for training that hides only some of the targets."""

MAX_TRAINING_BYTES = 4192
"""SentencePiece does not learn from longer sentences."""


class Vocabulary:
    def __init__(self, model: NDArray[np.uint8]) -> None:
        self.model = model
        """The bytes of a SentencePiece model file."""
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=model.tobytes())

    def __len__(self) -> int:
        return int(self._processor.get_piece_size())

    def __reduce__(self) -> tuple[type["Vocabulary"], tuple[NDArray[np.uint8]]]:
        return Vocabulary, (self.model,)

    @classmethod
    def train(cls, sentences: Iterable[str], size: int, character_coverage: float) -> "Vocabulary":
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
                # SentencePiece has no blank and no mask, but its start and end marks, unused here, are just as inert.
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
        return cls(np.frombuffer(model.getvalue(), np.uint8))

    def encode(self, sentences: Sequence[str]) -> list[list[int]]:
        return cast(list[list[int]], self._processor.encode(list(sentences)))

    def decode(self, tokens: list[int]) -> str:
        """Text with single spaces, which no reader can take for more than one line."""
        return " ".join(self._processor.decode(tokens).split())
