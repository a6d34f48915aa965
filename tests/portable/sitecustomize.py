"""On PYTHONPATH, this takes from every process what only Linux has, and hard links. See `make test-portable`."""

import multiprocessing
import os
import sys
from importlib.abc import MetaPathFinder
from importlib.machinery import PathFinder
from pathlib import Path

LINUX_FILES = {"fastexp.support.machine": ("CPU_INFO", "CPU_QUOTA"), "fastexp.support.memory": ("PROC_STATUS",)}


class HidingLinuxFiles(MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if name not in LINUX_FILES:
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_hide(module):
            execute(module)
            for constant in LINUX_FILES[name]:
                setattr(module, constant, Path("/absent", getattr(module, constant).name))

        spec.loader.exec_module = execute_and_hide
        return spec


def refuse_link(*_, **__):
    raise OSError("This file system has no hard links.")


del os.preadv, os.sched_getaffinity
os.process_cpu_count = os.cpu_count  # As Python makes it where there is no affinity.
os.link = refuse_link
multiprocessing.set_start_method("spawn")
sys.meta_path.insert(0, HidingLinuxFiles())
