"""The checked job that backs a verdict by giving both implementations equal inputs."""

import os
import shlex
import subprocess
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from fastexp.report.pairing import differing_parts
from fastexp.report.runs import Run
from fastexp.run_folder import RunFolder
from fastexp.support.config_keys import COMPILE_KEY, COMPILED_MODEL, quoted
from fastexp.support.files import digest_json

STEPS_PAST_DRIFT = 100
STEPS_WITHOUT_DRIFT = 10


@dataclass(frozen=True)
class Settlement:
    """A rerun of the candidate with `changes`. It lies inside the candidate's folder, so reports find it there."""

    candidate: RunFolder
    folder: Path
    drift_step: int | None
    changes: dict[str, str | int]

    @classmethod
    def plan(cls, baseline: Run, candidate: Run, drift_step: int | None) -> "Settlement":
        """The start of the run, and then its trained weights. After a drift, the whole run if that fits the budget."""
        changes: dict[str, str | int] = {}
        for part in checkable_parts(baseline, candidate):
            if part == COMPILED_MODEL:
                changes[COMPILE_KEY] = "checked"
            elif part.partition(".")[0] == swept_group(baseline, candidate):
                changes["check.against"] = str(baseline.folder.path)
            else:
                changes[f"{part}.impl"] = "checked"
        changes["check.settles"] = str(candidate.folder.path)
        if candidate.config["check"]["every"] > 1:
            changes["check.every"] = 1
        if drift_step is None:
            until, is_shortened = STEPS_WITHOUT_DRIFT, candidate.n_steps > 2 * STEPS_WITHOUT_DRIFT
        else:
            until = drift_step + max(drift_step // 2, STEPS_PAST_DRIFT)
            estimate_s = baseline.phase_times.sum() + 2 * candidate.phase_times.sum()
            is_shortened = estimate_s > candidate.config["compare"]["budget_s"] and until < candidate.n_steps
        if is_shortened:
            changes["check.until"] = until
        folders = (candidate.folder.path / ("settle" if k == 1 else f"settle-{k}") for k in count(1))
        return cls(candidate.folder, next(path for path in folders if not path.exists()), drift_step, changes)

    @property
    def overrides(self) -> list[str]:
        return [f"{key}={_for_hydra(value)}" for key, value in self.changes.items()]

    @property
    def command(self) -> str:
        words = ["python", "-m", "fastexp.train", "--config-dir", str(self.candidate.path), "--config-name", "run"]
        words += [*self.overrides, f"hydra.run.dir={_for_hydra(str(self.folder))}"]
        return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def checkable_parts(baseline: Run, candidate: Run) -> list[str]:
    """The pairs in which two runs differ, but for the task, which no check can run twice."""
    return [part for part in differing_parts(baseline, candidate) if part.partition(".")[0] != "task"]


def swept_group(baseline: Run, candidate: Run) -> str | None:
    """Return the component in which the runs have other values of `compare.over`, if they have."""
    return (
        candidate.over.partition(".")[0]
        if candidate.over and candidate.over in differing_parts(baseline, candidate)
        else None
    )


def is_evidence(checked: Run, baseline: Run, candidate: Run) -> bool:
    """Return whether a checked run of the same experiment speaks of these two, and not of other sides."""
    if checked is baseline:
        return True
    group = str(candidate.over).partition(".")[0]
    if checked.config["check"].get("against"):
        is_against = checked.result.get("checked_against") == digest_json(baseline.config.get(group))
        if not is_against or checked.config[group] != candidate.config[group]:
            return False
    elif checked.sides.get(candidate.over or "") != candidate.sides.get(candidate.over or ""):
        return False
    # A check of a compiled model says nothing of the eager one, nor of the other side compiled.
    parts = (COMPILED_MODEL, "model") if COMPILED_MODEL in checked.impls | candidate.impls else ()
    return all(checked.sides.get(part) == candidate.sides.get(part) for part in parts)


def checks_all(checked: Run, baseline: Run, candidate: Run) -> bool:
    """Return whether that evidence covers every checkable part in which the two runs differ."""
    against = swept_group(baseline, candidate) if checked.config["check"].get("against") else None
    return all(
        (part != candidate.over and checked.impls.get(part) == "checked")
        or (part != COMPILED_MODEL and part.partition(".")[0] == against)
        for part in checkable_parts(baseline, candidate)
    )


def _for_hydra(value: str | int) -> str:
    text = str(value)
    is_plain = text.isascii() and all(character.isalnum() or character in "/_-." for character in text)
    return text if is_plain else quoted(text)
