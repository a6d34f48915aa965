"""A sharded Zarr array of shape (channels, frames, columns), written by clip and read by time window.

A shard file holds its chunks end to end, and then an index of their offsets and sizes. Each clip starts a new shard, so
clips can be written in parallel. The chunks after a clip's end are absent, and take no space.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal

import numpy as np
import xxhash
from numpy.typing import NDArray

from fastexp.storage.bucket import BlockStore, Place
from fastexp.storage.reader import files_of
from fastexp.support.errors import InputError

CHUNK_FRAMES, SHARD_CHUNKS = 160, 30
SHARD_FRAMES = CHUNK_FRAMES * SHARD_CHUNKS
INDEX_BYTES = 16 * SHARD_CHUNKS
ABSENT = 2**64 - 1

Compression = Literal["none", "lz4"]
StoredFloat = Literal["float32", "float16"]
Shard = tuple[int, str]  # a shard file's size in bytes, and its digest


@dataclass(frozen=True)
class ShardFormat:
    n_channels: int
    n_columns: int
    dtype: StoredFloat
    compression: Compression

    @property
    def chunk_shape(self) -> tuple[int, int, int]:
        return self.n_channels, CHUNK_FRAMES, self.n_columns

    @property
    def stored_dtype(self) -> np.dtype[Any]:
        return np.dtype(self.dtype).newbyteorder("<")

    def zarr_options(self, n_frames: int) -> dict[str, Any]:
        from zarr.codecs import BloscCodec, BytesCodec, ShardingCodec

        codecs: list[Any] = [BytesCodec(endian="little")]
        if self.compression == "lz4":
            codecs.append(BloscCodec(cname="lz4", clevel=5, shuffle="shuffle", typesize=self.stored_dtype.itemsize))
        return {
            "shape": (self.n_channels, n_frames, self.n_columns),
            "dtype": self.dtype,
            "chunks": (self.n_channels, SHARD_FRAMES, self.n_columns),
            "serializer": ShardingCodec(chunk_shape=self.chunk_shape, codecs=codecs, index_codecs=codecs[:1]),
            "dimension_names": ("channel", "frame", "column"),
        }


def shard_path(array_folder: Path, index: int) -> Path:
    return array_folder / f"c.0.{index}.0"


def write_shards(folder: Path, blocks: Iterable[NDArray[Any]], layout: ShardFormat) -> list[Shard]:
    """Write one clip, given as consecutive blocks of frames, to shards numbered from 0."""
    chunks, shards = _encoded_chunks(blocks, layout), list[Shard]()
    for first in chunks:
        index, hasher = np.full((SHARD_CHUNKS, 2), ABSENT, "<u8"), xxhash.xxh3_128()
        with shard_path(folder, len(shards)).open("wb") as file:
            for k, chunk in enumerate(chain([first], islice(chunks, SHARD_CHUNKS - 1))):
                index[k] = file.tell(), file.write(chunk)
                hasher.update(chunk)
            file.write(index.data)
            hasher.update(index.data)
            shards.append((file.tell(), hasher.hexdigest()))
    return shards


def _encoded_chunks(blocks: Iterable[NDArray[Any]], layout: ShardFormat) -> Iterator[bytes | memoryview]:
    """Yield encoded chunks. They may share one buffer, so each is valid only until the next is requested."""
    chunk, filled = np.empty(layout.chunk_shape, layout.stored_dtype), 0
    encode = _blosc().encode if layout.compression == "lz4" else lambda values: values.data
    for block in blocks:
        while block.shape[1]:
            count = min(CHUNK_FRAMES - filled, block.shape[1])
            chunk[:, filled : filled + count], block = block[:, :count], block[:, count:]
            if not (filled := (filled + count) % CHUNK_FRAMES):
                yield encode(chunk)
    if filled:
        chunk[:, filled:] = 0
        yield encode(chunk)


def _blosc() -> Any:
    from numcodecs import blosc

    blosc.use_threads = False  # Blosc's threads make the output nondeterministic, and do not survive a fork.
    return blosc.Blosc("lz4", 5, blosc.SHUFFLE)


class WindowReader:
    """Reads frames from the shard files straight into their destination. It may be forked or pickled."""

    def __init__(self, folder: Path, layout: ShardFormat, blocks: BlockStore | None = None) -> None:
        self._folder, self._layout, self.dtype, self._blocks = folder, layout, layout.stored_dtype, blocks
        self._chunk = np.empty(layout.chunk_shape, layout.stored_dtype)
        self._decode = _blosc().decode if layout.compression == "lz4" else None
        self._files = files_of(partial(shard_path, folder), blocks)
        self._indices: dict[int, NDArray[np.uint64]] = {}
        self._announced: set[int] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._folder, self._layout, self._blocks)

    def read_into(self, start: int, out: NDArray[Any]) -> None:
        """Read from frame `start` into `out`: (channels, frames, columns), stored dtype, contiguous per channel."""
        done, (channel_bytes, frame_bytes, _) = 0, self._chunk.strides
        while done < out.shape[1]:
            chunk, first = divmod(start + done, CHUNK_FRAMES)
            part, shard = out[:, done : done + CHUNK_FRAMES - first], chunk // SHARD_CHUNKS
            offset, size = self._index(shard)[chunk % SHARD_CHUNKS].tolist()
            if offset == ABSENT:
                raise IndexError(f"Frame {start + done} of {self._folder} lies between two clips.")
            if self._decode:
                self._inflate(shard, offset, size)
                part[:] = self._chunk[:, first : first + part.shape[1]]
            elif part.shape[1] == CHUNK_FRAMES:
                self._files.read(shard, offset, list(part), size)
            else:
                for channel, values in enumerate(part):
                    self._files.read(
                        shard, offset + channel * channel_bytes + first * frame_bytes, [values], values.nbytes
                    )
            done += part.shape[1]

    def places(self, start: int, n_frames: int) -> Iterator[Place]:
        """Yield the blocks of a store in a bucket that hold those frames. Of a compressed shard, that may be any."""
        for chunk in range(start // CHUNK_FRAMES, (start + n_frames - 1) // CHUNK_FRAMES + 1):
            shard, size = chunk // SHARD_CHUNKS, self._chunk.nbytes
            n_bytes = self._files.size(shard)
            yield from self._files.places(
                shard, *((0, n_bytes) if self._decode else (chunk % SHARD_CHUNKS * size, size))
            )
            if shard not in self._announced:
                self._announced.add(shard)
                yield from self._files.places(shard, n_bytes - INDEX_BYTES, INDEX_BYTES)

    def _inflate(self, shard: int, offset: int, size: int) -> None:
        assert self._decode is not None
        self._files.read(shard, offset, [packed := np.empty(size, np.uint8)], size)
        try:
            self._decode(packed, self._chunk)
        except (RuntimeError, ValueError) as error:
            path = shard_path(self._folder, shard)
            raise InputError(f"The store is damaged: {path} cannot be decompressed.") from error

    def _index(self, shard: int) -> NDArray[np.uint64]:
        if shard not in self._indices:
            path, index = shard_path(self._folder, shard), np.empty((SHARD_CHUNKS, 2), "<u8")
            end = max(self._files.size(shard) - INDEX_BYTES, 0)
            self._files.read(shard, end, [index], INDEX_BYTES)
            offsets, sizes = index[index[:, 0] != ABSENT].T
            if sizes.sum() != end or (offsets != sizes.cumsum() - sizes).any():
                raise InputError(f"The store is damaged: the index of {path} does not match its chunks.")
            self._indices[shard] = index
        return self._indices[shard]
