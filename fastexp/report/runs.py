"""Finished and unfinished runs, as a report sees them."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastexp.run_folder import RESULT_FILE, STEP_PHASES, Result, RunFolder
from fastexp.support.config_keys import MACHINE_KEYS, RECORDING_KEYS, find_pairs, flatten, is_data_path
from fastexp.support.errors import InputError

INCIDENTAL_KEYS = ("cache_dir", *RECORDING_KEYS, "check", "compare")
"""They do not change what is computed. Nor do paths: the data is identified by its fingerprint."""
MAX_WARMUP_STEPS = 5


@dataclass(frozen=True, eq=False)
class Run:
    folder: RunFolder
    config: dict[str, Any]
    result: Result

    @property
    def finished(self) -> bool:
        return bool(self.result["status"] == "finished")

    @property
    def resumed_from(self) -> list[int]:
        """The steps after which another process went on. Starting again from nothing is no such break."""
        return [step for step in self.result.get("resumed_from") or [] if step]

    @property
    def is_settling_job(self) -> bool:
        return self.config["check"]["settles"] is not None

    @property
    def data(self) -> dict[str, Any]:
        """Empty if the run ended before its data was prepared."""
        return self.result["data"] or {}

    @property
    def checks(self) -> dict[str, Any]:
        """Empty unless the run was a checked one."""
        return self.result["checks"] or {}

    @property
    def peaks_mb(self) -> dict[str, float]:
        """The peak memory of the host and of the GPU, where it is known."""
        peaks = {"host": self.result.get("peak_rss_mb"), "GPU": self.result.get("peak_device_mb")}
        return {where: peak for where, peak in peaks.items() if peak}

    @property
    def fingerprint(self) -> str | None:
        return self.data.get("fingerprint")

    @cached_property
    def impls(self) -> dict[str, str]:
        return find_pairs(self.config)

    @cached_property
    def sides(self) -> dict[str, str]:
        """Which side of each pair trained."""
        return {part: "reference" if impl == "reference" else "optimized" for part, impl in self.impls.items()}

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Everything that must be equal for two runs to be compared, but for their data."""
        ignored = {*MACHINE_KEYS, *INCIDENTAL_KEYS}
        return {
            key: value
            for key, value in flatten(self.config).items()
            if not ({key, key.split(".")[0]} & ignored or key.split(".")[-1] == "impl" or is_data_path(key, value))
        }

    @cached_property
    def machine(self) -> dict[str, Any]:
        flat = flatten(self.config)
        chosen = {key: flat.get(key) for key in MACHINE_KEYS if key != "trainer.device"}
        return {**chosen, "device": self.result.get("device"), "hardware": self.result["hardware"]}

    @cached_property
    def steps(self) -> list[dict[str, Any]]:
        steps = self.folder.read_steps()
        if self.finished and len(steps) != self.result["steps"]:
            raise InputError(f"{self.folder.steps_file} has {len(steps)} of the run's {self.result['steps']} steps.")
        return steps

    @cached_property
    def phase_times(self) -> NDArray[np.float64]:
        """(steps, STEP_PHASES) seconds, without the first steps, which compile kernels and warm caches."""
        warmup = min(max(len(self.steps) // 5, 1), MAX_WARMUP_STEPS)
        cold = {start + k for start in (0, *self.resumed_from) for k in range(warmup)}
        warm = (step for k, step in enumerate(self.steps) if k not in cold)
        rows = [[step["time_s"].get(phase, 0.0) for phase in STEP_PHASES] for step in warm]
        return np.array(rows, np.float64).reshape(-1, len(STEP_PHASES))

    @property
    def step_s(self) -> float:
        return float(self.phase_times.sum(1).mean()) if len(self.phase_times) else 0.0

    @property
    def commit(self) -> str | None:
        return self.result.get("git_commit")

    @cached_property
    def identity_but_for_seed(self) -> str:
        return repr((self.settings | {"seed": None}, self.fingerprint, self.impls, self.machine, self.commit))

    def share_of_step(self, part: str) -> float | None:
        """An upper bound, where a phase also holds other work: the sampler and the dataset share `data`."""
        if not self.step_s or not self.finished:
            return None
        shares = dict(zip(STEP_PHASES, (self.phase_times.mean(0) / self.step_s).tolist(), strict=True))
        loss = self.result.get("loss_share")
        model = shares["forward"] + shares["backward"] - (loss or 0)
        by_part = {"sampler": shares["data"], "dataset": shares["data"], "optimizer": shares["optimizer"]}
        return {**by_part, "loss": loss, "model": model}.get(part)

    def curve(self, name: str) -> NDArray[np.float64]:
        return np.array([step[name] for step in self.steps], np.float64)


def find_runs(folders: Iterable[Path]) -> list[Run]:
    """The training runs in or under the folders, each once, with a sweep's jobs in the order of their numbers."""
    runs: dict[Path, Run] = {}
    for root in folders:
        if not root.is_dir():
            raise InputError(f"{root} is not a folder.")
        found = [RunFolder(file.parent.resolve()) for file in root.rglob(RESULT_FILE)]
        found = [f for f in found if any(file.exists() for file in (f.config_file, f.steps_file, f.log_file))]
        found.sort(key=lambda folder: [(len(name), name) for name in folder.path.parts])
        loaded = [Run(folder, folder.read_config(), folder.read_result()) for folder in found]
        if not (trained := [run for run in loaded if run.result["command"] == "train"]):
            raise InputError(f"{root} holds no training run: no folder in it has one's run.yaml and {RESULT_FILE}.")
        runs |= {run.folder.path: run for run in trained}
    return list(runs.values())


def differences(a: Run, b: Run) -> list[str]:
    """What, other than `impl`, sets two runs apart."""
    swapped = [key for key in a.settings if key.endswith("._target_") and a.settings[key] != b.settings.get(key)]
    groups = tuple(key.removesuffix("_target_") for key in swapped)
    keys = [key for key in {**a.settings, **b.settings} if key in swapped or not key.startswith(groups)]
    if a.fingerprint and a.fingerprint == b.fingerprint and any(run.config["dataset"].get("store") for run in (a, b)):
        keys = [key for key in keys if not key.startswith("dataset.")]  # A store stands in for those settings.
    values = {key: (a.settings.get(key, "unset"), b.settings.get(key, "unset")) for key in keys}
    found = [f"{key} ({x} and {y})" for key, (x, y) in values.items() if x != y and repr(x) != repr(y)]  # NaN
    if not found and a.machine["device"] == b.machine["device"]:  # The environment can overrule the config.
        first, second = (run.result.get("numerics") or {} for run in (a, b))
        found = [f"{key} ({x} and {second[key]})" for key, x in first.items() if second.get(key, x) != x]
    return found if same_data(a, b) else [*found, "their data"]


def same_data(a: Run, b: Run) -> bool:
    if a.fingerprint and b.fingerprint:
        inputs = a.data["inputs"]
        return a.fingerprint == b.fingerprint or (inputs is not None and inputs == b.data["inputs"])
    return all(a.config["dataset"].get(key) == b.config["dataset"].get(key) for key in ("path", "store"))
