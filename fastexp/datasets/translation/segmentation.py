"""Detecting and undoing subword segmentation."""

import re
from collections.abc import Sequence
from typing import Literal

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
