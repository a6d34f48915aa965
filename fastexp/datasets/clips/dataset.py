"""The dataset of labelled clips."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import numpy as np

from fastexp.datasets.clips.columns import ColumnKeys, SpanUnit
from fastexp.datasets.clips.demo import write_demo
from fastexp.datasets.clips.extraction import ClipFeatures, Extraction, KeptClips, Waveform
from fastexp.datasets.clips.listing import list_clips, unpacked
from fastexp.datasets.clips.prepare import assign_splits, fill_store, without_copies
from fastexp.datasets.files import optional_path
from fastexp.datasets.stored import RawFiles, StoredDataset
from fastexp.features import LogMel
from fastexp.storage import cache
from fastexp.storage.pieces import Pieces
from fastexp.storage.shards import StoredFloat
from fastexp.storage.store import CACHE_GB
from fastexp.storage.writer import StoreWriter
from fastexp.support.errors import ArgumentError, check_choice, check_range
from fastexp.support.files import digest_file, digest_json
from fastexp.support.urls import is_url

if TYPE_CHECKING:
    from fastexp.datasets.clips.batches import ClipsSplit


class ClipsDataset(StoredDataset):
    """Labelled audio clips of any length and sample rate, mixed to mono and stored as log-mel features or samples.

    `sample_rate`, `n_mels`, `window_ms` and `hop_ms` are those of `LogMel`. `store`, `cache_dir`, `cache_gb`,
    `cluster` and `threads` are those of `StoredDataset`.

    Args:
        path: A folder with a subfolder for each class, a table with the columns `path`, `label` and optionally
            `split`, a Kaldi data folder, or a folder with one of those for each split; or WebDataset's tar shards.
            None uses synthetic words.
        path_column, label_column: The table's columns. None looks for the usual names, such as `file` and `class`.
        trusted_columns: A label column to be used as it is, though it seems to hold several labels in a cell.
        split_column: The column that says train, val or test, or that holds folds. None looks for it.
        val_folds, test_folds: The values of that column that validate and test. All other rows then train.
        start_column, end_column, duration_column: The columns that cut a clip from its file. None looks for them.
        span_unit: Their unit: "seconds", "milliseconds" or "samples". None goes by their names and values.
        ignore_columns: Columns that are to be neither read nor warned of.
        audio_path: The folder that the table's paths are relative to. None tries the table's folder and those nearby.
        dtype: The dtype of the stored features, "float32" or "float16". Batches are always float32.
        crop_s: The length of a random training crop, in seconds. Evaluation cuts clips into segments up to this long.
        skip_bad_clips: Whether to skip missing, corrupt and unlabelled clips, and training copies of held-out ones,
            instead of raising an error.
        limit: The most clips in each split. They are taken two at a time from each class in turn.
        demo_classes: The number of synthetic words when `path` is None.
        waveforms: Whether to store samples instead. The model then gets (B, samples) zero-padded audio from -1 to 1
            and its (B,) lengths, and its constructor may ask for `sample_rate`.
    """

    kind = "clips"
    format = 2
    split_facts = ("labels", "categories")

    def __init__(
        self,
        path: str | Path | None = None,
        *,
        label_column: str | None = None,
        split_column: str | None = None,
        val_folds: Sequence[int | str] | None = None,
        test_folds: Sequence[int | str] | None = None,
        start_column: str | None = None,
        end_column: str | None = None,
        duration_column: str | None = None,
        span_unit: SpanUnit | None = None,
        ignore_columns: Sequence[str] | None = None,
        audio_path: str | Path | None = None,
        sample_rate: int = 16_000,
        n_mels: int = 40,
        window_ms: float = 32.0,
        hop_ms: float = 10.0,
        crop_s: float = 1.0,
        skip_bad_clips: bool = False,
        limit: int | None = None,
        store: str | Path | None = None,
        cache_dir: str | Path | None = None,
        threads: int | None = None,
        demo_classes: int = 12,
        dtype: StoredFloat = "float32",
        path_column: str | None = None,
        trusted_columns: Sequence[str] | None = None,
        waveforms: bool = False,
        cache_gb: float = CACHE_GB,
        cluster: str | None = None,
    ) -> None:
        check_range("demo_classes", demo_classes, at_least=2, at_most=100_000)
        check_range("crop_s", crop_s, at_least=0.01, at_most=600)
        mel: dict[str, Any] = {"sample_rate": sample_rate, "n_mels": n_mels}
        mel |= {"window_ms": float(window_ms), "hop_ms": float(hop_ms)}
        self._features: ClipFeatures = LogMel(**mel)
        self._crop_s = crop_s
        if waveforms:
            self._features, mel = Waveform(sample_rate), {"sample_rate": sample_rate, "waveforms": True}
        check_choice("span_unit", span_unit or "seconds", get_args(SpanUnit))
        chosen: dict[str, Any] = {"split_column": split_column, "val_folds": val_folds, "test_folds": test_folds}
        chosen |= {"start_column": start_column, "end_column": end_column, "duration_column": duration_column}
        chosen |= {"span_unit": span_unit, "path_column": path_column}
        self._columns = ColumnKeys(
            label_column=label_column, ignore_columns=ignore_columns, trusted_columns=trusted_columns, **chosen
        )
        self._skip_bad_clips, self._demo_classes = skip_bad_clips, demo_classes
        if store is not None and any(value is not None for value in chosen.values()):
            raise ArgumentError("store has its splits and spans already, so the keys for those cannot be set.")
        self._audio_path = optional_path(audio_path)
        check_choice("dtype", dtype, get_args(StoredFloat))
        self._dtype = dtype
        settings = {**mel, "label_column": label_column, "skip_bad_clips": skip_bad_clips, "dtype": dtype}
        super().__init__(
            path=path,
            store=store,
            limit=limit,
            cache_dir=cache_dir,
            settings=settings,
            threads=threads,
            cache_gb=cache_gb,
            cluster=cluster,
        )

    @property
    def info(self) -> dict[str, Any]:
        """The classes, feature settings and normalization statistics that the model and task are built with."""
        stored = self.store.manifest["info"]
        features = stored["features"]
        if "n_mels" in features:
            shape = {
                "n_mels": features["n_mels"],
                "crop_frames": max(round(1000 * self._crop_s / features["hop_ms"]), 1),
            }
        else:
            shape = {
                "sample_rate": features["sample_rate"],
                "crop_frames": round(self._crop_s * features["sample_rate"]),
            }
        return {**stored, "mean": np.array(stored["mean"], np.float32), "n_classes": len(stored["classes"]), **shape}

    def open(self, split: str) -> ClipsSplit:
        """Return the clips of "train", "val" or "test". Only training clips are cropped at random."""
        from fastexp.datasets.clips.batches import ClipsSplit  # It needs torch, and preparing does not.

        return ClipsSplit(self.store, split, self.info["crop_frames"], self.limit)

    @property
    def demo_settings(self) -> int:
        return self._demo_classes

    def write_demo(self, folder: Path) -> None:
        write_demo(folder, self._demo_classes)

    def find_files(self, path: Path) -> RawFiles:
        listing = list_clips(path, self._columns, self._audio_path, self.digests)
        clips, notes = assign_splits(listing.clips, self.limit)
        files = {str(k): clip.path for k, clip in enumerate(clips) if not clip.digest and clip.path.is_file()}
        files |= {f"shard {k}": shard for k, shard in enumerate(listing.shards)}
        files |= {clip.embedded.table.path.name: clip.embedded.table.path for clip in clips if clip.embedded}
        described = [
            (x.label, x.split, x.span, x.is_query, x.is_gallery, x.category, x.embedded and x.embedded.row)
            for x in clips
        ]
        return RawFiles(files, listing.notes + notes, described, found=clips)

    def fill(self, store: StoreWriter, files: RawFiles) -> dict[str, int]:
        skip = self._skip_bad_clips
        folder = self.cache_dir / cache.UNFINISHED / digest_json([self.format, self._features.settings, self._dtype])
        kept = Pieces(folder, ".bin")
        with unpacked(files.found, store.folder) as listed, kept.locked():
            digests = {
                x.path: x.digest or (digest_file if x.embedded else self.digests.of)(x.path)
                for x in listed
                if x.path.is_file()
            }
            clips = without_copies(listed, digests, store.notes, skip=skip)
            keys = [digest_json([digests.get(clip.path), clip.span, clip.label == ""]) for clip in clips]
            # Threads that wait for a bucket leave their cores free.
            workers = 4 * self.workers if is_url(self.path) and isinstance(self.workers, int) else self.workers
            pieces = KeptClips(kept, keys, self._features.n_mels, self._dtype)
            extraction = Extraction(clips, self._features, workers, "dataset.skip_bad_clips", skip=skip, pieces=pieces)
            sizes = fill_store(store, extraction, self._features, self._dtype)
            pieces.delete()
        store.earlier_s += pieces.earlier_s
        if pieces.n_kept:
            store.facts.append(f"The features of {pieces.n_kept:,} clip(s) were kept from an unfinished extraction")
        return sizes
