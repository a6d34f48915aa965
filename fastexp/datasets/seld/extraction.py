"""Extracting features from many recordings in parallel. A killed job loses only the recordings in progress."""

import os
import shutil
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import CancelledError
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastexp.datasets.parallel import map_with_progress
from fastexp.datasets.seld.sources import read_features
from fastexp.features.extractor import SpatialExtractor
from fastexp.features.stft import Floats
from fastexp.storage.receipts import read_receipt, write_receipt
from fastexp.storage.shards import Shard, ShardFormat, shard_path, write_shards

RECEIPT = "finished.json"


class Piece(NamedTuple):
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
    """Extracts into `folder`, which must be specific to this extractor and layout, and locked by the caller."""

    def __init__(self, folder: Path, extractor: SpatialExtractor, layout: ShardFormat, threads: int) -> None:
        self._folder, self._extractor, self._layout, self._threads = folder, extractor, layout, threads
        self._stopped = threading.Event()

    def pieces(self, paths: Mapping[str, Path]) -> Iterator[tuple[str, Piece]]:
        """Extract each recording of a {digest: path} mapping, and yield (digest, piece) in the same order."""
        pieces = map_with_progress(
            "Extracting features", lambda item: self._piece(*item), [*paths.items()], self._threads, self._stopped
        )
        return zip(paths, pieces, strict=True)

    def _piece(self, digest: str, path: Path) -> Piece:
        folder = self._folder / digest
        if kept := read_receipt(folder / RECEIPT):
            return Piece(folder, kept["shards"], kept["n_frames"], np.array(kept["moments"]), kept["time_s"])
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        start, lengths = time.perf_counter(), []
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
        seconds = (time.perf_counter() - start) / self._threads
        digests = {shard_path(folder, k): digest for k, (_, digest) in enumerate(shards)}
        write_receipt(
            folder / RECEIPT, digests, seconds, shards=shards, n_frames=sum(lengths), moments=moments.tolist()
        )
        return Piece(folder, shards, sum(lengths), moments, earlier_s=0)
