"""Raw files, stores and runs in a bucket."""

import gzip
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
import zarr
from click_logs import as_text, random_rows
from waiting import posix_only, wait_until

from fastexp.datasets import ClipsDataset, CriteoDataset, SeldDataset, TranslationDataset
from fastexp.storage import bucket
from fastexp.storage.store import Store
from fastexp.support import urls
from fastexp.support.errors import InputError
from fastexp.support.urls import as_path

DEMOS = {
    "criteo": lambda **keys: CriteoDataset(demo_rows=2000, **keys),
    "seld": lambda **keys: SeldDataset(demo_scenes=2, **keys),
    "clips": lambda **keys: ClipsDataset(demo_classes=3, **keys),
    "nat": lambda **keys: TranslationDataset(vocab_size=120, **keys),
}


def reads(requests):
    return [request for request in requests if request.startswith("GET") and "list-type" not in request]


@pytest.mark.parametrize("kind", DEMOS)
def test_a_bucket_gives_the_disks_store_and_is_not_read_again(s3, kind, tmp_path, few_clips):
    raw, make = few_clips if kind == "clips" else DEMOS[kind]().raw_path, DEMOS[kind]
    url, expected = s3.put(raw, "raw"), make(path=raw).prepare()
    found = make(path=url, cache_dir=tmp_path).prepare()
    assert (found.fingerprint, found.inputs, found.notes) == (expected.fingerprint, expected.inputs, expected.notes)
    s3.behave()
    assert make(path=url, cache_dir=tmp_path).prepare().cached
    requests = s3.behave()
    assert not reads(requests)
    assert len(requests) < 10


@pytest.mark.parametrize("form", ["gz", "parquet", "npy", "csv"])
@pytest.mark.parametrize("impl", ["reference", "optimized"])
def test_each_form_of_click_log_is_streamed(s3, form, impl, tmp_path, monkeypatch):
    monkeypatch.setattr(urls, "FIRST_BYTES", 3000)
    (raw := tmp_path / "raw").mkdir()
    chance, keys = np.random.default_rng(0), {}
    if form == "gz":
        (raw / "day_0.gz").write_bytes(gzip.compress(as_text(random_rows(400))))
    elif form == "npy":
        parts = {"labels": chance.integers(2, size=400), "dense": chance.random((400, 13), np.float32)}
        for name, array in (parts | {"sparse": chance.integers(9, size=(400, 26))}).items():
            np.save(raw / f"day_0_{name}.npy", array)
    else:
        table = pd.DataFrame({"y": chance.integers(2, size=4000), "user": chance.integers(999, size=4000)})
        getattr(table, f"to_{form}")(raw / f"log.{form}", index=False)
        keys = {"label": "y", "categorical": ["user"]}
    found = CriteoDataset(s3.put(raw), impl=impl, cache_dir=tmp_path / "cache", **keys)
    assert found.prepare().fingerprint == CriteoDataset(raw, **keys).prepare().fingerprint


def test_a_new_version_of_an_object_gives_a_new_store_and_one_that_changes_meanwhile_none(s3, tmp_path):
    def put(seed):
        (tmp_path / "log.txt").write_bytes(as_text(random_rows(100, seed)))
        return s3.put(tmp_path / "log.txt")

    before = CriteoDataset(put(0)).prepare().fingerprint
    assert (
        CriteoDataset(put(1)).prepare().fingerprint
        == CriteoDataset(tmp_path / "log.txt").prepare().fingerprint
        != before
    )
    dataset = CriteoDataset(put(2))
    fill = dataset.fill
    dataset.fill = lambda *arguments: put(3) and fill(*arguments)
    with pytest.raises(InputError, match="changed while it was being read"):
        dataset.prepare()


@pytest.mark.slow
def test_a_listing_of_several_pages_is_whole(s3, tmp_path):
    for k in range(1100):
        (tmp_path / f"{k}.txt").touch()
    folder = as_path(s3.put(tmp_path, "many"))
    assert len(folder.iterdir()) == len(folder.afresh().list_all()) == 1100


