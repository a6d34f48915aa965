"""List what the cache holds, verify it, or remove some of it. Whatever is removed is built again when it is needed."""

import argparse
from datetime import datetime
from pathlib import Path

from rich.filesize import decimal

from fastexp.storage.cache import Entry, list_cache, remove
from fastexp.storage.store import Store
from fastexp.support.errors import InputError, listing
from fastexp.support.machine import default_cache_dir
from fastexp.support.rendering import TextTable
from fastexp.support.terminal import PlainConsole, command, log
from fastexp.support.urls import as_path, is_url

output = PlainConsole(width=10_000)


def main() -> None:
    parser = argparse.ArgumentParser(prog="fastexp stores", description=__doc__)
    parser.add_argument("--cache-dir", type=Path, metavar="DIR", help="default: that of runs")
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--remove", nargs="+", metavar="NAME", help="names as listed, paths, or `all`")
    action.add_argument("--verify", nargs="*", metavar="NAME", help="read these stores, or all, against their digests")
    arguments = parser.parse_args()
    with command():
        cache_dir = arguments.cache_dir.expanduser() if arguments.cache_dir else default_cache_dir()
        if arguments.cache_dir and not cache_dir.is_dir():
            raise InputError(f"--cache-dir {cache_dir} is not a folder.")
        entries = list_cache(cache_dir)
        if arguments.verify is not None:
            _verify(arguments.verify or ["all"], entries, cache_dir)
        elif arguments.remove:
            _remove([entry for name in arguments.remove for entry in _named(name, entries)])
        else:
            _show(entries, cache_dir)


def _verify(names: list[str], entries: list[Entry], cache_dir: Path) -> None:
    stores = [entry for entry in entries if entry.path.suffix == ".zarr"]
    paths: list[Path] = []
    for name in names:
        paths += (
            [as_path(name)]
            if name != "all" and (is_url(name) or Path(name).is_dir())
            else [e.path for e in _named(name, stores)]
        )
    n_damaged = 0
    for path in dict.fromkeys(paths):
        try:
            Store(path, cache_dir, verify=True)
            output.print(f"Whole: {path}")
        except InputError as error:
            log.error(str(error))
            n_damaged += 1
    if n_damaged:
        raise InputError(f"{n_damaged} of {len(set(paths))} store(s) cannot be used.")
    output.print(f"{len(set(paths))} store(s) verified")


def _remove(chosen: list[Entry]) -> None:
    spared = []
    for entry in dict.fromkeys(chosen):
        if remove(entry):
            output.print(f"Removed {entry.name}, {decimal(entry.n_bytes)}")
        else:
            spared.append(entry.name)
    if spared:
        raise InputError(f"Spared, as in use or being made by a running job: {listing(spared)}. Stop that first.")


def _named(name: str, entries: list[Entry]) -> list[Entry]:
    if name == "all":
        return entries
    found = [entry for entry in entries if name in (entry.name, entry.path.name) or entry.path == Path(name).resolve()]
    if len(found) != 1:
        names = listing([entry.path.name if found else entry.name for entry in found or entries]) or "nothing"
        raise InputError(f"{name} is {'ambiguous, between' if found else 'not in the cache, which has'}: {names}.")
    return found


def _show(entries: list[Entry], cache_dir: Path) -> None:
    rows = [(x.name, decimal(x.n_bytes), f"{datetime.fromtimestamp(x.made):%Y-%m-%d %H:%M}", x.about) for x in entries]
    TextTable(["name", "size", "made", "content"], rows, 4).print(output)
    output.print(f"{decimal(sum(entry.n_bytes for entry in entries))} in {cache_dir}")


if __name__ == "__main__":
    main()
