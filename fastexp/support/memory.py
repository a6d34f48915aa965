"""Peak memory of a process and its workers, in MiB."""

import ctypes
import os
import platform
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

MIB = 1 << 20
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
PROC_STATUS = Path("/proc/self/status")
MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")


def own_peak_rss_mb() -> float:
    """Return the most resident memory that this process has held since it started."""
    if peak := _peak_on_linux(PROC_STATUS):  # There, ru_maxrss would start from the size of the parent.
        return peak
    if sys.platform == "win32":
        return float(psutil.Process().memory_info().peak_wset) / MIB
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (MIB if sys.platform == "darwin" else 1024)


def peak_rss_mb(pid: int) -> float:
    """Return another process's peak. Only Linux tells its peak, so elsewhere this is what it holds now."""
    return _peak_on_linux(Path(f"/proc/{pid}/status")) or psutil.Process(pid).memory_info().rss / MIB


def available_mb() -> float:
    """Return what new processes may take: the machine's free memory, or less under a container's limit."""
    return min(float(psutil.virtual_memory().available) / MIB, total_mb())


def total_mb() -> float:
    """Return the machine's memory, or less under a container's limit."""
    limits = [psutil.virtual_memory().total]
    with suppress(OSError, ValueError):  # No such file, or a limit of "max".
        limits.append(int(MEMORY_LIMIT.read_text()))
    return float(min(limits)) / MIB


def _peak_on_linux(status: Path) -> float | None:
    lines = status.read_bytes().splitlines() if status.exists() else []
    return next((int(line.split()[1]) / 1024 for line in lines if line.startswith(b"VmHWM:")), None)


class PeakMemory:
    """This process's own peak, plus the most that its children were seen to hold for themselves.

    Forked workers share most pages with their parent, so adding their resident sizes would count those twice.
    """

    def __init__(self, interval_s: float = 2.0) -> None:
        self._interval_s = interval_s
        self._next_sample = 0.0
        self._children_mb = 0.0

    def sample_children(self, *, force: bool = False) -> None:
        if not force and time.monotonic() < self._next_sample:
            return
        private_bytes = 0
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                try:
                    private_bytes += child.memory_full_info().uss
                except psutil.AccessDenied:  # macOS shows another process's pages to root only.
                    private_bytes += child.memory_info().rss
        self._children_mb = max(self._children_mb, private_bytes / MIB)
        self._next_sample = time.monotonic() + self._interval_s

    @property
    def peak_rss_mb(self) -> float:
        return own_peak_rss_mb() + self._children_mb


class LibraryMemory:
    """How much of this process's memory went into loading code, as opposed to data and tensors.

    That is the resident pages of shared libraries, and what the process allocates between `start` and `stop`.
    Anything else counts as data, so a library that is loaded unannounced makes the data look larger, never smaller.
    """

    def __init__(self) -> None:
        self._allocated = self._before = self._depth = 0

    def count_all_so_far(self) -> None:
        self._allocated = _private_bytes()

    def start(self) -> None:
        if not self._depth:
            self._before = _private_bytes()
        self._depth += 1

    def stop(self) -> None:
        self._depth -= 1
        if not self._depth:
            self._allocated += _private_bytes() - self._before

    @contextmanager
    def loading(self) -> Iterator[None]:
        self.start()
        try:
            yield
        finally:
            self.stop()

    @property
    def total_mb(self) -> float:
        maps = psutil.Process().memory_maps() if PROC_STATUS.exists() else []
        code = sum(part.rss - part.anonymous for part in maps if ".so" in Path(part.path).suffixes)
        return float(self._allocated + code) / MIB


libraries = LibraryMemory()


def _private_bytes() -> int:
    # Only Linux tells the pages of mapped files apart. Elsewhere they are included.
    memory = psutil.Process().memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))


class MemoryTrace:
    """This process's resident size over time, in a bounded number of samples that grow sparser as it runs."""

    def __init__(self, max_samples: int = 200) -> None:
        self.samples: list[tuple[float, float]] = []
        """Seconds since the start, and MiB."""
        self._process, self._start = psutil.Process(), time.monotonic()
        self._max_samples, self._interval_s = max_samples, 0.1

    def sample(self) -> None:
        seconds = time.monotonic() - self._start
        if not self.samples or seconds > self.samples[-1][0] + self._interval_s:
            self.samples.append((round(seconds, 3), round(self._process.memory_info().rss / MIB, 1)))
        if len(self.samples) > self._max_samples:
            self.samples, self._interval_s = self.samples[::2], 2 * seconds / self._max_samples


def keep_freed_memory() -> None:
    """Keep glibc from handing freed blocks of a few MiB back to the system, and faulting them in again.

    Freeing one large block raises its thresholds for doing so. With any other allocator this does nothing.
    """
    bytes(10 * MIB)


def keep_freed_activations() -> None:
    """Do the same for all that a training step frees. This cannot be undone, so it is only for a job's own process."""
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 128 * MIB)
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 32 * MIB)  # The most that glibc raises it to by itself.
