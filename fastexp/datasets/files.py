"""Finding a user's files."""

import os
from pathlib import Path


def optional_path(path: str | Path | None) -> Path | None:
    return None if path is None else Path(path).expanduser()


def is_hidden(name: str) -> bool:
    """Also what macOS adds to archives, and the lock of a file that Excel has open."""
    return name.startswith((".", "__MACOSX", "~$"))


def entries(folder: Path) -> list[Path]:
    """The files and folders right in it, in order."""
    return sorted(path for path in folder.iterdir() if not is_hidden(path.name))


def find_files(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """In and below the folder, in order. Links are followed."""
    found: list[Path] = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        here = Path(parent)
        if here.is_symlink() and any(here.samefile(above) for above in here.parents):
            folders.clear()
            continue
        folders[:] = [name for name in folders if not is_hidden(name)]
        found += [here / name for name in names if name.lower().endswith(suffixes) and not is_hidden(name)]
    return sorted(found, key=lambda path: path.parts)
