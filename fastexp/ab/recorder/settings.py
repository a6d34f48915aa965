"""What a recorder is told, and the files that it writes. The command imports this too, so it needs no torch."""

import json
import os
from pathlib import Path
from typing import Any, Literal, NamedTuple

VARIABLE = "FASTEXP_AB"
"""It holds the run's folder."""
SETTINGS_FILE, LAST_STEP_FILE, RECORDS_SUFFIX = "settings.json", "last-step", ".records"
SAMPLING_FILE = "sampling"
"""It appears once the steps are being sampled."""
EDGE = 1 << 14
"""So many values of a parameter's first row and first column are kept, to pair it by."""

Draws = Literal["real", "by_feature", "constant"]
"""Real random numbers, or the kind of factor that stands in for dropout."""


class Mode(NamedTuple):
    """How a script is made to compute. Only runs in the same mode are compared."""

    dtype: str | None = None
    """Every float is widened to this. None runs the script as written."""
    n_free: int = 0
    """The steps that train freely, before the weights are pinned. With none, the optimizers' gradients are too."""
    draws: Draws = "real"
    shake: float = 0.0
    """The relative size by which a probe moves each weight, to imitate rounding."""


class WeightPiece(NamedTuple):
    """A block of one of B's parameters, and where it lies in A's parameter `name`. All count rows, then columns."""

    name: str
    shape: tuple[int, ...]
    start: tuple[int, int]
    size: tuple[int, int]
    start_in_a: tuple[int, int]
    transposed: bool = False


class ProfilePlan(NamedTuple):
    n_steps: int | None = None
    """Those to time, or the step at which memory's peak is taken. With None, `seconds` decides."""
    seconds: float = 0
    sampled_by: int | None = None
    """The process that starts py-spy."""
    memray_in: str | None = None
    """If it is set, the run is one for memory, and this folder holds that package."""
    growth_steps: int = 0
    """After the peak, what stays alive is counted for so many steps, and then for three times as many."""


class RecorderSettings(NamedTuple):
    mode: Mode = Mode()
    n_steps: int = 0
    n_ticks: int = 0
    """If it is set, the run is only timed, for so many backward passes."""
    pieces: dict[str, list[WeightPiece]] | None = None
    """By the names of B's parameters, unless they are laid out as A's are."""
    saves_weights: str | None = None
    loads_weights: str | None = None
    """A folder through which A's first weights reach B."""
    moved: tuple[str, str] | None = None
    """The working tree, and the checkout that stands in for it."""
    profile: ProfilePlan | None = None

    @classmethod
    def read(cls) -> "RecorderSettings":
        mode, *others = json.loads(run_folder().joinpath(SETTINGS_FILE).read_text())
        return cls(Mode(*mode), *others)


def run_folder() -> Path:
    return Path(os.environ[VARIABLE])


def write_record(rank: int, record: dict[str, Any]) -> None:
    with run_folder().joinpath(f"{rank}{RECORDS_SUFFIX}").open("a") as file:
        file.write(json.dumps(record) + "\n")
