"""List what the cache holds, with sizes, or remove some of it. Whatever is removed is built again when it is needed."""

import argparse
from datetime import datetime
from pathlib import Path

from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

from fastexp.storage.cache import Entry, list_cache, remove
from fastexp.support.errors import InputError, listing
from fastexp.support.machine import default_cache_dir
from fastexp.support.terminal import command


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m fastexp.stores", description=__doc__)
    parser.add_argument("--cache-dir", type=Path, metavar="DIR", help="default: that of runs")
    parser.add_argument("--remove", nargs="+", default=[], metavar="NAME", help="names as listed, paths, or `all`")
    arguments = parser.parse_args()
    with command():
        cache_dir = arguments.cache_dir.expanduser() if arguments.cache_dir else default_cache_dir()
        if arguments.cache_dir and not cache_dir.is_dir():
            raise InputError(f"--cache-dir {cache_dir} is not a folder.")
        entries = list_cache(cache_dir)
        chosen = [entry for name in arguments.remove for entry in _named(name, entries)]
        for entry in dict.fromkeys(chosen):
            remove(entry)
            print(f"Removed {entry.name}, {decimal(entry.n_bytes)}")
        if not arguments.remove:
            _show(entries, cache_dir)


def _named(name: str, entries: list[Entry]) -> list[Entry]:
    if name == "all":
        return entries
    found = [entry for entry in entries if name in (entry.name, entry.path.name) or entry.path == Path(name).resolve()]
    if len(found) != 1:
        names = listing([entry.path.name if found else entry.name for entry in found or entries]) or "nothing"
        raise InputError(f"{name} is {'ambiguous, between' if found else 'not in the cache, which has'}: {names}.")
    return found


def _show(entries: list[Entry], cache_dir: Path) -> None:
    table = Table("name", "size", "made", "content", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    table.columns[1].justify = "right"
    for entry in entries:
        table.add_row(
            entry.name, decimal(entry.n_bytes), f"{datetime.fromtimestamp(entry.made):%Y-%m-%d %H:%M}", entry.about
        )
    if entries:
        Console(markup=False, highlight=False, emoji=False, width=10_000).print(table)
    print(f"{decimal(sum(entry.n_bytes for entry in entries))} in {cache_dir}")


if __name__ == "__main__":
    main()
