"""Running a preparation's tasks on Dask. Its workers write into the cache, so they must share it with this machine."""

import ctypes
import logging
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory
from typing import Any

from fastexp.support.errors import InputError, needing_extra
from fastexp.support.terminal import log

CONNECTING_S = 30
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


class Cluster(Executor):
    """Dask's own executor, which gives the task of a worker that has died to another."""

    def __init__(self, client: Any, probe: Path) -> None:
        self._executor, self._probe = client.get_executor(pure=False), probe

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Future[Any]:
        future: Future[Any] = self._executor.submit(_in_worker, self._probe, partial(function, *arguments, **options))
        return future


def _in_worker(probe: Path, task: Callable[[], Any]) -> Any:
    # Dask tells glibc to return all freed memory at once, so that each array would be faulted in anew.
    if sys.platform == "linux" and "MALLOC_TRIM_THRESHOLD_" in os.environ:
        for option, n_bytes in ((M_TRIM_THRESHOLD, 64 << 20), (M_MMAP_THRESHOLD, 32 << 20)):
            ctypes.CDLL(None).mallopt(option, n_bytes)
    try:
        if not probe.exists():
            raise InputError(f"A Dask worker does not see {probe.parent}. Set cache_dir to a folder that all share.")
        return task()
    except InputError:
        logging.getLogger("distributed.worker").setLevel(logging.CRITICAL)  # The command says it, without a traceback.
        raise


@contextmanager
def connected(address: str, n_local_workers: int, cache_dir: Path) -> Iterator[Cluster]:
    """Yield the cluster of a scheduler, or for "local" one of new processes that only this one can reach."""
    with needing_extra("dask", "cluster"):
        from distributed import Client, KilledWorker, LocalCluster

    cache_dir.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        scheduler: Any = address
        if address == "local":
            options: dict[str, Any] = {
                "threads_per_worker": 1,
                "memory_limit": 0,
                "silence_logs": logging.CRITICAL,
                "security": True,
            }
            options["local_directory"] = stack.enter_context(TemporaryDirectory())
            loopback = {
                "host": "127.0.0.1",
                "dashboard_address": None,
                "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
            }
            scheduler = stack.enter_context(LocalCluster(n_workers=n_local_workers, **options, **loopback))
        try:
            client = stack.enter_context(Client(scheduler, timeout=CONNECTING_S, set_as_default=False))
        except (OSError, ValueError) as error:
            raise InputError(f"cluster: no Dask scheduler answers at {address} ({error}).") from error
        n_workers = len(client.nthreads())
        log.info(f"Dask has {n_workers:,} worker(s)" + ("" if n_workers else ", so the tasks wait for one"))
        probe = stack.enter_context(NamedTemporaryFile(prefix=".cluster-", dir=cache_dir.resolve()))
        try:
            yield Cluster(client, Path(probe.name))
        except KilledWorker as error:
            raise InputError(
                "One task has killed several Dask workers, perhaps for lack of memory. Finished pieces are kept."
            ) from error
