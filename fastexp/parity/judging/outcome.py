"""What goes into the judgement of one call, and what comes out."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from fastexp.parity.difference import Difference, Gap, Place, Role
from fastexp.parity.running.arithmetic import Arithmetic
from fastexp.parity.values import Values

LARGE = 1 << 20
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

    @cached_property
    def is_large(self) -> bool:
        return is_large(self.expected.values())


def is_large(leaves: Iterable[object]) -> bool:
    """Whether a call has so many results that reruns which can add little are left out."""
    return sum(leaf.numel() for leaf in leaves if isinstance(leaf, Tensor) and not leaf.is_sparse) > LARGE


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
    has_result: bool = False
    """The reference gave something other than None, empty tensors and NaN."""
    is_exact: bool = True
    gaps: list[Gap] = field(default_factory=list)
    is_large: bool = False
    has_own_backward: bool = False
    """The candidate's graph has a backward function that is not one of torch's."""
    digest: int | None = None
    """Of the candidate's results, if they are large and were checked in full."""
    notes: list[str] = field(default_factory=list)

    def absorb(self, other: "Outcome") -> None:
        self.difference = self.difference or other.difference
        self.tie = self.tie or other.tie
        self.changes_inputs |= other.changes_inputs
        self.has_result |= other.has_result
        self.is_exact &= other.is_exact
        self.formulas_agree |= other.formulas_agree
        self.precision = self.precision or other.precision
        self.gaps += [gap for gap in other.gaps if gap not in self.gaps]
        self.notes += [note for note in other.notes if note not in self.notes]
        for role, resolution in other.resolution.items():
            self.resolution[role] = max(self.resolution.get(role, 0.0), resolution)
