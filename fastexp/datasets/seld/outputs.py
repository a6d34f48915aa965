"""Output paths for predictions, which look like label files and so must never overwrite or mix with them."""

from collections import Counter
from contextlib import suppress
from pathlib import Path

from fastexp.storage.cache import DIGESTS
from fastexp.support.errors import InputError
from fastexp.support.files import digest_file, digest_json
from fastexp.support.machine import default_cache_dir

RECEIPTS = ".predicted"
"""A hidden file that lists the digests of the predictions in its folder. Only those files may be overwritten."""


def plan_outputs(source: Path, recordings: list[Path], output: Path, *, plots: bool = False) -> list[Path]:
    """Return a CSV path for each recording, named after it. Subfolders are kept only if names would collide."""
    if output.suffix.lower() == ".csv" and not output.is_dir():
        if len(recordings) > 1:
            raise InputError(f"--output must be a folder, since {source} holds {len(recordings):,} recordings.")
        files = [output]
    elif len({path.stem.lower() for path in recordings}) == len(recordings):
        files = [output / f"{path.stem}.csv" for path in recordings]
    else:
        files = [output / path.relative_to(source).with_suffix(".csv") for path in recordings]
    if repeated := [file for file, count in Counter(files).items() if count > 1]:
        raise InputError(f"Several recordings in {source} differ only in extension, and would share {repeated[0]}.")

    is_inside = source.is_dir() and output.resolve().is_relative_to(source.resolve())
    if is_inside or {file.resolve() for file in files} & {path.with_suffix(".csv").resolve() for path in recordings}:
        raise InputError(f"--output {output} lies among the recordings or their labels. Choose a folder of its own.")
    folders = {file.parent for file in files}
    known = {folder: set("".join(map(_read, _receipts(folder))).split()) for folder in folders}
    if foreign := [file for file in files if file.is_file() and digest_file(file) not in known[file.parent]]:
        raise InputError(
            f"{foreign[0]} exists and is not an earlier prediction. It may hold labels, so choose another --output."
        )
    pictures = (file.with_suffix(".png") for file in files if plots and not file.exists())
    for picture in filter(Path.exists, pictures):
        raise InputError(f"{picture} exists and is not the plot of an earlier prediction. Choose another --output.")
    return files


def note_predicted(file: Path, *, for_scorer: bool = False) -> None:
    """The official scorers read every file in a folder, so for them the receipts are kept in the cache."""
    inside, in_cache = _receipts(file.parent)
    if not for_scorer:
        _append(inside, f"{digest_file(file)}\n")
        return
    with suppress(OSError):  # Without receipts, the next prediction needs another folder.
        in_cache.parent.mkdir(parents=True, exist_ok=True)
        _append(in_cache, f"{_read(inside)}{digest_file(file)}\n")
    inside.unlink(missing_ok=True)


def _receipts(folder: Path) -> tuple[Path, Path]:
    return folder / RECEIPTS, default_cache_dir() / DIGESTS / "predicted" / digest_json(str(folder.resolve()))


def _append(receipts: Path, lines: str) -> None:
    with receipts.open("a", encoding="ascii") as file:
        file.write(lines)


def _read(receipts: Path) -> str:
    return receipts.read_text(encoding="ascii") if receipts.exists() else ""
