"""Where predictions go. They have the names and the form of labels, so they must never land among those."""

from collections import Counter
from pathlib import Path

from fastexp.support.errors import InputError


def plan_outputs(source: Path, recordings: list[Path], output: Path) -> list[Path]:
    """A CSV for each recording, named after it. Only where names recur are the source's subfolders kept."""
    if output.suffix.lower() == ".csv" and not output.is_dir():
        if len(recordings) > 1:
            raise InputError(f"--output must be a folder, since {source} holds {len(recordings):,} recordings.")
        files = [output]
    elif len({path.stem.lower() for path in recordings}) == len(recordings):
        files = [output / f"{path.stem}.csv" for path in recordings]
    else:
        files = [output / path.relative_to(source).with_suffix(".csv") for path in recordings]
    if repeated := [file for file, count in Counter(files).items() if count > 1]:
        raise InputError(f"Several recordings in {source} differ only in their endings, and would share {repeated[0]}.")

    is_inside = source.is_dir() and output.resolve().is_relative_to(source.resolve())
    usual_labels = {path.with_suffix(".csv").resolve() for path in recordings}
    if is_inside or any(file.resolve() in usual_labels or _is_among_labels(file) for file in files):
        raise InputError(f"--output {output} lies among the recordings or their labels. Choose a folder of its own.")
    return files


def _is_among_labels(file: Path) -> bool:
    return any(folder.name in ("metadata_dev", "metadata_eval") for folder in file.resolve().parents[:2])
