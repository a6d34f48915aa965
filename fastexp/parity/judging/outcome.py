"""What goes into the judgement of one call, and what comes out."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fastexp.parity.difference import Difference, Place, Role
from fastexp.parity.running.arithmetic import Arithmetic
from fastexp.parity.values import Values

Rerun = Callable[[Arithmetic | None], Values]
Floats = dict[Place, tuple[Tensor, Tensor]]
"""The reference's tensor and the candidate's."""


@dataclass(frozen=True)
class Evidence:
    """What the two sides gave for one call, and the means to run each again from the same start."""

    expected: Values
    found: Values
    reference: Rerun
    candidate: Rerun
    dtype: torch.dtype
    """The least precise dtype among the inputs, the outputs and autocast."""
    precision: torch.dtype | None = None
    """A dtype whose rounding the candidate is allowed, though the reference is more precise."""
    floors: Mapping[Place, Tensor] = field(default_factory=dict)
    """Absolute rounding that a value carries besides its own, as an update carries that of the weights."""
    n_input_elements: int = 0
    is_random: bool = False
    has_equal_weights: bool = True


@dataclass
class Outcome:
    difference: Difference | None = None
    tie: Difference | None = None
    """A difference in gradients that is excused, since rounding flipped a choice between equal values."""
    resolution: dict[Role, float] = field(default_factory=dict)
    """By role, about the smallest relative error that would have failed. Only what was tested in full has one."""
    formulas_agree: bool = False
    """The two sides were also compared in float64."""
    precision: torch.dtype | None = None
    """The coarser dtype that was allowed for, if any."""
    changes_inputs: bool = False
    """Both sides modify their inputs."""
    reuses_output: bool = False
    """Only the candidate overwrites its output in the next call."""
    is_vacuous: bool = False
    """The reference's output is empty, None or all NaN."""
    swamped: list[Place] = field(default_factory=list)
    """Values that are smaller than their rounding error, and could not be compared in float64."""
    notes: list[str] = field(default_factory=list)

    def absorb(self, other: "Outcome") -> None:
        self.difference = self.difference or other.difference
        self.tie = self.tie or other.tie
        self.changes_inputs |= other.changes_inputs
        self.reuses_output |= other.reuses_output
        self.is_vacuous |= other.is_vacuous
        self.formulas_agree |= other.formulas_agree
        self.precision = self.precision or other.precision
        self.swamped += [place for place in other.swamped if place not in self.swamped]
        self.notes += [note for note in other.notes if note not in self.notes]
        for role, resolution in other.resolution.items():
            self.resolution[role] = max(self.resolution.get(role, 0.0), resolution)
