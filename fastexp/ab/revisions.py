"""Checking git revisions out beside the working tree, which stays as it is."""

import os
import subprocess
from pathlib import Path

from fastexp.ab.processes import Script, Workspace
from fastexp.support.errors import InputError

SUBMODULE_MODE = "160000"


def checked_out(name: str, command: str, revision: str, space: Workspace) -> Script:
    """What git does not track, such as data and environments, is linked into the checkout. So are submodules."""
    here = Path.cwd().resolve()
    tree = Path(_git(here, "rev-parse", "--show-toplevel").strip())
    commit = _git(tree, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}", about=revision).strip()
    checkout = space.new_folder() / tree.name
    _git(tree, "clone", "--quiet", "--shared", "--no-checkout", ".", str(checkout))
    _git(checkout, "checkout", "--quiet", "--detach", commit)

    for entry in _git(checkout, "ls-files", "--stage", "-z").split("\0"):
        if entry.startswith(SUBMODULE_MODE):
            fields, path = entry.split("\t", 1)
            if (
                not (tree / path / ".git").exists()
                or _git(tree / path, "rev-parse", "HEAD").strip() != fields.split()[1]
            ):
                raise InputError(f"{revision} needs another commit of the submodule {path} than the working tree has.")
            (checkout / path).rmdir()
            (checkout / path).symlink_to(tree / path)
    for path in filter(None, _git(tree, "ls-files", "--others", "--directory", "-z").split("\0")):
        _link(tree / path, checkout / path)
    folder = checkout / here.relative_to(tree)
    folder.mkdir(parents=True, exist_ok=True)
    return Script(name, command, folder, f"{revision} ({commit[:10]})", (str(tree), str(checkout)))


def _link(source: Path, place: Path) -> None:
    if source.name == "__pycache__":
        return
    if not os.path.lexists(place):
        place.parent.mkdir(parents=True, exist_ok=True)
        place.symlink_to(source)
    elif source.is_dir() and place.is_dir() and not place.is_symlink():  # The revision tracks a part of it.
        for child in source.iterdir():
            _link(child, place / child.name)


def _git(folder: Path, *arguments: str, about: str = "") -> str:
    done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, check=False)
    if done.returncode:
        problem = f"git knows no revision {about}" if about else f"git {arguments[0]} failed in {folder}"
        raise InputError(f"{problem}: {os.fsdecode(done.stderr).strip()}")
    return os.fsdecode(done.stdout)
