"""Extracting features from many recordings in parallel. A killed job loses only the recordings in progress."""

import os
import shutil
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import CancelledError
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastexp.datasets.parallel import map_with_progress
from fastexp.datasets.seld.sources import read_features
from fastexp.features.extractor import SpatialExtractor
from fastexp.features.stft import Floats
from fastexp.storage.pieces import Made, Pieces
from fastexp.storage.shards import Shard, ShardFormat, shard_path, write_shards


class Extracted(NamedTuple):
    """One recording's shards, in a folder of their own."""

    folder: Path
    shards: list[Shard]
    n_frames: int
    moments: NDArray[np.float64]
    """(2, channels, columns): the sums of the features, and of their squares."""
    earlier_s: float
    """The seconds that an earlier job spent extracting it, or 0 if this job did."""

    def link_into(self, array_folder: Path, first_shard: int) -> None:
        for k in range(len(self.shards)):
            source, destination = shard_path(self.folder, k), shard_path(array_folder, first_shard + k)
            try:
                os.link(source, destination)
            except OSError:  # Not every file system has hard links.
                shutil.copyfile(source, destination)


class Extraction:
    """Extracts into `kept`, which must be specific to this extractor and layout, and locked by the caller."""

    def __init__(self, kept: Pieces, extractor: SpatialExtractor, layout: ShardFormat, threads: int) -> None:
        self._kept, self._extractor, self._layout, self._threads = kept, extractor, layout, threads
        self._stopped = threading.Event()

    def pieces(self, paths: Mapping[str, Path]) -> Iterator[tuple[str, Extracted]]:
        """Extract each recording of a {digest: path} mapping, and yield (digest, piece) in the same order."""
        pieces = map_with_progress(
            "Extracting features", lambda item: self._piece(*item), [*paths.items()], self._threads, self._stopped
        )
        return zip(paths, pieces, strict=True)

    def _piece(self, digest: str, path: Path) -> Extracted:
        folder, facts, earlier_s = self._kept.get(digest, partial(self._write, path))
        return Extracted(folder, facts["shards"], facts["n_frames"], np.array(facts["moments"]), earlier_s)

    def _write(self, path: Path, folder: Path) -> Made:
        folder.mkdir()
        lengths = []
        moments = np.zeros((2, self._layout.n_channels, self._layout.n_columns))

        def measured() -> Iterator[Floats]:
            for block in read_features(path, self._extractor, folder):
                if self._stopped.is_set():
                    raise CancelledError
                scaled = block[: self._extractor.n_scaled_channels].astype(np.float64)
                moments[:, : len(scaled)] += scaled.sum(1), np.einsum("ctk,ctk->ck", scaled, scaled)
                lengths.append(block.shape[1])
                yield block

        shards = write_shards(folder, measured(), self._layout)
        digests = {shard_path(folder, k): digest for k, (_, digest) in enumerate(shards)}
        return Made({"shards": shards, "n_frames": sum(lengths), "moments": moments.tolist()}, digests)
