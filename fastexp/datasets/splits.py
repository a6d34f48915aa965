"""The one rule for splits: what the data declares is obeyed, and what is not understood is refused."""

import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np

from fastexp.datasets.files import entries
from fastexp.formats.tables import Table, column_name, counting, open_table
from fastexp.formats.text import read_lines
from fastexp.support.errors import InputError, listing
from fastexp.support.spelling import respell

SPLITS = ("train", "val", "test")
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "devel", "development"), "val"),
    **dict.fromkeys(("test", "testing", "tst", "eval", "evaluation"), "test"),
}
FILLERS = r"set|data|split|files|list"
UNCLEAR = re.compile(r"h(old|eld) ?out|unseen|train ?val|devtest|\b(not?|non) (train|val|test)")
SPLIT_COLUMNS = ("split", "subset", "set", "partition", "splitname", "datasplit")
FOLD_COLUMNS = ("fold", "kfold", "cvfold", "foldid")
FLAGS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False, "": False}
HELD_OUT_SHARE = 0.1


def split_named(name: str) -> str | None:
    """Return the split that a whole name means, such as "Test", "val_set" or "train-03"."""
    words = _words(name)
    return SPLIT_NAMES.get(words[0]) if len(words) == 1 else None


def split_mentioned(name: str) -> str | None:
    """Return the split that a file's name or path mentions, such as "test_unseen". Refuse one that is unclear."""
    words = _words(name)
    found = {SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES}
    if len(found) > 1:  # DCASE's "dev" is all of its splits, as in dev-test.
        found = {SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES and word != "dev"}
    if len(found) > 1 or (UNCLEAR.search(" ".join(words)) and (found <= {"train"} or "not" in words or "non" in words)):
        raise InputError(f"{name} seems to name a split, but not plainly one. Rename it for train, val or test.")
    return next(iter(found), None)


def _words(name: str) -> list[str]:
    words = (re.sub(f"({FILLERS})$", "", word) for word in re.findall(r"[^\W\d_]+", name.lower()))
    return [word for word in words if word]


@dataclass(frozen=True)
class SplitKeys:
    """The config keys of these names, which every dataset that reads tables has."""

    split_column: str | None = None
    val_folds: Sequence[int | str] | None = None
    test_folds: Sequence[int | str] | None = None
    ignore_columns: Sequence[str] | None = None

    @property
    def folds(self) -> dict[str, str] | None:
        """The split of each value that the keys name."""
        if self.val_folds is None and self.test_folds is None:
            return None
        val, test = ([respell(str(fold)) for fold in folds or ()] for folds in (self.val_folds, self.test_folds))
        if set(val) & set(test):
            raise InputError(f"dataset.test_folds has {min(set(val) & set(test))}, which val_folds has too.")
        return dict.fromkeys(val, "val") | dict.fromkeys(test, "test")

    def ignored(self, table: Table) -> list[int]:
        names = {column_name(str(name)) for name in self.ignore_columns or ()}
        return [place for place in range(len(table.names)) if column_name(table.shown(place)) in names]

    def check_found(self, sizes: Mapping[str, int]) -> None:
        """Refuse folds that no row is of, since the rows that were meant would train."""
        for fold, split in (self.folds or {}).items():
            if not sizes.get(split):
                raise InputError(f"dataset.{split}_folds has {fold}, but no row has that in a column of folds.")


@dataclass(frozen=True)
class SplitColumns:
    """The column of a table that declares each row's split, or its columns of flags such as `is_test`."""

    table: Table
    places: tuple[int, ...]
    flagged: tuple[str, ...] = ()
    """The split that each column of flags stands for."""
    folds: Mapping[str, str] | None = None
    default: str = "train"
    """The split of the file as a whole."""

    def splits(self, rows: Sequence[tuple[str, ...]], lines: Sequence[int]) -> list[str]:
        """Return the split of each row, given its cells at `places`."""
        known = {cells: self._split_of(cells) for cells in dict.fromkeys(rows)}
        for cells, split in known.items():
            if split is None:
                raise self._not_understood(cells, lines[rows.index(cells)])
        return [known[cells] or "" for cells in rows]

    def _split_of(self, cells: tuple[str, ...]) -> str | None:
        values = [respell(cell) for cell in cells]
        if not self.flagged and self.folds is not None:
            return self.folds.get(values[0]) or split_named(values[0]) or (self.default if values[0] else None)
        if not self.flagged:
            try:
                return split_mentioned(values[0])
            except InputError:
                return None
        flags = [FLAGS.get(value.lower()) for value in values]
        if None in flags or flags.count(True) > 1:
            return None
        if True in flags:
            return self.flagged[flags.index(True)]
        if "train" in self.flagged:  # A row that is said not to train, and nothing else, is held out.
            return next((split for split in ("test", "val") if split not in self.flagged), None)
        return self.default

    def _not_understood(self, cells: tuple[str, ...], line: int) -> InputError:
        names = [self.table.shown(place) for place in self.places]
        found = " and ".join(f"{name} is {cell!r}" for name, cell in zip(names, cells, strict=True))
        keys = "Say which values validate and test, as in 'dataset.val_folds=[1]' 'dataset.test_folds=[2]'"
        return InputError(
            f"{self.table.path}, {self.table.unit} {line}: {found}, which is not one of train, val and test. "
            f"{'Mark each row for one split' if self.flagged else keys}. {_if_no_split(names)}"
        )


