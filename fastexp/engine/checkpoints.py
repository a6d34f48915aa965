"""Files of tensors that load with `weights_only=True`, and appear whole or not at all.

A sharded run's file holds `meta` tensors in place of the sharded ones, and the name and the digests of a folder beside
it, which has their values. The file is replaced once that folder is whole, and the earlier folder is removed last.
"""

import copy
import hashlib
import io
import pickle
import re
import secrets
import shutil
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor, nn

from fastexp.engine.distributed import Ranks
from fastexp.engine.shards import Shards, is_sharded
from fastexp.parity.values import as_bytes
from fastexp.runs.folder import shard_folders
from fastexp.support.errors import InputError
from fastexp.support.files import atomic_write, check_format, digest_file
from fastexp.support.machine import Member
from fastexp.support.trees import leaves, map_every_leaf, map_leaves

FORMAT, SHARDED_FORMAT = 1, 2
ARRAY_KEY = "numpy.ndarray"
DOS_FOLDER = 0x10


class Damaged(InputError):
    """A checkpoint's bytes are not those that were saved."""


def save(path: Path, content: Mapping[str, Any]) -> None:
    try:
        with atomic_write(path) as file:
            torch.serialization.set_crc32_options(True)  # `load` checks them.
            torch.save({"format": FORMAT, **_pack(content)}, file)
    except (OSError, RuntimeError) as error:  # As it cleans up, torch replaces the system's error with one of its own.
        if not isinstance(cause := error if isinstance(error, OSError) else error.__context__, OSError):
            raise
        raise InputError(f"{path} could not be saved: {cause.strerror}. Any earlier one is still whole.") from error


def save_sharded(path: Path, content: Mapping[str, Any], ranks: Ranks) -> None:
    """Save with all ranks, each of which gives its own blocks."""
    folder = path.with_name(ranks.from_first(f"{path.stem}.shards-{secrets.token_hex(4)}"))
    tensors = {_key(place): Shards.of(leaf) for place, leaf in leaves(content) if is_sharded(leaf)}
    try:
        digests = _shard_files().write(folder, tensors, ranks)
    except InputError:
        shutil.rmtree(folder, ignore_errors=True)  # The disk may be full.
        raise
    if ranks.is_first:
        light = map_every_leaf(_placeholder, dict(content))
        save(path, light | {"format": SHARDED_FORMAT, "shards": {"folder": folder.name, "digests": digests}})
        for earlier in set(shard_folders(path)) - {folder}:
            shutil.rmtree(earlier)
    ranks.wait()


def _shard_files() -> Any:
    return import_module("fastexp.engine.shard_files")  # An unsharded run need not wait for its imports.


def _placeholder(leaf: Any) -> Any:
    return torch.empty(Shards.of(leaf).shape, dtype=leaf.dtype, device="meta") if is_sharded(leaf) else leaf


def _key(place: str) -> str:
    """Turn "['weights']['model.bias']" into "weights.model.bias"."""
    return ".".join(re.findall(r"\['?(.*?)'?\]", place))


class Stored:
    """A tensor in a sharded checkpoint that has not been read yet."""

    def __init__(self, reader: Any, key: str, like: Tensor) -> None:
        self._reader, self._key, self.shape, self.dtype = reader, key, like.shape, like.dtype

    def read(self, into: Shards, share: float = 1.0) -> None:
        """Move those blocks by `share` of the way to the stored values."""
        if into.shape != self.shape:
            raise InputError(f"The checkpoint's {self._key} has the shape {list(self.shape)}, not {list(into.shape)}.")
        self._reader.read(self._key, into, share)

    def whole(self) -> Tensor:
        tensor = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        self.read(Shards.of(tensor))
        return tensor


def _open_shards(path: Path, content: dict[str, Any], ranks: Ranks) -> dict[str, Any]:
    """Check the files, of which each rank takes its share, and put a `Stored` in place of each placeholder."""
    about = content.pop("shards")
    folder = path.resolve().with_name(Path(about["folder"]).name)
    if not folder.is_dir():
        raise Damaged(f"{path} is of a sharded run, and needs the folder {folder.name} beside it.")
    own = [(folder / Path(name).name, digest) for name, digest in about["digests"].items()][ranks.rank :: ranks.count]
    wrong = [file for file, digest in own if not file.is_file() or digest_file(file) != digest]
    for files in ranks.gather(wrong):
        if files:
            raise Damaged(f"{path} is damaged: {folder.name}/{files[0].name} is missing, or is not what was saved.")
    reader, places = _shard_files().Reader(folder), leaves(content)

    def opened(leaf: Any) -> Any:
        place, _ = next(places)
        return Stored(reader, _key(place), leaf) if isinstance(leaf, Tensor) and leaf.is_meta else leaf

    return map_every_leaf(opened, content)  # type: ignore[no-any-return]


