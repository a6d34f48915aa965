"""Sharded tensors in a folder of `torch.distributed.checkpoint`, which any number of ranks can read."""

import io
import pickle
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import LoadPlan, ReadItem, SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.state_dict_saver import save

from fastexp.engine.distributed import Ranks, noticing_loss
from fastexp.engine.shards import Block, Shards
from fastexp.support.errors import InputError
from fastexp.support.files import digest_file

METADATA = ".metadata"
METADATA_CLASSES = {
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata", "ChunkStorageMetadata"),
        *("TensorProperties", "_MEM_FORMAT_ENCODING"),
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
}


def write(folder: Path, tensors: Mapping[str, Shards], ranks: Ranks) -> dict[str, str]:
    """Have all ranks write their blocks, and return the digest of each file."""
    try:
        with noticing_loss():
            metadata = save(
                {}, storage_writer=_Writer(folder), planner=_Saving(tensors), process_group=ranks.host_group
            )
    except CheckpointException as error:
        cause: BaseException | None = next(iter(error.failures.values()))[0]
        while cause and not isinstance(cause, OSError):  # As it cleans up, torch raises errors of its own.
            cause = cause.__context__
        if not isinstance(cause, OSError):
            cause = OSError(0, "a rank failed to write its part")
        raise InputError(f"{folder} could not be saved: {cause.strerror}. Any earlier one is still whole.") from error
    names = sorted({METADATA, *(item.relative_path for item in metadata.storage_data.values())})
    if not all(ranks.gather(all((folder / name).exists() for name in names))):
        raise InputError(f"The ranks do not see each other's files in {folder}. Put the run on a shared file system.")
    own = {name: digest_file(folder / name) for name in names[ranks.rank :: ranks.count]}
    return {name: digest for digests in ranks.gather(own) for name, digest in digests.items()}


class _Writer(FileSystemWriter):
    def storage_meta(self) -> None:
        """Keep the run's absolute path out of the files."""


class _Saving(DefaultSavePlanner):
    """Writes blocks in pieces. torch would copy each table, which is a view of a larger buffer."""

    def __init__(self, tensors: Mapping[str, Shards]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._pieces = {
            MetadataIndex(key, piece.offsets): (shards, piece)
            for key, shards in tensors.items()
            for rows in shards.row_ranges()
            for piece in shards.own_rows(*rows)
        }

    def create_local_plan(self) -> SavePlan:
        items = []
        for index, (shards, piece) in self._pieces.items():
            data = TensorWriteData(_chunk(piece), TensorProperties(shards.dtype), shards.shape)
            items.append(WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        return SavePlan(items)

    def resolve_data(self, write_item: WriteItem) -> Tensor:
        # The same memory, as a tensor that has it for all of its storage. Only then does the writer keep no copy.
        return torch.from_dlpack(self._pieces[write_item.index][1].values.cpu().contiguous())  # type: ignore[attr-defined]


def _chunk(block: Block) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(block.offsets), block.values.shape)


class Reader:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @cached_property
    def _metadata(self) -> Any:
        return _Unpickler(io.BytesIO((self._folder / METADATA).read_bytes())).load()

    def read(self, key: str, into: Shards, share: float = 1.0) -> None:
        """Move this rank's blocks by `share` of the way to the stored values. No other rank takes part."""
        if not into.blocks:
            return
        reader = FileSystemReader(self._folder)
        reader.set_up_storage_reader(self._metadata, True)
        stored = self._metadata.state_dict_metadata[key]
        items = create_read_items_for_chunk_list(key, stored, list(map(_chunk, into.blocks)))
        reader.read_data(LoadPlan(items), _Loading(into, share)).wait()


class _Loading(DefaultLoadPlanner):
    def __init__(self, into: Shards, share: float) -> None:
        super().__init__()
        self._blocks, self._share = {block.offsets: block.values for block in into.blocks}, share

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self._blocks[tuple(index.offset or ())]

    def resolve_tensor(self, read_item: ReadItem) -> Tensor:
        target: Tensor = super().resolve_tensor(read_item)
        return target if self._share == 1 else torch.empty_like(target)

    def commit_tensor(self, read_item: ReadItem, tensor: Tensor) -> None:
        if self._share != 1:
            super().resolve_tensor(read_item).lerp_(tensor, self._share)


class _Unpickler(pickle.Unpickler):
    """torch reads the metadata with a plain `pickle.load`, by which someone else's checkpoint could run code."""

    def find_class(self, module: str, name: str) -> Any:
        if name not in METADATA_CLASSES.get(module, ()):
            raise InputError(f"A checkpoint's {METADATA} names {module}.{name}, so fastexp has not written it.")
        return super().find_class(module, name)
