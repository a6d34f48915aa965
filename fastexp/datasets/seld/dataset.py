"""The dataset of spatial recordings with labelled events."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import numpy as np
from numpy.typing import NDArray

from fastexp.datasets.files import optional_path
from fastexp.datasets.seld import demo
from fastexp.datasets.seld.prepare import Preparation
from fastexp.datasets.seld.recordings import Recording, find_recordings, is_stereo_set
from fastexp.datasets.seld.settings import DISTANCE_YEAR, STEREO_YEAR, USUAL_YEAR, YEARS, Sampling, label_frames
from fastexp.datasets.seld.sources import format_name, frames_per_label
from fastexp.datasets.seld.targets import Collisions
from fastexp.datasets.splits import SPLITS, refuse_shared, rows_of
from fastexp.datasets.stored import RawFiles, StoredDataset
from fastexp.features import MelStereo, Salsa
from fastexp.features.extractor import AudioFormat, Floats, SpatialExtractor
from fastexp.metrics.seld.events import CARTESIAN, DCASE_NAME, MAX_CLASSES, Coordinates, DistanceUnit
from fastexp.protocols import Side
from fastexp.storage import cache
from fastexp.storage.shards import SHARD_FRAMES, Compression, ShardFormat, StoredFloat
from fastexp.storage.store import CACHE_GB
from fastexp.storage.writer import StoreWriter
from fastexp.support.errors import ArgumentError, check_choice, check_range
from fastexp.support.files import digest_json
from fastexp.support.terminal import log

if TYPE_CHECKING:
    from fastexp.datasets.seld.batches import SeldSplit

COMPARED_FRAMES = SHARD_FRAMES // 6


class SeldDataset(StoredDataset):
    """Windows of spatial audio features, with targets for sound event localization and detection (SELD).

    Features are extracted once, into a store. `store`, `cache_dir`, `cache_gb`, `cluster` and `threads` are those of
    `StoredDataset`.

    Args:
        path: A DCASE data set, or a folder of recordings with a CSV of labels for each. None uses synthetic scenes.
        labels_path: The folder of the label files. None uses `path`, or the `metadata_dev` beside it.
        audio_format: "foa" (first-order Ambisonics), "mic" (microphone array) or "stereo". None follows `features`.
        features: A feature extractor from `fastexp.features`. None uses SALSA, or `MelStereo` for stereo.
        year: The DCASE year, 2020 to 2025, for the default folds, classes and score. 2024 adds distances, and 2025 is
            stereo with distances. None infers it from file names, but never as 2024.
        n_classes: The number of sound classes. None uses the year's for DCASE's files, and otherwise the labels'.
        train_folds, val_folds, test_folds: The folds of each split. None uses the year's, minus folds given to another.
        coordinates: Whether six-column labels are "polar" or "cartesian". "auto" infers it from their values.
        distance_unit: That of the labels: "m", "cm" or "mm". None is cm beside an azimuth, and m beside x, y and z.
        dtype: The dtype of the stored features, "float32" or "float16". Batches are always float32.
        compression: The store's lossless compression, "none" or "lz4".
        window_s, hop_s: The length and spacing of training windows, in seconds. Both are multiples of 0.1.
        eval_window_s: The length of evaluation windows, in seconds. None uses `window_s`.
        collisions: Which source is the single-direction target when sources of one class overlap: "longest", the one
            with the most rows in the label file, or "last", the one listed last.
        channel_swap, frequency_shift, cutout: The probability of each augmentation, per training window.
        demo_scenes: The number of synthetic training scenes, of 8 s each, when `path` is None.
        impl: "reference" loads each split into memory, and "optimized" reads windows from disk. Batches are identical.
        limit: The most recordings in each split.
    """

    kind = "seld"
    format = 2
    split_facts = ("labels", "block_size")

    def __init__(
        self,
        path: str | Path | None = None,
        *,
        labels_path: str | Path | None = None,
        audio_format: AudioFormat | None = None,
        features: SpatialExtractor | None = None,
        year: int | None = None,
        n_classes: int | None = None,
        train_folds: list[int] | None = None,
        val_folds: list[int] | None = None,
        test_folds: list[int] | None = None,
        coordinates: Coordinates = "auto",
        dtype: StoredFloat = "float32",
        compression: Compression = "none",
        window_s: float = 4.0,
        hop_s: float = 2.0,
        eval_window_s: float | None = None,
        collisions: Collisions = "longest",
        channel_swap: float = 0.5,
        frequency_shift: float = 0.5,
        cutout: float = 0.0,
        demo_scenes: int = 18,
        impl: Side = "optimized",
        limit: int | None = None,
        store: str | Path | None = None,
        cache_dir: str | Path | None = None,
        threads: int | None = None,
        distance_unit: DistanceUnit | None = None,
        cache_gb: float = CACHE_GB,
        cluster: str | None = None,
    ) -> None:
        if year not in (None, *YEARS):
            raise ArgumentError(f"year must be one of {', '.join(map(str, YEARS))}; not {year}.")
        self._features, year = _features_and_year(features, audio_format, year, optional_path(path))
        frames_per_label(self._features)
        check_range("n_classes", n_classes, at_least=1, at_most=MAX_CLASSES)
        check_choice("distance_unit", distance_unit or "m", get_args(DistanceUnit))
        check_range("demo_scenes", demo_scenes, at_least=1, at_most=10_000)
        check_choice("impl", impl, get_args(Side))
        check_choice("dtype", dtype, get_args(StoredFloat))
        check_choice("compression", compression, get_args(Compression))
        lengths = {
            "window_s": window_s,
            "hop_s": hop_s,
            "eval_window_s": window_s if eval_window_s is None else eval_window_s,
        }
        window, hop, eval_window = (label_frames(name, seconds) for name, seconds in lengths.items())
        self._sampling = Sampling(window, hop, eval_window, collisions, channel_swap, frequency_shift, cutout)
        self._folds = _checked_folds({"train": train_folds, "val": val_folds, "test": test_folds})
        self._layout = ShardFormat(self._features.n_channels, self._features.n_columns, dtype, compression)
        self._labels_path = optional_path(labels_path)
        self._impl, self._demo_scenes = impl, demo_scenes
        self.backend_used = "memory" if impl == "reference" else "direct"

        settings: dict[str, Any] = {
            "features": self._features.settings,
            "year": year,
            "n_classes": n_classes,
            "coordinates": coordinates,
            "distance_unit": distance_unit,
        }
        settings |= {"train_folds": train_folds, "val_folds": val_folds, "test_folds": test_folds}
        settings |= {"dtype": dtype, "compression": compression}
        builder = getattr(self._features, "impl", None)
        super().__init__(
            path=path,
            store=store,
            limit=limit,
            cache_dir=cache_dir,
            settings=settings,
            builder=builder,
            threads=threads,
            cache_gb=cache_gb,
            cluster=cluster,
        )

    @property
    def info(self) -> dict[str, Any]:
        """The feature shape, normalization statistics and label settings that the model and task are built with."""
        layout = self.store.shard_format("features")
        return {
            "axes": list(CARTESIAN),
            **self.store.manifest["info"],
            "n_channels": layout.n_channels,
            "n_columns": layout.n_columns,
            "mean": self.store["mean"].read(),
            "std": self.store["std"].read(),
            "eval_window": self._sampling.eval_window,
        }

    def open(self, split: str) -> SeldSplit:
        """Return the windows of "train", "val" or "test". Only training windows are augmented."""
        from fastexp.datasets.seld.batches import SeldSplit  # It needs torch, and preparing does not.

        return SeldSplit(self.store, self._clips(split), self._sampling, self._impl, trains=split == "train")

    def find_store_difference(self, reference: SeldDataset) -> str | None:
        """Describe the first recording whose features differ from `reference`'s beyond tolerance, or return None."""
        assert isinstance(self._features, Salsa), "No other extractor is a pair."
        spacing = float(np.finfo(self._layout.dtype).eps)
        clips = self.store["clips"].read()[:, :2].tolist()
        for name, (first, n_frames) in zip(self.store.manifest["origin"]["recordings"], clips, strict=True):
            blocks = zip(reference._blocks(first, n_frames), self._blocks(first, n_frames), strict=True)
            if difference := self._features.find_difference(blocks, spacing):
                return f"in {name}, {difference}"
        log.info(f"The two extractions agree in each of the {len(clips):,} recordings.")
        return None

    def _blocks(self, first: int, n_frames: int) -> Iterator[Floats]:
        reader, layout = self.store.windows("features"), self._layout
        for start in range(0, n_frames, COMPARED_FRAMES):
            block = np.empty(
                (layout.n_channels, min(COMPARED_FRAMES, n_frames - start), layout.n_columns), layout.stored_dtype
            )
            reader.read_into(first + start, block)
            yield block.astype(np.float32)

    def _clips(self, split: str) -> NDArray[np.int64]:
        rows = rows_of(split, self.store.manifest["info"]["sizes"])[: self.limit]
        return self.store["clips"].read(rows.start, rows.stop)

    @property
    def demo_settings(self) -> tuple[Any, ...]:
        has_distances = (self.settings["year"] or 0) >= DISTANCE_YEAR
        return self._features.audio_format, self._demo_scenes, has_distances

    @property
    def default_settings(self) -> dict[str, Any]:
        return super().default_settings | {"features": Salsa().settings}

    def write_demo(self, folder: Path) -> None:
        demo.write_demo(folder, *self.demo_settings)

    def find_files(self, path: Path) -> RawFiles:
        audio_format, year = self._features.audio_format, self.settings["year"]
        recordings, year, notes = corpus = find_recordings(
            path, self._labels_path, audio_format, year, self._folds, self.limit
        )
        files = {f"{k} {role}": getattr(r, role) for k, r in enumerate(recordings) for role in ("path", "labels")}
        return RawFiles(
            files, notes, [year, [recording.split for recording in recordings], _are_dcases(recordings)], found=corpus
        )

    def fill(self, store: StoreWriter, files: RawFiles) -> dict[str, int]:
        recordings, year, _ = files.found
        usual = YEARS[year or USUAL_YEAR]
        known = usual.n_classes if _are_dcases(recordings) else None if self.path else demo.N_CLASSES
        preparation = Preparation(store, recordings, self._features)
        spans = preparation.write_events(self.settings["n_classes"] or known, self.settings)

        made_by = digest_json([self.format, self._features.settings, self.builder, asdict(self._layout)])
        digests = [self.digests.of(recording.path) for recording in recordings]
        refuse_shared((digest, x.split, x.path) for digest, x in zip(digests, recordings, strict=True))
        places = preparation.write_features(
            digests, self._layout, self.cache_dir / cache.UNFINISHED / made_by, self.workers
        )
        store.put("clips", np.hstack([places, spans]).astype(np.int64), ("recording", "recording_field"))

        counts = Counter(recording.split for recording in recordings)
        sizes = {split: counts[split] for split in SPLITS}
        store.info |= {"score_version": usual.score_version, "sizes": sizes}
        if "distance" in usual.axes:
            store.info["axes"] = usual.axes
        store.origin["recordings"] = [recording.path.relative_to(self.raw_path).as_posix() for recording in recordings]
        hours = sum(n_labels for n_labels, _, _ in spans) / 36_000
        layout = "" if year is None else f", laid out as DCASE {year}'s"
        kind = "Stereo" if year == STEREO_YEAR else format_name(self._features)
        store.facts.append(f"{kind} recordings{layout}: {hours:.2f} hours, {store.info['n_classes']} classes")
        return {split: size for split, size in sizes.items() if size}


