"""What a recorder is told through the environment."""

import json
import os
from typing import NamedTuple

VARIABLE = "FASTEXP_AB"


class Settings(NamedTuple):
    scratch: str
    """A folder that all runs share. It also marks their processes."""
    own: str
    """This run's folder, with its socket, its temporary files and all that it writes."""
    caches: list[str]
    """The folders that it may really write to."""
    leads: bool = False
    """Whether others follow its weights."""
    in_float32: bool = False
    """Whether autocast and TF32 are turned off."""
    n_ticks: int | None = None
    """If it is set, the run is only timed, for so many backward passes and optimizer steps."""
    moved: tuple[str, str] | None = None
    """The working tree, and the checkout that stands in for it."""

    @classmethod
    def read(cls) -> "Settings":
        return cls(*json.loads(os.environ[VARIABLE]))

    @property
    def socket(self) -> str:
        return f"{self.own}/socket"
