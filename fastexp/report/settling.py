"""The checked job that tells drift from a fault."""

import os
import shlex
import subprocess
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from fastexp.report.pairing import differing_parts
from fastexp.report.runs import Run
from fastexp.run_folder import RunFolder

STEPS_PAST_DRIFT = 100


@dataclass(frozen=True)
class Settlement:
    """A rerun of the candidate with `changes`. It lies inside the candidate's folder, so reports find it there."""

    candidate: RunFolder
    folder: Path
    drift_step: int
    changes: dict[str, str | int]

    @classmethod
    def plan(cls, baseline: Run, candidate: Run, drift_step: int) -> "Settlement":
        """The whole run where that fits `compare.budget_s`; otherwise its start, and then its trained weights."""
        changes: dict[str, str | int] = {f"{part}.impl": "checked" for part in differing_parts(baseline, candidate)}
        changes["check.settles"] = str(candidate.folder.path)
        if candidate.config["check"]["every"] > 1:
            changes["check.every"] = 1
        estimate_s = baseline.phase_times.sum() + 2 * candidate.phase_times.sum()
        until = drift_step + max(drift_step // 2, STEPS_PAST_DRIFT)
        if estimate_s > candidate.config["compare"]["budget_s"] and until < len(candidate.steps):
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


def _for_hydra(value: str | int) -> str:
    text = str(value)
    is_plain = text.isascii() and all(character.isalnum() or character in "/_-." for character in text)
    return text if is_plain else "'" + text.replace("'", r"\'") + "'"
