"""The result of `check_pair`, and how it reads."""

from dataclasses import KW_ONLY, dataclass, field

from fastexp.parity.costs import Costs
from fastexp.parity.difference import Difference


@dataclass
class PairResult:
    """The verdict on two implementations. It is false if they differ, and printing it explains."""

    difference: Difference | None = None
    n_cases: int = 0
    """The sets of inputs that were compared. With a difference, the last is the one that showed it."""
    n_ties: int = 0
    """Those on which rounding flipped a discrete choice, so that only the gradients differed."""
    gradients_of: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    costs: Costs | None = None
    """Time and memory. Beside a difference they are no gain, since the sides compute different things."""
    _: KW_ONLY
    first_divergence: str | None = None
    """The name of the first submodule that differs on equal inputs."""
    resolution: dict[str, float] = field(default_factory=dict)
    """For "output" and "gradient": about the smallest error, relative to the tensor, that would have been seen."""
    conditions: list[str] = field(default_factory=list)
    """What the verdict rests on, such as shared weights or a lower precision."""
    not_compared: list[str] = field(default_factory=list)
    """What a pass does not cover, such as the gradients of parameters that have no counterpart."""

    def __bool__(self) -> bool:
        return self.difference is None

    def __repr__(self) -> str:
        lines = self._describe_pass() if self.difference is None else self._describe_difference(self.difference)
        return "\n".join([*lines, *self.notes])

    def _describe_pass(self) -> list[str]:
        ties = [f"with {self.n_ties} tie(s)"] if self.n_ties else []
        verdict = ", ".join([f"The same on {self.n_cases:,} case(s)", *ties, *self.conditions])
        if self.not_compared:
            verdict += f", but only in part. Not compared: {'; '.join(self.not_compared)}"
        gradients = f"the gradients of {', '.join(self.gradients_of)}" if self.gradients_of else "no gradients"
        lines = [f"{verdict}. Compared: the outputs, and {gradients}."]
        names = {"output": "an output", "gradient": "a gradient", "input": "a changed input"}
        if seen := [f"{size:.0e} of {names[role]}" for role, size in self.resolution.items() if role in names and size]:
            lines.append(f"An error of about {' or '.join(seen)} would have shown.")
        return [*lines, *([str(self.costs)] if self.costs else [])]

    def _describe_difference(self, difference: str) -> list[str]:
        lines = [f"{', '.join([f'DIFFERENT, on case {self.n_cases}', *self.conditions])}: {difference}"]
        if self.first_divergence:
            lines.append(f"The first submodule that differs on equal inputs is {self.first_divergence}.")
        if worst := getattr(difference, "worst_elements", []):
            lines += ["The worst elements:", *(f"  {line}" for line in worst)]
        if self.costs:
            lines += ["What each side costs, though they do not compute the same:", self.costs.table()]
        return lines
