"""Finished and unfinished runs, as a report sees them."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastexp.result import Result, has_same_files, is_same_data
from fastexp.run_folder import STEP_PHASES, Curves, RunFolder
from fastexp.support.config_keys import (
    COMPILE_KEY,
    COMPILED_MODEL,
    COMPONENTS,
    MACHINE_KEYS,
    RECORDING_KEYS,
    comparable_text,
    differing,
    find_pairs,
    flatten,
    get_key,
    is_data_path,
)
from fastexp.support.errors import InputError

INCIDENTAL_KEYS = ("cache_dir", "overwrite", *RECORDING_KEYS, "check", "compare", "logger")
"""They do not change what is computed. Nor do paths: the data is identified by its fingerprint."""
PATHS = ("path", "store")
MAX_WARMUP_STEPS = 5


@dataclass(frozen=True, eq=False)
class Run:
    folder: RunFolder
    config: dict[str, Any]
    result: Result
    curves: Curves
    is_planned: bool = field(default=False, kw_only=True)
    """Whether a sweep's plan has it, so that a checked job is due even if it is bit-identical."""

    @property
    def n_steps(self) -> int:
        return len(self.curves.loss)

    @property
    def is_readable(self) -> bool:
        return self.result["status"] not in ("damaged", "missing")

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
    def is_checked(self) -> bool:
        return "checked" in self.impls.values() or bool(self.config["check"].get("against"))

    @property
    def over(self) -> str | None:
        """The key of `compare.over`, if it is a component's own. It is then one more part with sides."""
        key: str = self.config["compare"].get("over") or ""
        return key if key.partition(".")[0] in COMPONENTS and not key.endswith(".impl") else None

    def validations(self, metric: str) -> dict[int, float]:
        """Return a metric, such as "val/loss", by step. A damaged file gives none, since no verdict needs them."""
        try:
            return self.folder.read_validations(metric.removeprefix("val/"))
        except (InputError, OSError):
            return {}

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
    def data_mb(self) -> float | None:
        """The host's peak without what loading libraries took. Older runs did not record that."""
        libraries = self.result.get("libraries_mb")
        return None if libraries is None or "host" not in self.peaks_mb else self.peaks_mb["host"] - libraries

    @property
    def fingerprint(self) -> str | None:
        return self.data.get("fingerprint")

    @cached_property
    def impls(self) -> dict[str, str]:
        """A compiled model counts as the optimized side of one more pair."""
        side = {True: "optimized", "checked": "checked"}.get(self.config["trainer"].get("compile"))
        return find_pairs(self.config) | ({COMPILED_MODEL: side} if side else {})

    @cached_property
    def sides(self) -> dict[str, str]:
        """Which side of each pair trained, and the value of the key that `compare.over` names."""
        trained = {part: "reference" if impl == "reference" else "optimized" for part, impl in self.impls.items()}
        trained.setdefault(COMPILED_MODEL, "reference")
        return trained | ({self.over: repr(get_key(self.config, self.over))} if self.over else {})

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Everything that must be equal for two runs to be compared, but for their data."""
        ignored = {*MACHINE_KEYS, *INCIDENTAL_KEYS, COMPILE_KEY}
        return {
            key: value
            for key, value in flatten(self.config).items()
            if not ({key, key.split(".")[0]} & ignored or key.split(".")[-1] == "impl" or is_data_path(key, value))
            and not f"{key}.".startswith(f"{self.over}.")
        }

    @cached_property
    def group(self) -> str:
        """Runs in which `differences` finds nothing have the same, so that no others need to be tried."""
        return comparable_text({key: value for key, value in self.settings.items() if not key.startswith("dataset.")})

    @cached_property
    def machine(self) -> dict[str, Any]:
        flat = flatten(self.config)
        chosen = {key: flat.get(key) for key in MACHINE_KEYS if key != "trainer.device"}
        return {**chosen, "device": self.result.get("device"), "hardware": self.result["hardware"]}

    @cached_property
    def phase_times(self) -> NDArray[np.float64]:
        """(steps, STEP_PHASES) seconds, without those that compile, or the first, which warm the caches."""
        return np.delete(self.curves.time_s, self._cold_steps, axis=0)

    @cached_property
    def _cold_steps(self) -> list[int]:
        warmup = min(max(self.n_steps // 5, 1), MAX_WARMUP_STEPS)
        cold = [start + k for start in (0, *self.resumed_from) for k in range(warmup) if start + k < self.n_steps]
        return [*cold, *np.flatnonzero(self.curves.compiled).tolist()]

    @property
    def step_s(self) -> float:
        return float(self.phase_times.sum(1).mean()) if len(self.phase_times) else 0.0

    @property
    def samples_per_s(self) -> float:
        return float(np.delete(self.curves.samples, self._cold_steps).mean()) / self.step_s if self.step_s else 0.0

    @property
    def commit(self) -> str | None:
        return self.result.get("git_commit")

    @cached_property
    def identity_but_for_seed(self) -> str:
        return repr(
            (self.settings | {"seed": None}, self.fingerprint, self.impls, self.sides, self.machine, self.commit)
        )

    def share_of_step(self, part: str) -> float | None:
        """An upper bound, where a phase also holds other work: the sampler and the dataset share `data`."""
        if not len(self.phase_times) or not self.finished:
            return None
        shares = dict(zip(STEP_PHASES, (self.phase_times.mean(0) / self.step_s).tolist(), strict=True))
        loss = self.result.get("loss_share")
        model = shares["forward"] + shares["backward"] - (loss or 0)
        group = part.partition(".")[0] if part == self.over else part
        by_part = {"sampler": shares["data"], "dataset": shares["data"], "optimizer": shares["optimizer"]}
        return {**by_part, "loss": loss, "model": model, COMPILED_MODEL: model}.get(group)


@dataclass(frozen=True, eq=False)
class ScriptRun(Run):
    """A user's own script, which `fastexp.ab` has run. Its config is its command, and its steps have no phases."""

    step_times: NDArray[np.float64]

    @cached_property
    def impls(self) -> dict[str, str]:
        return {}

    @property
    def over(self) -> str | None:
        return None

    @cached_property
    def phase_times(self) -> NDArray[np.float64]:
        return np.zeros((0, len(STEP_PHASES)))

    @property
    def step_s(self) -> float:
        return float(self.step_times.mean()) if len(self.step_times) else 0.0

    @property
    def samples_per_s(self) -> float:
        return 0.0


