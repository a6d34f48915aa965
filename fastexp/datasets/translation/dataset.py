"""The translation dataset."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, Literal

from fastexp.datasets.files import optional_path
from fastexp.datasets.splits import SPLITS, refuse_shared
from fastexp.datasets.stored import RawFiles, StoredDataset
from fastexp.datasets.translation.corpus import find_corpus
from fastexp.datasets.translation.demo import write_demo
from fastexp.datasets.translation.texts import Fields, Text
from fastexp.datasets.translation.vocabulary import (
    BLANK,
    MASK,
    MAX_SIZE,
    PAD,
    Segmentation,
    SentencePieces,
    Tokenising,
    load_vocabulary,
)
from fastexp.storage.store import CACHE_GB
from fastexp.storage.writer import StoreWriter
from fastexp.support.errors import ArgumentError, InputError, check_choice, check_range
from fastexp.support.files import atomic_write
from fastexp.support.outputs import replacing
from fastexp.support.terminal import log

if TYPE_CHECKING:
    from fastexp.datasets.translation.batches import TranslationSplit


class TranslationDataset(StoredDataset):
    """Parallel text, tokenised with one vocabulary for both languages. Other arguments are those of `StoredDataset`.

    Args:
        path: A folder with train, valid and test files (line-aligned text, TSV, CSV, JSON Lines, Parquet or fairseq's
            data-bin), or a single table. Only train is required. None uses synthetic demo data.
        source, target: The two languages, as file extensions (train.de) or column names.
        distilled_path: A teacher model's translations, which replace the training split: a line for each training
            source, or a table or folder of sentence pairs.
        columns: The source and target columns of a table: two names, or two numbers counted from 0.
        segmentation: How the text is already split into subwords, if at all. "auto" detects it.
        sentencepiece_path: A SentencePiece .model file, to use instead of training one.
        vocab_size: The maximum number of subwords to learn. A small corpus may yield fewer.
        character_coverage: The fraction of characters, from 0.98 to 1, that the vocabulary covers. Others are unknown.
        max_length: In tokens. Training skips a sentence pair with a longer side; evaluation splits a longer source.
        limit: Use only the first `limit` sentence pairs of each split.
        demo_pairs: The number of synthetic training pairs when `path` is None.
        lossless: Whether the vocabulary keeps text as it is, and has 256 further pieces to spell unknown characters in
            bytes. Otherwise it normalises by NFKC. "auto" is true if the training targets need it.
        split_column: A table's column that says train, val or test, or that holds folds. None looks for it.
        val_folds, test_folds: The values of that column that validate and test. All other rows then train.
        ignore_columns: Columns that are to be neither read nor warned of.
    """

    kind = "translation"
    format = 2
    split_facts = ("lengths",)

    def __init__(
        self,
        path: str | Path | None = None,
        *,
        source: str = "de",
        target: str = "en",
        distilled_path: str | Path | None = None,
        columns: Sequence[int | str] | None = None,
        segmentation: Literal["auto", "none", "subword_nmt", "sentencepiece"] = "auto",
        sentencepiece_path: str | Path | None = None,
        vocab_size: int = 4000,
        character_coverage: float = 1.0,
        max_length: int = 256,
        limit: int | None = None,
        store: str | Path | None = None,
        cache_dir: str | Path | None = None,
        demo_pairs: int = 600,
        lossless: bool | Literal["auto"] = "auto",
        split_column: str | None = None,
        val_folds: Sequence[int | str] | None = None,
        test_folds: Sequence[int | str] | None = None,
        ignore_columns: Sequence[str] | None = None,
        cache_gb: float = CACHE_GB,
    ) -> None:
        check_range("demo_pairs", demo_pairs, at_least=100, at_most=1_000_000)
        for name, language in [("source", source), ("target", target)]:
            if not re.fullmatch(r"[\w.-]+", language):
                raise ArgumentError(f"{name} must be a file extension or column name, such as de; not {language!r}.")
        if source.lower() == target.lower():
            raise ArgumentError(f"target must differ from the source, which is also {source!r}.")
        check_range("vocab_size", vocab_size, at_least=8, at_most=MAX_SIZE)
        check_range("character_coverage", character_coverage, at_least=0.98, at_most=1)
        check_range("max_length", max_length, at_least=1, at_most=16_384)
        check_choice("segmentation", segmentation, ("auto", "none", "subword_nmt", "sentencepiece"))
        if columns is not None and not _are_two_columns(columns):
            raise ArgumentError(f"columns must be two different names, or two numbers from 0; not {columns}.")
        for name, value in [("distilled_path", distilled_path), ("sentencepiece_path", sentencepiece_path)]:
            if value is not None and store is not None:
                raise ArgumentError(f"{name} cannot change a store that is already built. Set dataset.path instead.")
        self.source, self.target, self._demo_pairs = source, target, demo_pairs
        self._fields = Fields(split_column, val_folds, test_folds, ignore_columns, source, target, columns)
        self._distilled, self._model = optional_path(distilled_path), optional_path(sentencepiece_path)
        if lossless not in (True, False, "auto"):
            raise ArgumentError(f"lossless must be true, false or auto; not {lossless!r}.")
        self._options = Tokenising(vocab_size, float(character_coverage), max_length, segmentation, lossless)
        settings = json.loads(json.dumps(asdict(self._fields) | asdict(self._options)))
        super().__init__(path=path, store=store, limit=limit, cache_dir=cache_dir, settings=settings, cache_gb=cache_gb)

    @property
    def info(self) -> dict[str, Any]:
        """`vocab_size`, `max_length`, the ids `blank`, `pad` and `mask`, the serialised `vocabulary` (uint8), and
        the `target_language`.
        """
        return {
            **self.store.manifest["info"],
            "target_language": self.store.manifest["settings"]["target"],
            "blank": BLANK,
            "pad": PAD,
            "mask": MASK,
            "vocabulary": self.store["vocabulary"].read(),
        }

    def open(self, split: str) -> TranslationSplit:
        from fastexp.datasets.translation.batches import TranslationSplit  # Keeps torch out of preparation.

        return TranslationSplit(self.store, split, self.limit)

    def export(self, folder: Path) -> None:
        """Write sentencepiece.model into `folder`, so that another corpus can use the same vocabulary."""
        vocabulary = load_vocabulary(self.info["vocabulary"])
        if not isinstance(vocabulary, SentencePieces):
            raise InputError("export cannot be set: segmented text has no SentencePiece model to export.")
        path = folder / "sentencepiece.model"
        with replacing(path), atomic_write(path) as file:
            file.write(vocabulary.content)
        log.info(f"Wrote {path}")

    def training_sources(self) -> tuple[Iterator[str], Segmentation]:
        """Return the source of every line of the training files, even one that is skipped, and their segmentation."""
        if self.given_store:
            raise InputError("The run used dataset.store, which lacks the raw text. Pass the corpus as --data.")
        text = find_corpus(self.raw_path, self._fields, None).texts["train"]
        if (segmentation := self._options.segmentation) == "auto":
            segmentation, _ = text.segmentations(filter(all, text.read(log.debug)))
        return (source for source, _ in text.read(log.debug)), segmentation

    @property
    def demo_settings(self) -> tuple[str, str, int]:
        return self.source, self.target, self._demo_pairs

    def write_demo(self, folder: Path) -> None:
        write_demo(folder, *self.demo_settings)

    def find_files(self, path: Path) -> RawFiles:
        corpus = find_corpus(path, self._fields, self._distilled, [self._model] if self._model else [])
        files = {f"{split}/{k}": file for split, text in corpus.texts.items() for k, file in enumerate(text.files)}
        if self._model:
            if not self._model.is_file():
                raise InputError(f"dataset.sentencepiece_path: there is no file {self._model}.")
            files["sentencepiece"] = self._model
        formats = {
            split: [[type(x).__name__, getattr(x, "places", None)] for x in text.parts]
            for split, text in corpus.texts.items()
        }
        return RawFiles(files, corpus.notes, formats, found=corpus)

    def fill(self, store: StoreWriter, files: RawFiles) -> dict[str, int]:
        from fastexp.datasets.translation.prepare import fill_store, select  # It loads Arrow.

        parts = [
            (split, part) for split in SPLITS if split in files.found.texts for part in files.found.texts[split].parts
        ]
        whole = [(split, part.files) for split, part in parts if not Text((part,)).is_by_column]
        refuse_shared((tuple(map(self.digests.of, own)), split, own[0]) for split, own in whole)
        with TemporaryDirectory(dir=store.folder) as scratch:
            splits, real = select(files.found, self._fields, self.limit, store.notes, Path(scratch))
            return fill_store(store, splits, real, self._options, self._model)


def _are_two_columns(columns: Sequence[int | str]) -> bool:
    are_names = all(isinstance(column, str) for column in columns)
    are_numbers = all(type(column) is int and column >= 0 for column in columns)
    return (are_names or are_numbers) and len(columns) == len(set(columns)) == 2
