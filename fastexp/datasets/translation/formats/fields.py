"""Which two columns or keys of a table are the source and the target."""

from collections.abc import Sequence
from dataclasses import dataclass

from fastexp.formats.tables import column_name
from fastexp.support.errors import InputError, listing

NESTED_UNDER = "translation"
USUAL_NAMES = (("source", "target"), ("src", "tgt"), ("src", "trg"))


@dataclass(frozen=True)
class Fields:
    source: str
    target: str
    columns: Sequence[int | str] | None = None
    """The user's choice: two names, or two numbers from 0."""

    @property
    def numbers(self) -> list[int]:
        return [column for column in self.columns or () if isinstance(column, int)]

    def among(self, names: Sequence[str]) -> tuple[int, int] | None:
        plain = [column_name(name).removeprefix(NESTED_UNDER) or NESTED_UNDER for name in names]
        chosen = [tuple(self.columns)] if self.columns and not self.numbers else []
        for pair in chosen or [(self.source, self.target), *USUAL_NAMES]:
            first, second = (column_name(str(name)).removeprefix(NESTED_UNDER) or NESTED_UNDER for name in pair)
            if plain.count(first) == plain.count(second) == 1:
                return plain.index(first), plain.index(second)
        return None

    def require(self, names: Sequence[str], where: str) -> tuple[int, int]:
        if self.numbers and max(self.numbers) < len(names):
            return self.numbers[0], self.numbers[1]
        if not self.numbers and (found := self.among(names)):
            return found
        wanted = " and ".join(map(str, self.columns or (self.source, self.target)))
        raise InputError(
            f"{where} must have {wanted}, once each, but has: {listing(names) or 'nothing'}. "
            "Set dataset.source and dataset.target, or 'dataset.columns=[SOURCE,TARGET]'."
        )
