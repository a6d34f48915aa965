"""Assigning the sentence pairs of a corpus to splits."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

from fastexp.datasets.splits import held_out
from fastexp.datasets.translation.corpus import Corpus, Pair, Text
from fastexp.datasets.translation.formats.fields import Fields
from fastexp.support.errors import InputError
from fastexp.support.terminal import progress

MAX_HELD_OUT = 1000


@dataclass(frozen=True)
class Selection:
    """The non-empty sentence pairs of validated files. `read` streams them, and may be called repeatedly."""

    text: Text
    read: Callable[[], Iterator[Pair]]
    size: int  # an upper bound
    n_empty: int = 0

    def where(self, is_kept: Callable[[int, Pair], bool], size: int) -> "Selection":
        return replace(self, read=lambda: (pair for k, pair in enumerate(self.read()) if is_kept(k, pair)), size=size)


def select(
    corpus: Corpus, fields: Fields, limit: int | None, notes: list[str]
) -> tuple[dict[str, Selection], Selection]:
    """Return the splits, and the pairs for the vocabulary: the original ones, so distillation does not change it."""

    def note(text: str) -> None:
        if text not in notes:
            notes.append(text)

    splits = {split: _check(text, partial(text.read, fields, note), limit) for split, text in corpus.texts.items()}
    distilled = splits.pop("distilled", None)
    real = splits["train"] if "train" in splits or not distilled else distilled
    if "val" not in splits:
        kind = "training" if not distilled else "distilled" if real is distilled else "real training"
        real, splits["val"] = _hold_out(real)
        note(f"There are no validation files, so {splits['val'].size:,} {kind} pairs are held out.")
        sources = {source for source, _ in splits["val"].read()} if distilled else set()
        distilled = distilled and distilled.where(lambda _, pair: pair[0] not in sources, distilled.size)
    splits.pop("train", None)
    return {"train": distilled or real, **dict(sorted(splits.items(), reverse=True))}, real


def _check(text: Text, read: Callable[[], Iterator[Pair]], limit: int | None) -> Selection:
    """Validate and count the pairs. It reads past `limit`, since a missing line shows only at the end of a file."""
    n_read = size = 0
    with progress(f"Checking {text.files[0].name}", None) as advance:
        for n_read, (source, target) in enumerate(read(), 1):
            size += bool(source and target and n_read <= (limit or n_read))
            if not n_read % 65_536:
                advance(65_536, "")
    return Selection(text, lambda: filter(all, islice(read(), limit)), size, min(n_read, limit or n_read) - size)


def _hold_out(pairs: Selection) -> tuple[Selection, Selection]:
    if pairs.size < 2:
        raise InputError(f"{pairs.text}: too few pairs to train and validate: {pairs.size}.")
    positions = frozenset(held_out(pairs.size, at_most=MAX_HELD_OUT))
    count = len(positions)
    held = list(pairs.where(lambda k, _: k in positions, count).read())
    return pairs.where(lambda k, _: k not in positions, pairs.size - count), Selection(pairs.text, held.__iter__, count)
