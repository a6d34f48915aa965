"""The translation dataset."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastexp.datasets.stored import RawFiles, StoredDataset
from fastexp.datasets.translation.corpus import find_corpus
from fastexp.datasets.translation.demo import write_demo
from fastexp.datasets.translation.prepare import fill_store
from fastexp.datasets.translation.vocabulary import BLANK, PAD
from fastexp.storage import StoreWriter
from fastexp.support.errors import ArgumentError, check_range

if TYPE_CHECKING:
    from fastexp.datasets.translation.split import TranslationSplit


class TranslationDataset(StoredDataset):
    """Line-aligned text as tokens of one vocabulary.

    Args:
        path: A folder with train.SOURCE and train.TARGET, and likewise valid and test. None makes demo data.
        vocab_size: The most pieces. A small text may not have that many.
        character_coverage: The share of the text's characters that get a piece. The rarest become unknown.
        max_length: Training pairs with more tokens on either side are skipped.
        limit: Read only this many lines of each split.
    """

    kind = "translation"
    format = 1
    split_facts = ("lengths",)

    def __init__(
        self,
        path: str | Path | None = None,
        *,
        source: str = "de",
        target: str = "en",
        vocab_size: int = 4000,
        character_coverage: float = 1.0,
        max_length: int = 256,
        limit: int | None = None,
        store: str | Path | None = None,
        cache_dir: str | Path | None = None,
    ) -> None:
        for name, language in [("source", source), ("target", target)]:
            if not re.fullmatch(r"[\w.-]+", language):
                raise ArgumentError(f"{name} must be the ending of the files' names, such as de; not {language!r}.")
        if source.lower() == target.lower():
            raise ArgumentError(f"target must differ from the source, which is also {source!r}.")
        check_range("vocab_size", vocab_size, at_least=8, at_most=1_000_000)
        check_range("character_coverage", character_coverage, at_least=0.98, at_most=1)
        check_range("max_length", max_length, at_least=1, at_most=16_384)
        self.source, self.target = source, target
        self._options: dict[str, Any] = {
            "vocab_size": vocab_size,
            "character_coverage": float(character_coverage),
            "max_length": max_length,
        }
        settings = {"source": source, "target": target, **self._options}
        super().__init__(path=path, store=store, limit=limit, cache_dir=cache_dir, settings=settings)

    @property
    def info(self) -> dict[str, Any]:
        return {
            **self.store.manifest["info"],
            "blank": BLANK,
            "pad": PAD,
            "vocabulary": self.store["vocabulary"].read(),
        }

    def open(self, split: str) -> TranslationSplit:
        from fastexp.datasets.translation.split import TranslationSplit  # It needs torch, and preparing does not.

        return TranslationSplit(self.store, split, self.limit)

    def _write_demo(self, folder: Path) -> None:
        write_demo(folder, self.source, self.target)

    def _find_files(self, path: Path) -> RawFiles:
        return find_corpus(path, self.source, self.target)

    def _fill(self, store: StoreWriter, files: dict[str, Path]) -> dict[str, int]:
        return fill_store(store, files, limit=self.limit, **self._options)
