"""Where a side's steps come from: from running its script, or from a baseline that was saved earlier."""

import base64
import json
import lzma
import time
from array import array
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fastexp.ab.processes import Refused, Running, Script, Workspace
from fastexp.ab.recorder.settings import LAST_STEP_FILE, Mode, RecorderSettings
from fastexp.ab.rule import Noise, noise_between
from fastexp.ab.steps import Step, StepPlace, fingerprints_in, steps_of
from fastexp.support.errors import InputError
from fastexp.support.files import atomic_write, check_format
from fastexp.support.secrets import masked
from fastexp.support.terminal import progress

FORMAT, KIND = 1, "fastexp.ab baseline"
FEWEST_STEPS = 20
LAYER_STEPS = (1, 2, 21)
"""A baseline keeps the outputs of layers at these steps alone, since they only say where a difference began."""


class Unrecorded(Refused):
    def __init__(self) -> None:
        super().__init__("B needs a further run of A, which a baseline cannot give. Compare the two commands directly.")


class StepSource:
    """Runs a script in any mode, and remembers its steps. Without a workspace, it has only what a baseline holds."""

    def __init__(self, script: Script, space: Workspace | None) -> None:
        self.script, self.space = script, space
        self.recordings: dict[Mode, list[Step]] = {}
        self.noises: dict[Mode, Noise] = {}

    def run(
        self, settings: RecorderSettings, stop: Callable[[Step], Any] | None = None, budget_s: float | None = None
    ) -> list[Step]:
        """Run until `stop(step)` is true, or until the steps have taken their budget."""
        if self.space is None:
            raise Unrecorded
        mode, steps, first_at = settings.mode, list[Step](), 0.0
        label = (
            f"{'A probe of ' * bool(mode.shake)}{self.script.name} {f'in {mode.dtype}' if mode.dtype else 'as written'}"
        )
        label += " without random draws" * (mode.draws != "real")
        with Running(self.script, label, self.space, settings) as run, progress(label, settings.n_steps) as advance:
            for step in steps_of(run):
                steps.append(step)
                advance(1, "")
                if stop and stop(step):
                    break
                first_at = first_at or time.monotonic()
                if budget_s and time.monotonic() - first_at > budget_s:
                    budget_s, last = None, max(len(steps) + 3, FEWEST_STEPS)
                    (run.folder / LAST_STEP_FILE).symlink_to(str(min(last, settings.n_steps)))
        return steps

    def steps(self, mode: Mode, n_steps: int, budget_s: float | None = None) -> list[Step]:
        """Return at most so many steps, and the script's ending if it comes by then."""
        known = self.recordings.get(mode)
        if known is None or (self.space and len(known) < n_steps and known and known[-1].number):
            known = self.recordings[mode] = self.run(RecorderSettings(mode, n_steps), budget_s=budget_s)
        return known[: n_steps + (len(known) == n_steps + 1 and not known[-1].number)]

    def noise(self, probe: Mode, n_steps: int) -> Noise:
        if probe not in self.noises or (self.space and len(self.noises[probe]) < n_steps):
            self.noises[probe] = noise_between(
                self.recordings[probe._replace(shake=0)], self.run(RecorderSettings(probe, n_steps))
            )
        return self.noises[probe]

    def save(self, path: Path, timing: dict[str, Any]) -> None:
        noises = [[mode, [[[*p, float(f"{x:.2g}")] for p, x in step.items() if p.kind != "layer" or k in LAYER_STEPS]
                          for k, step in enumerate(noise, 1)]] for mode, noise in self.noises.items()]  # fmt: skip
        recordings = [[mode, [list(map(_lighter, s.ranks)) for s in steps]] for mode, steps in self.recordings.items()]
        content = {
            "kind": KIND,
            "format": FORMAT,
            "command": masked(self.script.command),
            "revision": self.script.revision,
        }
        content |= {"timing": timing, "recordings": recordings, "noises": noises}
        with atomic_write(path) as file:
            file.write(lzma.compress(json.dumps(content).encode(), preset=2))


def read_baseline(path: Path) -> tuple[StepSource, dict[str, Any]]:
    """Return side A, and its timed runs."""
    try:
        content = json.loads(lzma.decompress(path.read_bytes()))
    except (lzma.LZMAError, ValueError):
        content = None
    if not isinstance(content, dict) or content.get("kind") != KIND:
        raise InputError(f"{path} is damaged, or is no baseline that --save wrote.")
    check_format(path, content["format"], FORMAT)
    source = StepSource(
        Script("A", content["command"], path.parent, content["revision"] or f"saved in {path.name}"), None
    )
    source.recordings = {Mode(*mode): list(map(Step, steps)) for mode, steps in content["recordings"]}
    for mode, noise in content["noises"]:
        source.noises[Mode(*mode)] = [{StepPlace(*entry[:-1]): entry[-1] for entry in step} for step in noise]
    return source, content["timing"]


def _lighter(record: dict[str, Any]) -> dict[str, Any]:
    kept = {p: x for p, x in fingerprints_in(record) if p.kind != "layer" or record.get("number") in LAYER_STEPS}
    numbers = array("d", (number for x in kept.values() for number in (x.squares, x.n, *x.projections)))
    return record | {"places": list(kept), "numbers": base64.b64encode(numbers).decode()}
