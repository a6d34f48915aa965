"""List past runs, from the earliest, with their date, status, verdict, validation metric and command."""

import argparse
import shlex
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from fastexp.runs.comparison import COMPARISON_FILE
from fastexp.runs.folder import RunFolder
from fastexp.runs.reading import run_folders
from fastexp.support.errors import InputError
from fastexp.support.files import read_json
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
        verdicts = {path: name for root in roots for path, name in _verdicts(root).items()}
        rows = [_row(run, verdicts.get(run.path, "")) for run in runs]
        for path, verdict in verdicts.items():
            if path.name == "B" and path not in found:  # The script B of `fastexp ab` leaves no run folder.
                rows.append(
                    [_date(path.parent.stat().st_mtime), str(path.parent), "finished", verdict, "", "fastexp ab"]
                )
        output = PlainConsole(width=10_000)
        TextTable(["date", "run", "status", "verdict", "metric", "command"], sorted(rows), 6).print(output)
        output.print(f"{len(rows):,} run(s) in {', '.join(map(str, roots))}")


def _verdicts(root: Path) -> dict[Path, str]:
    """Return each candidate's verdict, as the reports below the folder have it."""
    verdicts: dict[Path, str] = {}
    for file in root.rglob(COMPARISON_FILE):
        with suppress(InputError, OSError, KeyError, TypeError):  # `compare` writes a damaged one anew.
            verdicts |= {file.parent / pair["candidate"]: str(pair["verdict"]) for pair in read_json(file)["pairs"]}
    return verdicts


def _row(run: RunFolder, verdict: str) -> list[str]:
    try:
        result = run.read_result()
    except (InputError, OSError):
        return [_date(run.path.stat().st_mtime), str(run.path), "damaged", "", "", ""]
    monitor = result.get("monitor", "")
    score = result["metrics"].get(monitor)
    metric = f"{monitor} {score:.4g}" if isinstance(score, int | float) else ""
    date = _date(result.get("started") or run.result_file.stat().st_mtime)
    line = shlex.join(["fastexp", result["command"], *map(str, result["overrides"])])
    return [date, str(run.path), result["status"], verdict, metric, line]


def _date(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M:%S}"


if __name__ == "__main__":
    main()
