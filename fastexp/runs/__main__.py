"""List past runs, from the earliest, with their date, status, validation metric and command."""

import argparse
import shlex
from datetime import datetime
from pathlib import Path

from fastexp.runs.folder import RunFolder
from fastexp.runs.reading import run_folders
from fastexp.support.errors import InputError
from fastexp.support.rendering import TextTable
from fastexp.support.terminal import PlainConsole, command


def main() -> None:
    parser = argparse.ArgumentParser(prog="fastexp runs", description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path, metavar="FOLDER", help="where to look; by default outputs")
    given = parser.parse_args().folders
    with command():
        absent = [folder for folder in given if not folder.is_dir()]
        if absent:
            raise InputError(f"{absent[0]} is not a folder.")
        roots = given or [Path("outputs")]
        found = {run.path: run for root in roots for run in run_folders(root)}
        runs = [run for path, run in found.items() if path.parent not in found]  # A checked job lies inside its run.
        output = PlainConsole(width=10_000)
        TextTable(["date", "run", "status", "metric", "command"], sorted(map(_row, runs)), 5).print(output)
        output.print(f"{len(runs):,} run(s) in {', '.join(map(str, roots))}")


def _row(run: RunFolder) -> list[str]:
    try:
        result = run.read_result()
    except (InputError, OSError):
        return [_date(min(file.stat().st_mtime for file in run.files)), str(run.path), "damaged", "", ""]
    status, monitor = result["status"], result.get("monitor", "")
    score = result["metrics"].get(monitor)
    metric = f"{monitor} {score:.4g}" if isinstance(score, int | float) else ""
    date = _date(result.get("started") or run.result_file.stat().st_mtime)
    line = shlex.join(["fastexp", result["command"], *map(str, result["overrides"])])
    return [date, str(run.path), status, metric, line]


def _date(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M:%S}"


if __name__ == "__main__":
    main()