def find_split_columns(table: Table, taken: Collection[int], keys: SplitKeys, own: str | None) -> SplitColumns | None:
    """Find them among the columns that are not `taken`. `own` is the split that the file is named for, if any."""
    default, folds = own or "train", keys.folds
    if own == "test":
        return None
    if keys.split_column is not None:
        return SplitColumns(table, (table.require(keys.split_column, "dataset.split_column"),), (), folds, default)
    others = sorted(set(range(len(table.names))).difference(taken, keys.ignored(table)))
    names = {column_name(table.names[place].rpartition(".")[2]): place for place in others}
    flags = {place: split for name, place in names.items() if (split := SPLIT_NAMES.get(name.removeprefix("is")))}
    values = dict(zip(others, table.sample(others), strict=True)) if others else {}
    of_names = [place for place, cells in values.items() if cells and all(map(split_named, set(cells)))]
    by_name = [names[name] for name in SPLIT_COLUMNS if name in names]
    of_folds = [names[name] for name in FOLD_COLUMNS if name in names]
    found = of_folds + by_name if folds is not None else by_name + of_names or ([] if flags else of_folds)
    if found:
        return SplitColumns(table, (found[0],), (), folds, default)
    if folds is not None and own != "val":
        raise InputError(
            f"{table.path} has no column of folds. Set dataset.split_column to one of: {listing(table.names, 50)}."
        )
    for place, split in flags.items():
        n_true = sum(bool(FLAGS.get(respell(cell).lower())) for cell in values[place])
        if split != "train" and own is None and 2 * n_true > len(values[place]) > 20:  # Such as a valid click.
            name = table.shown(place)
            raise InputError(f"{table.path}: by {name}, most of its first rows would not train. {_if_no_split([name])}")
    return SplitColumns(table, tuple(flags), tuple(flags.values()), None, default) if flags else None


def _if_no_split(names: Sequence[str]) -> str:
    return f"If that is no split, set 'dataset.ignore_columns=[{','.join(names)}]'."


def splits_by_lists(
    root: Path, files: Sequence[Path], others: Collection[Path] = ()
) -> tuple[list[str | None], list[Path]]:
    """Return the split that the lists and tables right in `root` declare for each file, and those that declare any.

    A list is named for its split, as testing_list.txt is, and a table has a column of splits. `others` are neither.
    """
    places: dict[str, list[int]] = defaultdict(list)
    candidates = [x for x in entries(root) if x.suffix.lower() in (".txt", ".csv", ".tsv") and x not in others]
    for k, file in enumerate(files if candidates else ()):
        name = file.relative_to(root)
        for spelling in {name.as_posix(), name.with_suffix("").as_posix(), name.name, name.stem}:
            places[spelling].append(k)
    found: list[tuple[int, str, str]] = []
    lists: list[Path] = []
    for path in candidates:
        rows = [(name.replace("\\", "/").removeprefix("./"), split) for name, split in _listed(path, places)]
        own = [(k, split, f"{name} in {path.name}") for name, split in rows for k in places.get(name, ())]
        if rows and not own:
            raise InputError(f"{path} declares splits, but names no file by its path below {root}, or by its name.")
        if own:
            found += own
            lists.append(path)
    refuse_shared(found)
    splits = {k: split for k, split, _ in found}
    return [splits.get(k) for k in range(len(files))], lists


def _listed(path: Path, known: Collection[str]) -> list[tuple[str, str]]:
    """Return the names that a list or a table holds, each with its split."""
    own = split_named(path.stem)
    if path.suffix.lower() == ".txt":
        lines = [line for line in read_lines(path) if line] if own else []
        return [((line if line in known else line.split()[0]).strip('"'), own or "") for line in lines]
    table = open_table(path, counting([*SPLIT_COLUMNS, *FOLD_COLUMNS, "isval", "isvalid", "istrain", "istest"]))
    found, every = find_split_columns(table, (), SplitKeys(), own), range(len(table.names))
    if not (found or own) or not every:
        return []
    n_known = [sum(PurePosixPath(cell).name in known for cell in cells) for cells in table.sample(every)]
    rows = list(table.rows([n_known.index(max(n_known)), *(found.places if found else ())]))
    splits = found.splits([cells[1:] for _, cells in rows], [line for line, _ in rows]) if found else [own] * len(rows)
    return [(cells[0], split or "") for (_, cells), split in zip(rows, splits, strict=True)]


def held_out_of(*declared: str | None) -> str | None:
    """Return the split of a file that is declared in several ways, such as a list of validation clips in `train`."""
    return max(filter(None, declared), key=SPLITS.index, default=None)


def refuse_shared(items: Iterable[tuple[Hashable, str, Path | str]]) -> None:
    """Refuse a file that is in two splits. An item is what identifies a file's content, its split and its name."""
    first: dict[Hashable, tuple[str, Path | str]] = {}
    for content, split, name in items:
        other_split, other_name = first.setdefault(content, (split, name))
        if other_split != split:
            raise InputError(
                f"{other_name} ({other_split}) and {name} ({split}) are the same data, in two splits. Remove one."
            )


def n_held_out(n_items: int, at_least: int = 1, at_most: int | None = None) -> int:
    """Return how many items validate where the data has no such split."""
    return min(max(int(HELD_OUT_SHARE * n_items), at_least), at_most or n_items)


def held_out(n_items: int, at_least: int = 1, at_most: int | None = None) -> list[int]:
    """Return which those are. No run's seed changes that, and with RandomState, no version of NumPy does."""
    chosen = np.random.RandomState(n_items % 2**32).permutation(n_items)[: n_held_out(n_items, at_least, at_most)]
    return sorted(chosen.tolist())


def rows_of(split: str, sizes: Mapping[str, int]) -> range:
    """Return a split's rows in an array that holds the splits one after the other."""
    start = sum(sizes[earlier] for earlier in SPLITS[: SPLITS.index(split)])
    return range(start, start + sizes[split])
