"""Preparing on Dask, on 127.0.0.1."""

import os
import signal
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
from click_logs import as_text, random_rows
from waiting import posix_only

from fastexp.datasets import ClipsDataset, CriteoDataset, SeldDataset, cluster
from fastexp.features import Salsa
from fastexp.support.errors import InputError

distributed = pytest.importorskip("distributed")
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def address():
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as own:
        yield own.scheduler_address


def assert_same_store(make, address, tmp_path):
    found = make(cluster=address, cache_dir=tmp_path / "on-dask").prepare()
    expected = make(cache_dir=tmp_path / "on-threads").prepare()
    assert (found.fingerprint, found.inputs, found.notes) == (expected.fingerprint, expected.inputs, expected.notes)
    assert make(cache_dir=tmp_path / "on-dask").prepare().cached


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"shuffle": True, "separate_missing": True, "id_modulus": 7, "limit": 300},
        {"remap": False},
        {"compat": "torchrec", "split": [0.5, 0.3, 0.2]},
    ],
)
def test_criteos_text(address, tmp_path, keys):
    for day in range(3):
        (tmp_path / "raw").mkdir(exist_ok=True)
        (tmp_path / f"raw/day_{day}").write_bytes(as_text(random_rows(300, day, n_ids=90)))
    assert_same_store(lambda **own: CriteoDataset(tmp_path / "raw", **keys, **own), address, tmp_path)


@pytest.mark.parametrize("keys", [{}, {"separate_missing": True, "multi_hot": {"tags": "|"}}])
def test_a_table_whose_files_meet_and_spell_their_ids_otherwise(address, tmp_path, keys):
    (tmp_path / "raw").mkdir()
    for day in range(3):
        chance = np.random.default_rng(day)
        users = [f"{user}{'.0' * (day == 1)}" if user else "" for user in chance.integers(60, size=400)]
        tags = ["|".join(chance.choice(list("abcdefg"), chance.integers(3 + day))) for _ in users]
        table = pd.DataFrame({"y": chance.integers(2, size=400), "user": users, "tags": tags})
        table.to_csv(tmp_path / f"raw/day_{day}.csv", index=False)
    keys = keys | {"label": "y", "categorical": ["user"]}
    assert_same_store(lambda **own: CriteoDataset(tmp_path / "raw", **keys, **own), address, tmp_path)


def test_clips_and_recordings(address, tmp_path):
    assert_same_store(lambda **own: ClipsDataset(demo_classes=5, **own), address, tmp_path)
    assert_same_store(lambda **own: SeldDataset(demo_scenes=2, **own), address, tmp_path)


def test_a_bad_row_on_a_worker_is_named(address, tmp_path):
    (tmp_path / "log.txt").write_bytes(as_text(random_rows(300)) + b"7" + as_text(random_rows(1))[1:])
    with pytest.raises(InputError, match="line 301"):
        CriteoDataset(tmp_path / "log.txt", cluster=address).prepare()


def test_a_worker_without_the_cache_is_refused(address, tmp_path):
    with cluster.connected(address, 1, tmp_path) as workers:
        workers._probe = tmp_path / "elsewhere/probe"
        with pytest.raises(InputError, match="a folder that all share"):
            workers.submit(int).result()


class Dying(Salsa):
    """Notes each recording that it begins, and kills its worker in the third."""

    def blocks(self, audio):
        if os.getpid() != self.parent:
            with Path(self.notes).open("a") as file:
                file.write("begun\n")
                if file.tell() == 3 * len("begun\n"):
                    file.flush()
                    os.kill(os.getpid(), signal.SIGKILL)
        return super().blocks(audio)


@posix_only
def test_a_killed_worker_costs_only_its_piece(tmp_path):
    import cloudpickle

    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    features = Dying()
    features.parent, features.notes = os.getpid(), str(tmp_path / "begun")
    assert_same_store(lambda **own: SeldDataset(features=features, demo_scenes=4, threads=2, **own), "local", tmp_path)
    n_recordings = len(SeldDataset(demo_scenes=4).raw_files.found[0])
    assert (tmp_path / "begun").read_text().count("begun") == n_recordings + 1


def test_the_local_cluster_listens_only_on_loopback_and_ends(tmp_path):
    with cluster.connected("local", 1, tmp_path) as workers:
        pid = workers.submit(os.getpid).result()
        sockets = [x for process in (psutil.Process(), psutil.Process(pid)) for x in process.net_connections()]
        assert {x.laddr.ip for x in sockets} == {"127.0.0.1"}
    assert not psutil.pid_exists(pid)


def test_the_command_prepares_on_a_cluster_and_trains(cli):
    run = cli.clips("cluster=local", f"cache_dir={cli.folder}/cache", fresh=True).succeeded()
    assert run.result()["weights_sha256"] == cli.clips().result()["weights_sha256"]
    assert "Dask has 1 worker(s)" in run.err
    cli.nat("cluster=local").refused("prepared on one machine")