def test_a_table_finds_its_clips_beside_it_with_few_requests(s3, tmp_path, few_clips):
    shutil.copytree(few_clips, raw := tmp_path / "set/audio")
    rows = [(file.relative_to(raw).as_posix(), file.parent.name) for file in sorted(raw.rglob("*.wav"))]
    (table := tmp_path / "set/meta/clips.csv").parent.mkdir()
    pd.DataFrame(rows, columns=["file", "label"]).to_csv(table, index=False)
    url = s3.put(tmp_path / "set") + "/meta/clips.csv"
    assert ClipsDataset(url, cache_dir=tmp_path).prepare().fingerprint == ClipsDataset(table).prepare().fingerprint
    assert len(reads(s3.behave())) <= 2 * len(rows) + 2


@pytest.mark.parametrize("fault", ["throttle", "hang up"])
def test_a_passing_fault_is_retried(s3, fault, tmp_path):
    raw = DEMOS["criteo"]().raw_path
    url = s3.put(raw)
    s3.behave(fault=fault, on="/day_", every=3)
    assert CriteoDataset(url, cache_dir=tmp_path).prepare().fingerprint == CriteoDataset(raw).prepare().fingerprint


def test_what_cannot_be_retried_is_a_short_message_without_the_credentials(cli, s3):
    url = s3.put(DEMOS["criteo"]().raw_path, "raw")
    cli.criteo(f"dataset.path={url}-not").refused("does not exist")
    cli.criteo("dataset.path=s3://no-such-bucket/raw").refused("does not exist")
    cli.criteo("dataset.path=s4://bucket/raw").refused("no kind of URL")
    cli.criteo("dataset.path=s3://me:hunter2pass@bucket/raw").refused("without a password")
    run = cli.criteo(f"dataset.path={url}", "trainer.max_steps=1", f"cache_dir={cli.folder}/cache").succeeded()
    s3.behave(fault="deny")
    cli.criteo(f"dataset.path={url}").refused(f"Access to {url} is denied")
    written = b"".join(file.read_bytes() for file in cli.folder.rglob("*") if file.is_file())
    assert url.encode() in (run.folder / "run.yaml").read_bytes()
    assert not any(x.encode() in written for x in ("hunter2pass", os.environ["AWS_SECRET_ACCESS_KEY"], "MADEUPKEY"))


def test_a_clip_that_cannot_be_fetched_is_not_skipped_as_a_bad_one(s3, tmp_path, few_clips):
    dataset = ClipsDataset(s3.put(few_clips), skip_bad_clips=True, cache_dir=tmp_path)
    fill = dataset.fill

    def denied(*arguments):
        urls._recent.cache_clear()
        s3.behave(fault="deny", on=".wav")
        return fill(*arguments)

    dataset.fill = denied
    with pytest.raises(InputError, match="is denied"):
        dataset.prepare()


def test_without_the_driver_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(InputError, match=r"fastexp\[gcs\]"):
        CriteoDataset("gs://bucket/logs").prepare()


def test_predict_and_init_from_read_urls(cli, s3):
    run = cli.criteo("trainer.max_steps=2").succeeded()
    Path("rows.txt").write_bytes(as_text(random_rows(30)))
    url = s3.put(run.folder)
    cli.run("predict", run.folder, "rows.txt", "--output", "local.csv").succeeded()
    cli.run("predict", url, s3.put("rows.txt"), "--output", "remote.csv").succeeded()
    assert Path("remote.csv").read_text() == Path("local.csv").read_text()
    s3.behave()
    started = cli.criteo(f"init_from={url}", "optimizer.lr=0", "trainer.max_steps=1").succeeded()
    assert started.result()["weights_sha256"] == run.result()["weights_sha256"]
    assert not reads(s3.behave())
    cli.criteo(f"init_from={url}/other").refused("there is no s3://")


# Stores.


