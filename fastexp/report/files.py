"""Writing a report in all its forms."""

from pathlib import Path

from fastexp.report.markdown import to_markdown
from fastexp.report.page import to_html
from fastexp.report.report import Report
from fastexp.report.spreadsheet import to_csv
from fastexp.report.terminal import show
from fastexp.support.files import atomic_write


def publish(report: Report, folder: Path, last_words: str = "") -> None:
    """Write the report's files, and show it."""
    try:
        report.write(folder)
        for name, render in {"report.html": to_html, "report.md": to_markdown, "runs.csv": to_csv}.items():
            with atomic_write(folder / name, follow_link=False) as file:
                file.write(render(report).encode(errors="backslashreplace"))
    except OSError:
        show(report)
        raise
    show(report, f"The report is {folder / 'report.html'}\n{last_words}".rstrip())
