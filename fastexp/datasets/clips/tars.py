"""WebDataset's tar shards, in which the files of a sample share their name up to its first dot."""

import hashlib
import io
import json
import re
import tarfile
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, cast

import xxhash

from fastexp.datasets.audio import M4A, SUFFIXES
from fastexp.datasets.files import DOCUMENT
from fastexp.datasets.parallel import map_with_progress
from fastexp.formats.text import Observed
from fastexp.storage.digests import Digests
from fastexp.support.errors import InputError, listing
from fastexp.support.files import read_json, write_json
from fastexp.support.urls import REQUESTS_AT_ONCE, TarMember

RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")
COMPRESSED = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
MAX_FIELD_BYTES, MAX_SHARDS = 1 << 16, 1_000_000


class Sample(NamedTuple):
    key: str
    audio: Path
    digest: str
    fields: dict[str, str]
    """Each small text file by its ending, and each plain value of a JSON file by its key."""


def expanded(path: Path) -> list[Path]:
    """Return the names that WebDataset's notation stands for, as in train-{000..015}.tar."""
    found = RANGE.search(path.name)
    if not found or path.exists():
        return [path]
    numbers = range(int(found[1]), int(found[2]) + 1)
    if not 0 < len(numbers) <= MAX_SHARDS:
        raise InputError(f"{path} must count upwards, through at most {MAX_SHARDS:,} shards.")
    names = (RANGE.sub(str(number).zfill(len(found[1])), path.name, 1) for number in numbers)
    return [shard for name in names for shard in expanded(path.with_name(name))]


def named_shards(path: Path) -> list[Path]:
    """Return the tar files that a path stands for, if any."""
    if path.name.lower().endswith(COMPRESSED):
        raise InputError(f"{path} is compressed, so it cannot be read in place. Decompress it to a .tar, or unpack it.")
    shards = expanded(path) if path.suffix.lower() == ".tar" else []
    absent = [shard.name for shard in shards if not shard.is_file()]
    if absent:
        raise InputError(f"{path.parent} has no {listing(absent, 3)}.")
    return shards


def read_samples(shards: list[Path], digests: Digests) -> list[list[Sample]]:
    """Return each shard's samples. A shard is read through once, and its index is then kept in the cache."""

    def samples_of(shard: Path) -> list[Sample]:
        index = None
        if digest := digests.if_known(shard):
            with suppress(OSError, InputError):
                index = read_json(digests.folder / "tars" / digest)
        if index is None:
            index = _index(shard, digests)
            with suppress(OSError):
                write_json(digests.folder / "tars" / digests.of(shard), index)
        return [Sample(key, cast(Path, TarMember(shard, *place)), *rest) for key, place, *rest in index["samples"]]

    return list(map_with_progress("Indexing shards", samples_of, shards, REQUESTS_AT_ONCE // 2))


def _index(shard: Path, digests: Digests) -> dict[str, Any]:
    audio: dict[str, list[Any]] = {}
    fields: dict[str, dict[str, str]] = defaultdict(dict)
    with digests.reading(shard) as hasher, shard.open("rb") as raw:
        stream = io.BufferedReader(Observed(raw, hasher.update), 1 << 20)
        try:
            with tarfile.open(fileobj=stream, mode="r|", bufsize=1 << 16) as archive:
                for member in archive:
                    folder, _, name = member.name.removeprefix("./").rpartition("/")
                    if member.isdir() or name.startswith(".") or folder.startswith("__MACOSX"):
                        continue
                    if not member.isfile() or member.issparse():
                        raise InputError(f"{shard}: {member.name} is no plain file. Pack it with tar --dereference.")
                    stem, _, ending = name.partition(".")
                    key, content = f"{folder}/{stem}".lstrip("/"), archive.extractfile(member)
                    assert content is not None
                    if name.lower().endswith((*SUFFIXES, M4A)):
                        if key in audio:
                            raise InputError(f"{shard}: the sample {key} has two recordings, so it is no one clip.")
                        digest = hashlib.file_digest(content, xxhash.xxh3_128).hexdigest()  # type: ignore[call-overload]
                        audio[key] = [[member.name, member.offset_data, member.size], digest]
                    else:
                        text = content.read() if member.size <= MAX_FIELD_BYTES else b""
                        fields[key] |= _fields(ending.lower(), text, f"{shard}: {member.name}")
                end = archive.offset
        except tarfile.TarError as error:
            raise InputError(f"{shard} is cut short, damaged or compressed ({error}).") from error
        while stream.read(1 << 20):  # For its digest.
            pass
    # tarfile takes a damaged header, or the end of the file, for the end of the archive.
    with shard.open("rb") as file:
        file.seek(end)
        rest = file.read(1 << 16)
    if len(rest) < tarfile.BLOCKSIZE or rest.strip(b"\0"):
        raise InputError(f"{shard} is cut short or damaged at byte {end:,}, or is several archives joined.")
    silent = [key for key in fields if key not in audio and not DOCUMENT.fullmatch(key.rpartition("/")[2])]
    if silent:
        raise InputError(f"{shard}: these samples have no audio that can be read: {listing(silent, 3)}.")
    return {"samples": [[key, *found, fields[key]] for key, found in audio.items()]}


def _fields(ending: str, content: bytes, where: str) -> dict[str, str]:
    try:
        text = content.decode("utf-8-sig").strip()
    except UnicodeDecodeError:  # Such as an array or a picture.
        return {}
    if ending != "json" or not text:
        return {ending: text}
    try:
        record = json.loads(text)
    except ValueError as error:
        raise InputError(f"{where} is not JSON ({error}).") from error
    if not isinstance(record, dict):
        return {}
    return {key: str(value) for key, value in record.items() if isinstance(value, str | int | float)}