def published(cli, s3, kind):
    """Return a run on the demo data, and the override that names its store in the bucket."""
    run = getattr(cli, kind)().succeeded()
    Store(Path(run.result()["data"]["store"])).publish(f"{s3.url}/store.zarr")
    return run, f"dataset.store={s3.url}/store.zarr"


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", DEMOS)
@pytest.mark.slow
def test_a_published_store_trains_to_the_same_weights_through_a_small_cache(cli, s3, kind, workers, monkeypatch):
    monkeypatch.setattr(bucket, "ROW_BLOCK_BYTES", 1 << 13)
    expected, store = published(cli, s3, kind)
    n_bytes = sum(x.stat().st_size for x in Path(expected.result()["data"]["store"]).rglob("c.*"))
    keys = store, f"cache_dir={cli.folder}/cache", f"cache_gb={n_bytes / 4e9}", f"trainer.workers={workers}"
    found = getattr(cli, kind)(*keys, fresh=bool(workers)).succeeded().result()
    for key in ("weights_sha256", "metrics"):
        assert found[key] == expected.result()[key]
    assert found["data"]["fingerprint"] == expected.result()["data"]["fingerprint"]
    assert 0 < sum(x.stat().st_size for x in Path("cache/blocks").glob("[0-9a-f]*")) <= n_bytes / 4


def test_prepare_publishes_a_store_that_zarr_opens_and_never_over_other_files(cli, s3):
    def publish(url, *keys):
        return cli.train("dataset=criteo", f"publish={url}", *keys, command="prepare")

    store = publish(f"{s3.url}/a").succeeded().result()["data"]["store"]
    remote, local = zarr.open_group(f"{s3.url}/a", mode="r"), zarr.open_group(store, mode="r")
    assert sorted(remote.keys()) == sorted(local.keys())
    assert np.array_equal(remote["ids"][:], local["ids"][:])
    assert "holds this store already" in publish(f"{s3.url}/a").succeeded().err
    publish(f"{s3.url}/a", "dataset.frequency_threshold=9").refused("already holds")
    publish("folder").refused("must be a URL")
    cli.run("stores", "--verify", f"{s3.url}/a").succeeded()


@pytest.mark.parametrize("stops_at", ["dense/c.0.0", "ids/zarr.json", "store/zarr.json"])
def test_a_publication_that_stops_leaves_no_store_and_goes_on(s3, stops_at):
    store, url = DEMOS["criteo"]().store, f"{s3.url}/store"
    s3.behave(fault="deny", on=stops_at)
    with pytest.raises(InputError, match="denied"):
        store.publish(url)
    s3.behave()
    with pytest.raises(InputError, match="not a whole store"):
        Store(url)
    with pytest.raises(FileNotFoundError):
        zarr.open_group(url, mode="r")
    store.publish(url)
    assert np.array_equal(Store(url, verify=True)["ids"].read(), store["ids"].read())


@pytest.mark.parametrize("is_copied", [False, True])
def test_damage_in_the_bucket_is_refused_and_in_the_cache_is_mended(s3, tmp_path, is_copied):
    store, url = DEMOS["criteo"]().store, f"{s3.url}/store"
    s3.put(store.path, "store") if is_copied else store.publish(url)
    assert np.array_equal(Store(url, tmp_path)["ids"].read(), store["ids"].read())
    for block in tmp_path.glob("blocks/[0-9a-f]*"):
        block.write_bytes(bytes(block.stat().st_size))
    assert np.array_equal(Store(url, tmp_path)["ids"].read(), store["ids"].read())

    chunk = as_path(url) / "dense/c.0.0"
    chunk.write_bytes(b"\1" + chunk.read_bytes()[1:])
    with pytest.raises(InputError, match=r"dense/c\.0\.0 has changed"):
        Store(url, tmp_path)["dense"].read()
    chunk.unlink()
    with pytest.raises(InputError, match=r"dense/c\.0\.0 is missing"):
        Store(url, tmp_path)


def test_later_batches_are_fetched_ahead_and_once(s3, tmp_path, monkeypatch):
    monkeypatch.setattr(bucket, "ROW_BLOCK_BYTES", 1 << 12)
    DEMOS["criteo"]().store.publish(url := f"{s3.url}/store")
    store = Store(url, tmp_path, cache_gb=40 * 4096 / 1e9)
    ids, on_demand = store["ids"], []
    fetch = store.blocks._fetch

    def noted(places):
        on_demand.extend(places * (threading.current_thread() is threading.main_thread()))
        return fetch(places)

    store.blocks._fetch = noted
    starts = np.random.default_rng(0).permutation(range(0, 1900, 100)).tolist()
    for start in store.blocks.prefetching(starts, lambda start: ids.places([start], [start + 20])):
        ids.read(start, start + 20)
    assert not on_demand
    assert len([x for x in reads(s3.behave()) if "ids/c" in x]) == len(starts)