def differences(a: Run, b: Run) -> list[str]:
    """What, other than `impl`, sets two runs apart."""
    apart = differing(a.settings, b.settings)
    swapped = [key for key in apart if key.endswith("._target_") and key in a.settings]
    groups = tuple(key.removesuffix("_target_") for key in swapped)
    keys = [key for key in apart if key in swapped or not key.startswith(groups)]
    if a.fingerprint and a.fingerprint == b.fingerprint and any(run.config["dataset"].get("store") for run in (a, b)):
        keys = [key for key in keys if not key.startswith("dataset.")]  # A store stands in for those settings.
    found = [f"{key} ({x} and {y})" for key, (x, y) in apart.items() if key in keys]
    if not found and a.machine["device"] == b.machine["device"]:  # The environment can overrule the config.
        first, second = (run.result.get("numerics") or {} for run in (a, b))
        found = [f"{key} ({x} and {second[key]})" for key, x in first.items() if second.get(key, x) != x]
    return found if same_data(a, b) else [*found, "their data"]


def same_data(a: Run, b: Run) -> bool:
    if a.fingerprint and b.fingerprint:
        inputs = a.data["inputs"]
        varied = [part for part, side in a.sides.items() if part.startswith("dataset") and side != b.sides.get(part)]
        if a.over in varied and all(a.config["dataset"].get(key) == b.config["dataset"].get(key) for key in PATHS):
            return has_same_files(a.data, b.data)  # The swept key is among the inputs, so those differ anyway.
        if inputs is None and any("." in part for part in varied):
            return has_same_files(a.data, b.data)  # Whether the two sides' items are alike is for a check to say.
        return is_same_data(a.data, b.data) or (inputs is not None and inputs == b.data["inputs"])
    return all(a.config["dataset"].get(key) == b.config["dataset"].get(key) for key in PATHS)


def edited_between(a: Run, b: Run) -> list[str]:
    """The modules that both runs imported, but with other contents."""
    first, second = (run.result.get("sources", {}) for run in (a, b))
    return [name for name, source in first.items() if second.get(name, source)["digest"] != source["digest"]]


def is_other_code(a: Run, b: Run) -> bool:
    return a.commit != b.commit or bool(edited_between(a, b))
