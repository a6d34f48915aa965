"""The dataset of labelled clips."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fastexp.datasets.clips.demo import write_demo
from fastexp.datasets.clips.extraction import Extraction
from fastexp.datasets.clips.listing import list_clips
from fastexp.datasets.clips.prepare import assign_splits, fill_store
from fastexp.datasets.files import optional_path
from fastexp.datasets.stored import RawFiles, StoredDataset
from fastexp.features import LogMel
from fastexp.storage.writer import StoreWriter
from fastexp.support.errors import check_range

if TYPE_CHECKING:
    from fastexp.datasets.clips.split import ClipsSplit


class ClipsDataset(StoredDataset):
    """Clips of any rate, length and channels, as the log-mel features of their mean channel.

    Args:
        path: A folder with a folder for each class, or a table with `path`, `label` and perhaps `split`.
        label_column: The table's column of labels. None finds it by its usual names.
        audio_path: The folder that the table's paths start from. None tries the table's own, and the usual ones nearby.
        crop_s: Training takes a random stretch this long. Evaluation averages over all such stretches of a clip.
    """

    kind = "clips"
    split_facts = ("labels",)

    def __init__(
        self,
        path: str | Path | None = None,
        *,
        label_column: str | None = None,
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
    ) -> None:
        check_range("crop_s", crop_s, at_least=0.01, at_most=600)
        mel: dict[str, Any] = {"sample_rate": sample_rate, "n_mels": n_mels}
        mel |= {"window_ms": float(window_ms), "hop_ms": float(hop_ms)}
        self._features, self._crop_s = LogMel(**mel), crop_s
        self._label_column, self._skip_bad_clips = label_column, skip_bad_clips
        self._audio_path = optional_path(audio_path)
        settings = {**mel, "label_column": label_column, "skip_bad_clips": skip_bad_clips}
        super().__init__(path=path, store=store, limit=limit, cache_dir=cache_dir, settings=settings, threads=threads)

    @property
    def info(self) -> dict[str, Any]:
        stored = self.store.manifest["info"]
        return {
            **stored,
            "mean": np.array(stored["mean"], np.float32),
            "n_classes": len(stored["classes"]),
            "n_mels": stored["features"]["n_mels"],
            "crop_frames": max(round(1000 * self._crop_s / stored["features"]["hop_ms"]), 1),
        }

    def open(self, split: str) -> ClipsSplit:
        from fastexp.datasets.clips.split import ClipsSplit  # It needs torch, and preparing does not.

        return ClipsSplit(self.store, split, self.info["crop_frames"], self.limit)

    @property
    def demo_settings(self) -> None:
        return None

    def write_demo(self, folder: Path) -> None:
        write_demo(folder)

    def find_files(self, path: Path) -> RawFiles:
        listing = list_clips(path, self._label_column, self._audio_path)
        clips, notes = assign_splits(listing.clips, self.limit)
        files = {str(k): clip.path for k, clip in enumerate(clips) if clip.path.is_file()}
        described = [(clip.label, clip.split, clip.span_s, clip.is_query, clip.is_gallery) for clip in clips]
        return RawFiles(files, listing.notes + notes, described, found=clips)

    def fill(self, store: StoreWriter, files: RawFiles) -> dict[str, int]:
        skip = self._skip_bad_clips
        extraction = Extraction(files.found, self._features, self.threads, "dataset.skip_bad_clips", skip=skip)
        return fill_store(store, extraction, self._features)
