"""What a batch may hold."""

from typing import NamedTuple


class Limits(NamedTuple):
    max_tokens: int
    max_sentences: int
    multiple: int
