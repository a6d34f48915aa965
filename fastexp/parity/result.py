"""The result of `check_pair`, and its printed form."""

from dataclasses import KW_ONLY, dataclass, field

from fastexp.parity.costs import Costs
from fastexp.parity.difference import Difference


@dataclass
class PairResult:
    """The result of `check_pair`. It is falsy if the implementations differ, and printing it gives an explanation.

    Attributes:
        difference: None if they agree. Otherwise a message string, with the attributes `kind` (such as "value" or
            "shape"), `role` (such as "output" or "gradient"), `path`, `index`, `expected` and `found`.
        n_cases: The number of test cases compared. If there is a difference, the last one showed it.
        n_ties: The number of cases in which only the gradients differed, because rounding flipped a discrete choice.
        gradients_of: The inputs and parameters whose gradients were compared.
        notes: Remarks that do not fail the check.
        costs: None if not measured. Otherwise `seconds` per call and `peak_mb` in MiB, each as (reference, candidate),
            and the median `speedup` with its `speedup_quartiles` over `n_rounds`. After a difference it is no gain.
        first_divergence: The name of the first submodule that differs on equal inputs, or None.
        resolution: For "output" and "gradient", roughly the smallest relative error that would have been detected.
        conditions: What the result assumes, such as shared weights or a lower precision.
        not_compared: What the check skipped, such as the gradients of parameters that only one module has.
    """

    difference: Difference | None = None
    n_cases: int = 0
    n_ties: int = 0
    gradients_of: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    costs: Costs | None = None
    _: KW_ONLY
    first_divergence: str | None = None
    resolution: dict[str, float] = field(default_factory=dict)
    conditions: list[str] = field(default_factory=list)
    not_compared: list[str] = field(default_factory=list)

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
