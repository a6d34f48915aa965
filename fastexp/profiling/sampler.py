"""Sampling the stacks of a process and its children, with py-spy."""

import re
import shutil
import signal
import subprocess
import sys
import sysconfig
from collections import Counter, defaultdict
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from fastexp.profiling.stacks import Stack, as_stack
from fastexp.support.errors import InputError
from fastexp.support.files import read_json
from fastexp.support.machine import usable_cores

RATE, RATE_WHEN_BUSY, SPARE_CORES = 100, 20, 0.5
"""Samples a second. Without a spare core, each one holds up all the threads of an operation."""
Samples = dict[int, Counter[Stack]]
"""Each process's main thread."""


def py_spy() -> str | None:
    return shutil.which("py-spy", path=sysconfig.get_path("scripts")) or shutil.which("py-spy")


class Sampler(ExitStack):
    """It samples from the moment that it has been made, and never pauses the process."""

    def __init__(self, program: str, pid: int, *, busy_cores: float = 0, with_children: bool = True) -> None:
        super().__init__()
        self._pid = pid
        self._file = Path(self.enter_context(TemporaryDirectory()), "samples.json")
        options = ["--idle", "--nonblocking", "--full-filenames", "--format=speedscope"]
        options += ["--subprocesses"] * with_children  # Looking for them takes 3% of a core.
        rate = RATE if usable_cores() - busy_cores > SPARE_CORES else RATE_WHEN_BUSY
        line = [program, "record", f"--pid={pid}", f"--rate={rate}", f"--output={self._file}", *options]
        errors = self.enter_context(self._file.with_name("errors").open("w+"))
        self._process = self.enter_context(
            subprocess.Popen(line, stdout=subprocess.PIPE, stderr=errors, text=True, start_new_session=True)
        )
        self.callback(self._process.kill)
        assert self._process.stdout
        if not any("Sampling process" in text for text in self._process.stdout):
            self._process.wait()
            errors.seek(0)
            said = " ".join(errors.read().split())[:200]
            self.close()
            need = "root" if sys.platform == "darwin" else "the capability SYS_PTRACE in some containers"
            raise InputError(f"py-spy cannot sample here, for which it needs {need}. It says: {said}")

    def stop(self) -> Samples:
        self._process.send_signal(signal.SIGINT)
        self._process.communicate()
        samples: Samples = defaultdict(Counter)
        found = read_json(self._file) if self._file.exists() and self._file.stat().st_size else {"profiles": []}
        for thread in found["profiles"]:
            named = re.match(r"Process (\d+)", thread["name"])
            pid = int(named[1]) if named else self._pid
            for indices, count in Counter(map(tuple, thread["samples"])).items():
                frames = (found["shared"]["frames"][k] for k in indices)
                stack = as_stack((x["file"], x["line"], x["name"]) for x in frames if x["file"])
                if stack and not stack[0].file.endswith("/threading.py"):
                    samples[pid][stack] += count
        self.close()
        return samples
