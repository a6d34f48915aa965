"""Writing a report in all its forms."""

from pathlib import Path

from fastexp.report.markdown import to_markdown
from fastexp.report.page import to_html
from fastexp.report.report import Report
from fastexp.report.spreadsheet import to_csv
from fastexp.support.files import atomic_write
from fastexp.support.terminal import log


def write_report(report: Report, folder: Path) -> None:
    report.write(folder)
    for name, render in {"report.html": to_html, "report.md": to_markdown, "runs.csv": to_csv}.items():
        with atomic_write(folder / name) as file:
            file.write(render(report).encode(errors="backslashreplace"))
    log.info(f"\nThe report is {folder / 'report.html'}")