# Mirrors.


def mirrored(s3):
    root = as_path(f"{s3.url}/run")
    return {path.relative_to(root).as_posix(): path for path in root.list_all()}


def test_a_finished_run_is_mirrored_whole_and_goes_on_elsewhere(cli, s3):
    mirror, keys = f"{s3.url}/run", ("trainer.validate_every=2", "trainer.average_best=2", "trainer.max_epochs=null")
    run = cli.toy(f"trainer.mirror={mirror}", "trainer.max_steps=8", *keys).succeeded()
    files = mirrored(s3)
    assert {name for name in files if "/" in name} == {f"checkpoints/{x.name}" for x in run.folder.glob("*/*.pt")}
    assert all(path.read_bytes() == (run.folder / name).read_bytes() for name, path in files.items() if name[0] != ".")
    cli.toy(f"trainer.mirror={mirror}").refused("holds a run already")

    cli.run("train", f"resume={mirror}", "trainer.max_steps=12").succeeded()
    expected = cli.toy("trainer.max_steps=12", *keys).result()["weights_sha256"]
    assert json.loads(mirrored(s3)["result.json"].read_bytes())["weights_sha256"] == expected
    cli.run("train", f"resume={run.folder}", "trainer.max_steps=10").refused("has gone on elsewhere")
    cli.run("train", f"resume={mirror}", "hydra.run.dir=outputs/run").refused("is not empty")
    cli.run("train", f"resume={s3.url}/nothing").refused("holds no run")


def test_a_mirror_that_cannot_be_written_stops_the_run_at_once(cli, s3):
    s3.behave(fault="deny", on="PUT")
    assert cli.toy(f"trainer.mirror={s3.url}/run").refused("is denied").result()["steps"] == 0
    s3.behave()
    cli.toy(f"trainer.mirror={s3.put('toy.py', 'mine/toy.py').removesuffix('/toy.py')}").refused("other files")


def test_each_job_of_a_sweep_has_a_mirror_of_its_own(cli, s3):
    cli.toy("-m", "impl=reference,optimized", f"trainer.mirror={s3.url}/run").succeeded()
    assert {name for name in mirrored(s3) if name.endswith("last.pt")} == {f"{k}/checkpoints/last.pt" for k in "01"}


@pytest.mark.slow
@posix_only
@pytest.mark.parametrize("more", [[], ["trainer.shard=true", "trainer.ranks=2"]])
def test_a_killed_run_whose_folder_is_gone_resumes_to_the_unbroken_weights(cli, s3, more):
    keys = ["dataset=clips", "trainer.max_steps=90", "trainer.checkpoint_every=2", "trainer.validate_every=15", *more]
    keys += ["trainer.average_best=2", "trainer.device=cpu", "trainer.threads=1"]
    expected, mirror = cli.train(*keys, fresh=True).succeeded().result(), f"{s3.url}/run"
    s3.behave(delay_s=0.01)
    for attempt, step in enumerate((20, 45, 70)):
        start = [f"resume={mirror}"] if attempt else [*keys, f"trainer.mirror={mirror}"]
        command = subprocess.Popen([sys.executable, "-m", "fastexp.train", *start, "hydra.run.dir=gone"])
        steps = Path("gone/steps.jsonl")
        wait_until(lambda: steps.exists() and steps.read_text().count("\n") >= step)  # noqa: B023
        time.sleep(0.03 * attempt)
        for process in (psutil.Process(command.pid), *psutil.Process(command.pid).children(recursive=True)):
            process.kill()
        command.wait()
        shutil.rmtree("gone")
    cli.run("train", f"resume={mirror}", "hydra.run.dir=last", fresh=True).succeeded()
    found = json.loads(Path("last/result.json").read_text())
    assert (found["weights_sha256"], found["metrics"]) == (expected["weights_sha256"], expected["metrics"])
    assert found["resumed_from"][-1] > 0
