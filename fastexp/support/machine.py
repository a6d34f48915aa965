"""The hardware and software that a measurement came from."""

import math
import os
import platform
import re
import subprocess
import time
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs
import psutil

from fastexp.support.errors import check_choice

PACKAGES = ("fastexp", "torch", "numpy", "numba", "triton", "zarr", "hydra-core", "sentencepiece", "sacrebleu")
WAIT_POLICY = "OMP_WAIT_POLICY"
CPU_INFO = Path("/proc/cpuinfo")
CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")
BUSY_KINDS = ("user", "nice", "system", "steal")


class Member(NamedTuple):
    """A process's place among the ranks of a job."""

    rank: int = 0
    n_ranks: int = 1
    local_rank: int = 0
    rendezvous: str = ""


def torchrun_size() -> int | None:
    """Return the number of ranks, if torchrun started this process."""
    return int(os.environ["WORLD_SIZE"]) if "TORCHELASTIC_RUN_ID" in os.environ else None


def usable_cores(n_processes: int = 1) -> int:
    """Return a process's share of the physical cores, within the limits of its affinity, container and OpenMP."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):  # No such file, or a quota of "max".
        quota, period = map(int, CPU_QUOTA.read_text().split())
        limits.append(math.ceil(quota / period))
    limits = [min(limits) // n_processes]
    if os.environ.get("OMP_NUM_THREADS", "").isdecimal():
        limits.append(int(os.environ["OMP_NUM_THREADS"]))
    return max(min(limits), 1)


class ProcessorTime(NamedTuple):
    """Seconds on the cores that this process may use. Only the differences between two readings mean anything."""

    total: float
    busy: float
    """With any process, or taken away by the host of a virtual machine."""
    own: float
    """With this process, and with its children that have ended."""

    @classmethod
    def now(cls) -> "ProcessorTime":
        cores = psutil.cpu_times(percpu=True)
        if hasattr(os, "sched_getaffinity"):
            allowed = os.sched_getaffinity(0)
            cores = [core for number, core in enumerate(cores) if number in allowed] or cores
        idle = sum(core.idle + getattr(core, "iowait", 0) for core in cores)
        busy = sum(getattr(core, kind, 0) for core in cores for kind in BUSY_KINDS)
        return cls(idle + busy, busy, sum(os.times()[:4]))

    def since(self, start: "ProcessorTime") -> "ProcessorTime":
        return ProcessorTime(self.total - start.total, self.busy - start.busy, self.own - start.own)


def lacks_idle_cores(n_wanted: int) -> bool:
    """Return whether other programs leave fewer cores than that. A short look is confirmed by a longer one."""
    for seconds in (0.1, 0.4):
        start = ProcessorTime.now()
        time.sleep(seconds)
        spent = ProcessorTime.now().since(start)
        others = spent.busy - spent.own
        if others < seconds / 2 or spent.total - others > (n_wanted - 0.5) * seconds:
            return False
    return True


def hardware() -> dict[str, Any]:
    lines = CPU_INFO.read_text().splitlines() if CPU_INFO.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return {
        "cpu": names[0] if names else platform.processor() or platform.machine(),
        "cores": os.cpu_count(),
        "memory_gb": round(psutil.virtual_memory().total / (1 << 30)),
        "system": f"{platform.system()} {platform.machine()}",
    }


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def git_commit() -> str | None:
    """Return the commit of the current folder, followed by "-dirty" if tracked files have changed."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return None


def describe_machine() -> str:
    return "; ".join(", ".join(f"{key} {value}" for key, value in facts.items()) for facts in (hardware(), versions()))


def default_cache_dir() -> Path:
    return Path(os.environ.get("FASTEXP_CACHE_DIR") or platformdirs.user_cache_path("fastexp", appauthor=False))


def check_device(name: str, device: str) -> None:
    if not re.fullmatch(r"cuda:\d+", device):
        check_choice(name, device, ("auto", "cpu", "cuda", "mps"))