def _are_dcases(recordings: list[Recording]) -> bool:
    return bool(DCASE_NAME.match(recordings[0].path.name))


def _features_and_year(
    features: SpatialExtractor | None, audio_format: AudioFormat | None, year: int | None, path: Path | None
) -> tuple[SpatialExtractor, int | None]:
    """Stereo and the year 2025 imply each other, and take the place of the default features."""
    if features is not None and audio_format not in (None, features.audio_format):
        raise ArgumentError(f"audio_format is {audio_format}, but the features are for {features.audio_format}.")
    features = features or (MelStereo() if audio_format == "stereo" else Salsa(audio_format=audio_format or "foa"))
    is_default = features.settings == Salsa().settings
    if is_default and (year == STEREO_YEAR or (year is None and path and is_stereo_set(path))):
        features = MelStereo()
    if year is None and features.audio_format == "stereo":
        year = STEREO_YEAR
    if (year == STEREO_YEAR) != (features.audio_format == "stereo"):
        raise ArgumentError(
            f"year is {year}, but the features are for {format_name(features)} audio. "
            f"{STEREO_YEAR} alone is stereo, with features=mel_stereo."
        )
    return features, year


def _checked_folds(given: dict[str, list[int] | None]) -> dict[str, list[int]]:
    owners: dict[int, str] = {}
    for split, folds in given.items():
        for fold in folds or []:
            if type(fold) is not int:
                raise ArgumentError(f"{split}_folds must be whole numbers, not {folds}.")
            if owners.setdefault(fold, split) != split:
                raise ArgumentError(f"{split}_folds has fold {fold}, which {owners[fold]}_folds has too.")
    return {split: folds for split, folds in given.items() if folds is not None}
