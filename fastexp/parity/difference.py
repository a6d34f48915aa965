"""What a comparison reports: where two implementations differ and how, or what it could not compare."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Self

Role = Literal["output", "gradient", "input", "state", "update", "data"]
Kind = Literal[
    "value",  # Other numbers, beyond the tolerance.
    "formula",  # Within rounding in the original dtype, but different in float64.
    "shape",
    "dtype",
    "missing",  # Only one side has it.
    "mutation",  # One side writes to its inputs, or to a tensor of the backward pass.
    "stale",  # The candidate repeats an earlier result for other inputs.
    "unrepeatable",  # A side disagrees with itself.
    "random",  # The sides draw other random numbers.
    "distribution",  # Over many draws, the sides are not alike.
    "exception",
]
GapName = Literal[
    "no_output",
    "outputs",
    "gradients",
    "parameters",
    "training_mode",
    "evaluation_mode",
    "state",
    "rounding",
    "time_limit",
    "exploring",
    "rare_events",
    "small_bias",
]
"""What `allow` takes. docs/check-pair.md explains each."""


class Gap(str):
    """Words for something that the reference does and a check could not compare.

    Attributes:
        name: What the caller passes in `allow` to accept it.
        remedy: A sentence that says how else to close it, or nothing.
    """

    name: GapName
    remedy: str

    def __new__(cls, words: str, name: GapName = "outputs", remedy: str = "") -> Self:
        self = super().__new__(cls, words)
        self.name, self.remedy = name, remedy
        return self


class Place(NamedTuple):
    """One compared value, such as the gradient of `layers.0.weight`."""

    role: Role
    path: str

    def __str__(self) -> str:
        if self.role in ("gradient", "update"):
            return f"the {self.role} of {self.path}"
        if self.role in ("input", "state"):
            return f"after the call, {self.path}"
        return self.path


class Difference(str):
    """A message that describes a mismatch, with its details as attributes.

    Attributes:
        kind: How the sides differ. See `Kind`.
        role: Whether `path` names an output, the tensor whose gradient differs, an input, or a module's state.
        path: Such as "output[0]", "input['mask']" or "layers.0.weight".
        index: The worst element, where the difference has one.
        expected: The reference's element, shape or dtype.
        found: The candidate's element, shape or dtype.
        worst_elements: A line for each of the few worst elements.
    """

    kind: Kind
    role: Role | None
    path: str | None
    index: tuple[int, ...] | None  # type: ignore[assignment]
    expected: Any
    found: Any
    worst_elements: list[str]

    def __new__(
        cls,
        sentence: str,
        kind: Kind = "value",
        place: Place | None = None,
        *,
        index: tuple[int, ...] | None = None,
        expected: Any = None,
        found: Any = None,
        worst_elements: Sequence[str] = (),
    ) -> Self:
        self = super().__new__(cls, sentence)
        self.kind = kind
        self.role, self.path = place or (None, None)
        self.index, self.expected, self.found = index, expected, found
        self.worst_elements = list(worst_elements)
        return self

    @classmethod
    def of_frozen(cls, name: str, trained_in: str) -> "Difference":
        sentence = f"the parameter {name} requires a gradient only in the {trained_in}"
        return cls(sentence, "missing", Place("gradient", name))

    def reworded(self, sentence: str, kind: Kind | None = None) -> "Difference":
        """The same fields under another sentence, which usually quotes this one."""
        other = Difference(sentence)
        vars(other).update(vars(self), kind=kind or self.kind)
        return other

    def renumbered(self, renumber: Callable[[str], str]) -> "Difference":
        """With `renumber` applied to the sentence, the path and the worst elements."""
        other = self.reworded(renumber(self))
        other.path = self.path and renumber(self.path)
        other.worst_elements = list(map(renumber, self.worst_elements))
        return other

    def as_record(self) -> dict[str, Any]:
        """The fields, as JSON can hold them."""
        values = {"expected": self.expected, "found": self.found}
        plain = {name: x if isinstance(x, int | float | None) else str(x) for name, x in values.items()}
        return {"kind": self.kind, "role": self.role, "path": self.path, "index": self.index, **plain}
