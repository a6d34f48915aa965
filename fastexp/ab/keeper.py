"""The parent of a script: it has the kernel protect the user's files, and leaves no process behind.

`keeper.py PROTECTION COMMAND FOLDER...` ends with the command, or once its standard input is closed, which happens
however its own parent ends. The script may write to the folders. The first one is the run's own.
"""

import ctypes
import os
import re
import struct
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import psutil

CLONE_NEWNS, CLONE_NEWUSER, MS_BIND, MS_PRIVATE, AT_RECURSIVE = 0x20000, 0x10000000, 0x1000, 0x40000, 0x8000
MOUNT_SETATTR, LANDLOCK_CREATE, LANDLOCK_ADD, LANDLOCK_RESTRICT = 442, 444, 445, 446
PR_SET_CHILD_SUBREAPER, PR_SET_NO_NEW_PRIVS = 36, 38
LANDLOCK_WRITES = 0b111_1111_1111_0010
"""Every right but those to read and execute. The highest, to truncate, needs Linux 6.2."""
DEVICES, SHARED_MEMORY = Path("/dev"), Path("/dev/shm")


def overlay(writable: list[Path], in_memory: Path) -> None:
    """Give this process its own view of every folder, in which its changes go to a private layer.

    A folder that has a mount inside it cannot be overlaid. It becomes read-only, and its subfolders are overlaid.
    """
    user, group, here = os.getuid(), os.getgid(), Path.cwd()
    lines = Path("/proc/self/mountinfo").read_bytes().splitlines()
    points = (re.sub(rb"\\(\d{3})", lambda code: bytes([int(code[1], 8)]), line.split()[4]) for line in lines)
    split = {parent for point in points for parent in Path(os.fsdecode(point)).parents}
    try:
        _call("unshare", CLONE_NEWNS)
    except PermissionError:
        # A user's overlay cannot copy someone else's folder up, so it has to start below those.
        foreign = (p for own in (here, Path.home()) for p in (own, *own.parents) if _owners(p) != (user, group))
        split |= {parent for path in foreign for parent in path.parents}
        _call("unshare", CLONE_NEWUSER | CLONE_NEWNS)
        for name, text in [("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")]:
            Path("/proc/self", name).write_text(text)
    _set_mounts(Path("/"), AT_RECURSIVE, propagation=MS_PRIVATE)

    # The overlays will cover these paths, so they are held open.
    held = {path: f"/proc/self/fd/{os.open(path, os.O_PATH)}" for path in (*writable, in_memory)}
    opened, waiting = [Path("/proc")], [Path("/"), SHARED_MEMORY]
    for number, folder in enumerate(waiting):
        with suppress(OSError):  # What cannot be overlaid stays read-only.
            if folder in split:
                children = (path for path in folder.iterdir() if os.path.isdir(path) and not path.is_symlink())  # noqa: PTH112
                waiting += [path for path in children if str(path) not in ("/dev", "/proc", "/sys")]
                continue
            layers = Path(held[in_memory if folder == SHARED_MEMORY else writable[0]], f"layer-{number}")
            for name in ("upper", "work"):
                (layers / name).mkdir(parents=True)
            lower = f"/proc/self/fd/{os.open(folder, os.O_PATH)}"
            options = f"lowerdir={lower},upperdir={layers}/upper,workdir={layers}/work,userxattr,volatile"
            _call("mount", b"overlay", os.fsencode(folder), b"overlay", 0, options.encode())
            opened.append(folder)
    if not any(map(here.is_relative_to, opened)):
        raise OSError(f"{here} cannot be overlaid")
    for path in writable:
        _call("mount", held[path].encode(), os.fsencode(path), None, MS_BIND, None)
    _set_mounts(Path("/"), AT_RECURSIVE, read_only=1)
    for folder in (*opened, *writable):
        _set_mounts(folder, 0, writable=1)
    os.chdir(here)


def landlock(writable: list[Path]) -> None:
    """Deny this process every write outside those folders."""
    rules = _call("syscall", LANDLOCK_CREATE, struct.pack("Q", LANDLOCK_WRITES), ctypes.c_size_t(8), 0)
    for path in (*writable, DEVICES, Path("/proc")):
        _call("syscall", LANDLOCK_ADD, rules, 1, struct.pack("=Qi", LANDLOCK_WRITES, os.open(path, os.O_PATH)), 0)
    _call("prctl", PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    _call("syscall", LANDLOCK_RESTRICT, rules, 0)


def keep(protection: str, command: str, writable: list[Path]) -> int:
    with ExitStack() as stack:
        if sys.platform == "linux":  # Orphans then become this process's children, whatever session they are in.
            _call("prctl", PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
            in_memory = stack.enter_context(tempfile.TemporaryDirectory(dir=SHARED_MEMORY, ignore_cleanup_errors=True))
        stack.callback(_kill_descendants)
        shell = subprocess.Popen(
            ["bash", "-o", "pipefail", "-c", command],
            stdin=subprocess.DEVNULL,
            preexec_fn={
                "overlay": lambda: overlay(writable, Path(in_memory)),
                "landlock": lambda: landlock(writable),
            }.get(protection),
        )
        threading.Thread(target=lambda: (os.read(0, 1), _kill_descendants()), daemon=True).start()  # type: ignore[func-returns-value]
        return shell.wait()


def _kill_descendants() -> None:
    # At once, so that no script saves a checkpoint on its way out.
    with suppress(psutil.Error):
        while alive := [child for child in psutil.Process().children(recursive=True) if _is_running(child)]:
            for child in alive:
                with suppress(psutil.NoSuchProcess):
                    child.kill()


def _is_running(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    return False


def _owners(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_uid, path.stat().st_gid) if path.exists() else None


def _set_mounts(path: Path, flags: int, read_only: int = 0, writable: int = 0, propagation: int = 0) -> None:
    attributes = struct.pack("4Q", read_only, writable, propagation, 0)
    _call("syscall", MOUNT_SETATTR, -1, os.fsencode(path), flags, attributes, ctypes.c_size_t(len(attributes)))


def _call(function: str, *arguments: Any) -> int:
    result: int = getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


if __name__ == "__main__":
    sys.exit(keep(sys.argv[1], sys.argv[2], list(map(Path, sys.argv[3:]))) % 256)
