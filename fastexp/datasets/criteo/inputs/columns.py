"""Mapping column names to the label, dense and id fields."""

import re
from collections.abc import Sequence
from pathlib import Path

from fastexp.datasets.criteo.rows import FIRST_DENSE, FIRST_ID, IGNORED, LABEL, N_DENSE, N_IDS
from fastexp.support.errors import InputError

LABEL_NAMES = ("label", "labels", "clicked", "click", "target", "y")
NUMBERED = {
    FIRST_DENSE: (re.compile(r"(?:i|int|dense|integer_feature)[ _]?(\d{1,2})"), N_DENSE, "dense"),
    FIRST_ID: (re.compile(r"(?:c|cat|sparse|categorical_feature)[ _]?(\d{1,2})"), N_IDS, "id"),
}
NAMES_THAT_MAKE_A_HEADER = 10
STANDARD_NAMES = ("label", *(f"I{k + 1}" for k in range(N_DENSE)), *(f"C{k + 1}" for k in range(N_IDS)))


class OtherLayout(InputError):
    """The file is not in Criteo's layout, but could be read by the names of its columns."""

    def __init__(self, path: Path, message: str) -> None:
        super().__init__(message)
        self.path = path


def roles_of(names: Sequence[str], path: Path) -> tuple[int, ...] | None:
    """Return each column's role, or None if `names` is not a header. Any order and case, numbered from 0 or 1."""
    lowered = [name.lower() for name in names]
    numbers = {
        first: {place: int(match[1]) for place, name in enumerate(lowered) if (match := pattern.fullmatch(name))}
        for first, (pattern, _, _) in NUMBERED.items()
    }
    if sum(map(len, numbers.values())) < NAMES_THAT_MAKE_A_HEADER or any(name.isdecimal() for name in names):
        return None
    roles = [LABEL if name in LABEL_NAMES else IGNORED for name in lowered]
    if roles.count(LABEL) > 1:
        raise OtherLayout(path, f"{path}: several columns could be the label. Keep one of {', '.join(LABEL_NAMES)}.")
    for first, (_, count, kind) in NUMBERED.items():
        base = 0 if 0 in numbers[first].values() else 1
        if sorted(numbers[first].values()) != list(range(base, base + count)):
            found = ", ".join(names[place] for place in numbers[first]) or "none"
            raise OtherLayout(path, f"{path}: the header must name {count} {kind} columns, each once, but has {found}.")
        for place, number in numbers[first].items():
            roles[place] = first + number - base
    return tuple(roles)
