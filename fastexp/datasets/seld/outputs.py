"""Output paths for predictions, which look like label files and so must never overwrite or mix with them."""

from collections import Counter
from pathlib import Path

from fastexp.support.errors import InputError
from fastexp.support.outputs import refuse_foreign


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
    refuse_foreign([*files, *(file.with_suffix(".png") for file in files if plots)])
    return files
