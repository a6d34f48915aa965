"""WebDataset's tar shards."""

import gzip
import io
import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

from fastexp.datasets import ClipsDataset
from fastexp.support.errors import InputError


@pytest.fixture
def folder(few_clips):
    return few_clips


def write_tar(path, members, form=tarfile.PAX_FORMAT):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w", format=form) as archive:
        for name, content in members:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def members(files, label=lambda file: ("cls", file.parent.name)):
    return [
        (f"./{file.parent.name}/{'long' * 30}{file.stem}.{ending}", content)
        for file in files
        for ending, content in [("wav", file.read_bytes()), (label(file)[0], label(file)[1].encode() + b"\n")]
    ]


def write_shards(folder, target, **options):
    files = sorted(folder.rglob("*.wav"))
    for k, start in enumerate(range(0, len(files), len(files) // 3 + 1)):
        write_tar(target / f"shard-{k:03}.tar", members(files[start:][: len(files) // 3 + 1], **options))
    return target


def fingerprint(path, **keys):
    return ClipsDataset(path, **keys).prepare().fingerprint


def test_shards_give_the_store_of_their_clips_and_are_indexed_once(folder, tmp_path, monkeypatch):
    shards = write_shards(folder, tmp_path / "shards")
    assert fingerprint(shards) == fingerprint(folder)
    monkeypatch.delattr("fastexp.datasets.clips.tars._index")
    assert fingerprint(shards / "shard-{000..002}.tar") == fingerprint(folder)
    with pytest.raises(InputError, match=r"has no shard-003\.tar"):
        fingerprint(shards / "shard-{000..003}.tar")


def test_a_label_may_be_a_field_of_json_and_is_not_guessed(folder, tmp_path):
    shards = write_shards(folder, tmp_path, label=lambda file: ("json", json.dumps({"word": file.parent.name, "n": 1})))
    with pytest.raises(InputError, match=r"set dataset\.label_column.*word, n"):
        fingerprint(shards)
    prepared = ClipsDataset(shards, label_column="word").prepare()
    assert prepared.fingerprint == fingerprint(folder)
    assert "Not used, of the samples' fields: n." in prepared.notes


def test_splits_come_from_names_or_fields_and_share_no_audio(folder, tmp_path):
    files = sorted(folder.rglob("*.wav"))
    parts = {"train": files[0::3], "valid": files[1::3], "test": files[2::3]}
    for split, own in parts.items():
        write_tar(tmp_path / f"named/{split}-000.tar", members(own))
    splits = {file: split for split, own in parts.items() for file in own}
    as_json = members(files, lambda file: ("json", json.dumps({"label": file.parent.name, "split": splits[file]})))
    assert fingerprint(write_tar(tmp_path / "all.tar", as_json)) == fingerprint(tmp_path / "named")
    assert ClipsDataset(tmp_path / "named").prepare().splits["test"] == len(parts["test"])
    write_tar(tmp_path / "named/test-001.tar", members(files[:1]))
    with pytest.raises(InputError, match="the same audio, in two splits"):
        fingerprint(tmp_path / "named")


@pytest.mark.parametrize("damage", ["cut in a file", "cut between files", "header", "joined", "gzip", "no audio"])
def test_a_damaged_shard_loses_no_clip_silently(folder, tmp_path, damage):
    own = members(sorted(folder.rglob("*.wav")))
    shard = write_tar(tmp_path / "a.tar", own[1:] if damage == "no audio" else own, tarfile.GNU_FORMAT)
    with tarfile.open(shard) as archive:
        data, place = shard.read_bytes(), archive.getmembers()[20].offset
    changed = {
        "cut in a file": data[: place + 3000],
        "cut between files": data[:place],
        "header": data[:place] + b"x" * 512 + data[place + 512 :],
        "joined": data + data,
        "gzip": gzip.compress(data),
    }
    shard.write_bytes(changed.get(damage, data))
    with pytest.raises(InputError, match=r"a\.tar"):
        fingerprint(shard)


def test_shards_in_a_bucket_are_read_in_place_and_predicted_on(cli, s3, folder):
    url = s3.put(write_shards(folder, Path("shards")))
    run = cli.clips(f"dataset.path={url}", "sampler.n_labels=3", f"cache_dir={cli.folder}/cache").succeeded()
    assert run.result()["data"]["fingerprint"] == fingerprint(folder)
    s3.behave()
    assert ClipsDataset(url, cache_dir="cache").prepare().cached
    assert not [request for request in s3.behave() if ".tar" in request]
    for name, source in {"tars": url + "/shard-{000..002}.tar", "files": folder}.items():
        cli.run("predict", run.folder, source, "--output", f"{name}.npz").succeeded()
    assert np.array_equal(np.load("tars.npz")["embeddings"], np.load("files.npz")["embeddings"])
