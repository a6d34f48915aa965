"""Speaker verification on a list of trials, in VoxCeleb's or Kaldi's form."""

import re
from array import array
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastexp.formats.tables import Table, open_table
from fastexp.metrics.retrieval import equal_error_rate, min_detection_cost
from fastexp.support.errors import ArgumentError, InputError, listing
from fastexp.support.terminal import log

LABELS = dict.fromkeys(("target", "1", "1.0", "true"), True) | dict.fromkeys(("nontarget", "0", "0.0", "false"), False)
COLUMN_NAMES = ("label|target|key", "enrol", "test")
FORMS = "`1 a.wav b.wav` with 1 or 0, or `a b target` with target or nontarget"
TARGET_PRIORS = (0.01, 0.05)
"""WeSpeaker's and Kaldi's, and that of the VoxSRC challenges."""
MAX_TRIALS, MAX_BYTES = 50_000_000, 1 << 33
TRIALS_AT_ONCE = 1024
AMBIGUOUS = -1


class Trials(NamedTuple):
    path: Path
    names: list[str]
    """Each clip once, as the list calls it."""
    pairs: NDArray[np.int32]
    """(trials, 2) places in `names`."""
    targets: NDArray[np.bool_]

    def find(self, clips: Sequence[str]) -> list[int]:
        """Return the place in `clips` of each name."""
        # A name is a clip's path, or else one of the ids that `_ids_of` gives.
        places = {clip: k for k, clip in enumerate(clips)}
        if not all(map(places.__contains__, self.names)):
            by_id: dict[str, int] = {}
            for clip, k in places.items():
                for name in _ids_of(clip):
                    by_id[name] = k if by_id.get(name, k) == k else AMBIGUOUS
            places = by_id | places
        if missing := [name for name in self.names if name not in places]:
            raise InputError(
                f"{len(missing):,} of the {len(self.names):,} clips that {self.path} names are not there: "
                f"{listing(missing, 3)}. The clips have names such as {listing(clips[:3]) or 'none'}."
            )
        if ambiguous := [name for name in self.names if places[name] == AMBIGUOUS]:
            raise InputError(f"{self.path}: {listing(ambiguous, 3)} could each mean several clips. Give whole paths.")
        return [places[name] for name in self.names]

    def cosines(self, embeddings: NDArray[Any]) -> NDArray[np.float64]:
        """Return the cosine of each trial, from a row of embedding for each of `names`."""
        norms = np.linalg.norm(points := embeddings.astype(np.float64), axis=1, keepdims=True)
        if not (is_usable := np.isfinite(norms) & (norms > 0)).all():
            raise InputError(f"The embedding of {self.names[is_usable.argmin()]} is zero or not finite.")
        points /= norms
        blocks = np.split(self.pairs, range(TRIALS_AT_ONCE, len(self.pairs), TRIALS_AT_ONCE))
        return np.concatenate([np.einsum("td,td->t", points[block[:, 0]], points[block[:, 1]]) for block in blocks])

    def summary(self, scores: NDArray[np.float64]) -> dict[str, float]:
        costs = {f"min_dcf@{prior}": min_detection_cost(scores, self.targets, prior) for prior in TARGET_PRIORS}
        counts = {"trials": len(scores), "targets": int(self.targets.sum())}
        return {"eer": equal_error_rate(scores, self.targets), **costs, **counts}


def trial_scores(trials: str | PathLike[str], embeddings: Mapping[str, Any]) -> dict[str, float]:
    """Score a list of verification trials by the cosine of each pair's embeddings.

    Args:
        trials: A text file with a trial on each line: `1 a.wav b.wav` as in VoxCeleb, or `a b target` as in Kaldi.
        embeddings: Each clip's vector, as an array or a tensor, by its path or id. For `id1/x/0.wav`, a trial may also
            say `id1/x/0`, `id1-x-0`, or `0` if no other clip is called that.

    Returns:
        `eer` as in `equal_error_rate`, `min_dcf@0.01` and `min_dcf@0.05` as in `min_detection_cost`, and the numbers
        of `trials` and of `targets`.
    """
    listed, clips = read_trials(Path(trials)), list(embeddings)
    found = (embeddings[clips[k]] for k in listed.find(list(map(str, clips))))
    vectors = [np.ravel(x.cpu().double().numpy(force=True) if hasattr(x, "detach") else x) for x in found]
    if len(sizes := set(map(len, vectors))) > 1:
        raise ArgumentError(f"embeddings must be equally long, not {min(sizes)} and {max(sizes)}.")
    return listed.summary(listed.cosines(np.stack(vectors)))


def read_trials(path: Path) -> Trials:
    if not path.is_file():
        raise InputError(f"There is no trial list {path}.")
    table = open_table(path, _count_names)
    table.check_size(MAX_TRIALS, MAX_BYTES)
    for note in table.notes(_columns(table)):
        log.warning(note)
    places: dict[str, int] = {}
    pairs, targets = array("i"), bytearray()
    for number, cells in table.rows(_columns(table)) if table.names else ():
        trial = _parse(cells)
        if trial is None:
            raise InputError(f"{path}, line {number}: {' '.join(cells)[:80]!r} is not a trial: {FORMS}.")
        pairs.append(places.setdefault(trial[0], len(places)))
        pairs.append(places.setdefault(trial[1], len(places)))
        targets.append(trial[2])
    if not 0 < sum(targets) < len(targets):
        raise InputError(
            f"{path} needs trials of both kinds, but {sum(targets):,} of its {len(targets):,} are targets."
        )
    return Trials(path, list(places), np.frombuffer(pairs, np.int32).reshape(-1, 2), np.frombuffer(targets, bool))


def looks_like_trials(path: Path) -> bool:
    """Return whether a file starts with a trial, and has no header that says otherwise."""
    table = open_table(path, _count_names)
    return table.format == "text" and not any(table.names) and any(map(_parse, table.first_rows()[:1]))


def _count_names(cells: list[str]) -> int:
    # A header is three or more plain words that are no trial, but for one such as `enrol test target`.
    words = [cell for cell in cells if cell]
    are_names = len(words) > 2 and all(re.fullmatch(r"[A-Za-z][A-Za-z_ ]+[12]?", word) for word in words)
    return 3 * (are_names and (any(word.lower().startswith("enrol") for word in words) or not _parse(words)))


def _columns(table: Table) -> list[int]:
    """Return the places of the label and the two clips if the header names all, and otherwise those of every column."""
    every = range(table.has_index, len(table.names))
    named = [[k for k in every if re.match(pattern, table.names[k], re.IGNORECASE)] for pattern in COLUMN_NAMES]
    return [places[0] for places in named] if all(len(places) == 1 for places in named) else list(every)


def _parse(cells: Sequence[str]) -> tuple[str, str, bool] | None:
    words = cells if len(cells) == 3 else " ".join(cells).split()  # A line may mix tabs and spaces.
    if len(words) != 3 or not all(words):
        return None
    first, last = LABELS.get(words[0].lower()), LABELS.get(words[2].lower())
    if last is not None and (first is None or words[2].isalpha()):
        return words[0], words[1], last
    return None if first is None else (words[1], words[2], first)


def _ids_of(clip: str) -> set[str]:
    """Return each end of the path, with its extension, as WAV, without any, and with Kaldi's dashes for slashes."""
    path = PurePosixPath(clip)
    ends = ["/".join([*path.parts[k:-1], path.stem]) for k in range(len(path.parts))]
    return {
        name
        for end in ends
        for name in (f"{end}{path.suffix}", f"./{end}{path.suffix}", f"{end}.wav", end, end.replace("/", "-"))
    }
