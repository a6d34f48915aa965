"""Finding a user's files, and accounting for those that are not used."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from fastexp.formats.tables import ARCHIVE
from fastexp.formats.text import COMPRESSED
from fastexp.support.errors import listing
from fastexp.support.terminal import log
from fastexp.support.urls import as_path

BACKUP = r"bak\d*|backup|old|orig|save|swp|tmp|temp|~\d+~"
UNFINISHED = r"part|partial|filepart|crdownload|opdownload|download|incomplete|aria2|!ut|!qb"
LEFTOVER = re.compile(rf"#.*#|.*~|.+\.({BACKUP}|{UNFINISHED})(\.\d+)?{COMPRESSED}", re.IGNORECASE)
COPY_MARK = re.compile(
    r"^copy of |( - |[ _])\(?copy( ?\(?\d+\)?)?\)?(?=\.|$)|[._-](bak|backup|old|orig)(?=\.|$)", re.IGNORECASE
)
DOCUMENT = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation)\b.*|.*\.(md|rst|pdf)|thumbs\.db|desktop\.ini", re.IGNORECASE
)
OTHER_AUDIO = (".mp4", ".aac", ".wma", ".webm", ".amr", ".3gp", ".caf", ".sph")


def optional_path(path: str | Path | None) -> Path | None:
    return None if path is None else as_path(path)


def is_hidden(name: str) -> bool:
    """Also what macOS adds to archives, and the lock of a file that Excel has open."""
    return name.startswith((".", "__MACOSX", "~$"))


def is_leftover(name: str, siblings: set[str]) -> bool:
    """Return whether it is a backup or an unfinished download."""
    # A name such as "a - Copy.wav" is one only beside its original.
    original = COPY_MARK.sub("", name)
    is_downloading = f"{name}.aria2" in siblings  # aria2 writes under the final name.
    return bool(LEFTOVER.fullmatch(name)) or is_downloading or (original != name and original in siblings)


def entries(folder: Path) -> list[Path]:
    """Return the files and folders right in it that may be data, in order."""
    names = {path.name for path in folder.iterdir()}
    return [folder / name for name in sorted(names) if not is_hidden(name) and not is_leftover(name, names)]


def find_files(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """Return the files in and below the folder, in order. Links are followed, but not in a circle."""
    found = []
    for path in entries(folder):
        if not path.is_dir():
            found += [path] if path.name.lower().endswith(suffixes) else []
        elif not path.is_symlink() or not any(path.samefile(above) for above in path.parents):
            found += find_files(path, suffixes)
    return found


def describe_unused(folder: Path, accounted_for: Iterable[Path]) -> list[str]:
    """Return warnings that name, or count, everything else in the folder."""
    # Documents and hidden files go only to the log.
    by_reason = defaultdict(list)
    for path, reason in _unused(folder, set(accounted_for)) if folder.is_dir() else ():
        name = path.relative_to(folder).as_posix()
        by_reason[reason].append(f"{name}/" if path.is_dir() else name)
        log.debug("Not used: %s", path)
    by_reason.pop("", None)
    return [f"Left out, {reason}: {listing(names)}." for reason, names in sorted(by_reason.items())]


def _unused(folder: Path, used: set[Path], parents: set[Path] | None = None) -> Iterator[tuple[Path, str]]:
    # A folder that holds nothing used is not entered, since it may be huge.
    if parents is None:
        parents = {above for parent in {path.parent for path in used} for above in (parent, *parent.parents)}
    names = {path.name for path in folder.iterdir()}
    for path in (folder / name for name in sorted(names)):
        if path in parents:
            yield from _unused(path, used, parents)
        elif path not in used:
            yield path, _reason(path, names)


def _reason(path: Path, siblings: set[str]) -> str:
    if is_hidden(path.name) or DOCUMENT.fullmatch(path.name):
        return ""
    if is_leftover(path.name, siblings):
        return "as backups or unfinished downloads"
    if path.is_dir():
        return "as folders from which nothing is read"
    if ARCHIVE.fullmatch(path.name):
        return "as archives (unpack them first)"
    if path.suffix.lower() == ".m4a":
        return (
            "as M4A (dataset=clips reads it with the extra `m4a`, unless it is damaged or lies beside a converted copy)"
        )
    if path.suffix.lower() in OTHER_AUDIO:
        return "as audio that cannot be decoded (convert it to FLAC or WAV)"
    return "as files that are not of this dataset's kind or naming"