def load(path: Path, ranks: Ranks | None = None) -> dict[str, Any]:
    """Return the content. Of a sharded run's tensors, the weights are read whole, and all others are `Stored`.

    With the `ranks` of a sharded run, which all must call it, the weights are `Stored` too.
    """
    with path.open("rb") as file:
        try:
            _check_whole(file)
            content = torch.load(file, map_location="cpu", weights_only=True)
        except MemoryError:
            raise
        except Exception as error:  # A flipped bit can make zipfile or pickle raise almost anything.
            raise Damaged(f"{path} is damaged, or was not written by fastexp.") from error
    check_format(path, content.get("format") if isinstance(content, dict) else None, SHARDED_FORMAT)
    content = {key: _unpack(value) for key, value in content.items()}
    if "shards" in content:
        content = _open_shards(path, content, ranks or Ranks(Member()))
        for key in () if ranks else {"weights", "average"} & content.keys():
            content[key] = map_leaves(Stored, Stored.whole, content[key])
    return upgrade(content)


def upgrade(saved: dict[str, Any]) -> dict[str, Any]:
    """Add to a checkpoint to resume from what the first writers of format 1 left out."""
    if "recorder" in saved:
        saved = {"fingerprint": None, "validates": False, "schedule": {}, "by_rank": [{}], **saved}
        saved["recorder"] = {"n_stale": 0, "has_varied": True, "digests": {}, **saved["recorder"]}
        for pair in saved["checks"]["pairs"].values() if saved["checks"] else ():
            pair.setdefault("evaluation_checks", 0)
            pair.setdefault("resolution", None)
    return saved


def steps_of_whole(files: Iterable[Path]) -> dict[Path, int]:
    steps = {}
    for file in sorted(files):
        with suppress(InputError):
            steps[file] = load(file, Ranks(Member()))["step"]
    return steps


def _check_whole(file: BinaryIO) -> None:
    # torch reads no CRC, and leaves a tensor unfilled if its record passes for a folder.
    with zipfile.ZipFile(file) as archive:
        if archive.testzip() or any(record.external_attr & DOS_FOLDER for record in archive.infolist()):
            raise zipfile.BadZipFile
    file.seek(0)


def weights_to_use(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Return the weights that validation would use. Only a checkpoint to resume from holds their average apart."""
    weights = copy.copy(saved["weights"])  # With its `_metadata`.
    weights.update(saved.get("average") or {})
    return weights  # type: ignore[no-any-return]


def mean_of(saved: Iterator[dict[str, Any]]) -> dict[str, Any]:
    """Return the first checkpoint, with the mean of all their floating-point weights."""
    first = next(saved)
    weights: dict[str, Tensor] = first["weights"]
    for count, checkpoint in enumerate(saved, 2):
        for name, other in checkpoint["weights"].items():
            if other.is_floating_point():
                weights[name] = torch.lerp(weights[name], other.to(weights[name].device), 1 / count)
    return first


def check_loadable(what: str, content: Mapping[Any, Any]) -> None:
    """Stop at the start for what would make every checkpoint unreadable. `what` names the content."""
    for name, value in content.items():
        if type(value) is Tensor:
            continue
        value = map_every_leaf(_placeholder, value)
        try:
            light = map_leaves(Tensor, lambda x: None if type(x) in (Tensor, nn.Parameter) else x, _pack(value))
            torch.save(light, stream := io.BytesIO())
            torch.load(io.BytesIO(stream.getvalue()), weights_only=True)
        except (pickle.PickleError, AttributeError, TypeError) as error:
            raise InputError(
                f"Checkpoints cannot hold {what}[{name!r}], a {type(value).__name__}, so they would not load again. "
                "Use numbers, strings, NumPy arrays and tensors, in any lists, tuples and dicts."
            ) from error


def weights_sha256(module: nn.Module, ranks: Ranks | None = None) -> str:
    """Return a digest that sharding does not change. For a sharded module, all `ranks` must call it."""
    digest = hashlib.sha256()
    for name, tensor in sorted(module.state_dict().items()):
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.size())}".encode())
        for _, rows in ranks.whole_rows(Shards.of(tensor)) if ranks and is_sharded(tensor) else [(0, tensor)]:
            digest.update(as_bytes(rows))
    return digest.hexdigest()


def _pack(value: Any) -> Any:
    # `weights_only` admits tensors and plain containers, but no NumPy array and no named tuple.
    if isinstance(value, np.ndarray) and value.dtype.kind in "OSU":  # torch has no such dtype.
        return {ARRAY_KEY: _pack(value.ravel().tolist()), "dtype": value.dtype.str, "shape": value.shape}
    if isinstance(value, np.ndarray):
        return {ARRAY_KEY: torch.from_numpy(np.require(value, requirements=["C", "W"]))}
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Mapping) and not hasattr(value, "_metadata"):  # A state_dict must keep that attribute.
        return {key: _pack(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return (tuple if isinstance(value, tuple) else list)(map(_pack, value))
    return value


def _unpack(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return type(value)(map(_unpack, value))
    if type(value) is not dict:
        return value
    if ARRAY_KEY not in value:
        return {key: _unpack(item) for key, item in value.items()}
    if "dtype" in value:
        return np.fromiter(_unpack(value[ARRAY_KEY]), value["dtype"]).reshape(value["shape"])
    return value[ARRAY_KEY].numpy()
