"""Compare finished runs. The exit status is 0 only if all finished, and every verdict is identical or equivalent."""

import argparse
import sys
from pathlib import Path

from fastexp.report.files import publish
from fastexp.report.story import winners
from fastexp.report.terminal import show
from fastexp.runs.comparison import COMPARISON_FILE, compare_folders
from fastexp.support.outputs import overwriting, refuse_url
from fastexp.support.terminal import command, log


def main() -> None:
    parser = argparse.ArgumentParser(prog="fastexp compare", description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER", help="a run's folder, or a sweep's")
    parser.add_argument(
        "--output",
        type=Path,
        metavar="DIR",
        help="where to write the report's files; without this, only a single sweep's own is brought up to date",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace files that fastexp did not write")
    arguments = parser.parse_intermixed_args()
    with command(), overwriting(arguments.overwrite, "--overwrite"):
        refuse_url("--output", arguments.output)
        report = compare_folders(arguments.folders)
        first, *others = arguments.folders
        if arguments.output:
            publish(report, arguments.output)
        elif not others and (first / COMPARISON_FILE).exists():
            publish(report, first)
        else:
            show(report)
        if not report.pairs and not winners(report):
            log.info("\nThere is no verdict, since no two of the runs differ in impl alone.")
        sys.exit(report.exit_status)


if __name__ == "__main__":
    main()
