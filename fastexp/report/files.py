"""Writing a report in all its forms."""

from contextlib import suppress
from pathlib import Path

from fastexp.report.markdown import to_markdown
from fastexp.report.page import to_html
from fastexp.report.report import COMPARISON_FILE, Report
from fastexp.report.sharing import Sharing
from fastexp.report.spreadsheet import to_csv
from fastexp.report.terminal import show
from fastexp.support.errors import InputError
from fastexp.support.files import atomic_write, read_json, to_json
from fastexp.support.outputs import OWN_FILES, overwriting, refuse_foreign, replacing

OPENINGS = {COMPARISON_FILE: b"{", "report.html": b"<!doctype html>", "report.md": b"### ", "runs.csv": b"run,folder,"}


def report_paths(folder: Path) -> list[Path]:
    """Return the paths of a report's files, or stop if one of them is someone else's."""
    paths = [folder / name for name in OPENINGS]
    refuse_foreign(path for path in paths if not path.is_symlink() and not _is_unlisted_report(path))
    return paths


def _is_unlisted_report(path: Path) -> bool:
    """Format 1 may have no list of fastexp's own files. Its reports are known by comparison.json and their openings."""
    with suppress(OSError, InputError), path.open("rb") as file:
        has_list = (path.parent / OWN_FILES).exists()
        is_report = {"format", "pairs"} <= read_json(path.with_name(COMPARISON_FILE)).keys()
        return is_report and not has_list and file.read(20).startswith(OPENINGS[path.name])
    return False


def publish(report: Report, folder: Path, last_words: str = "") -> None:
    """Write the report's files, and show it."""
    share = Sharing(report, folder)
    texts = (
        to_json(report.as_json(folder, share), indent=2) + "\n",
        to_html(report, share),
        to_markdown(report, share),
        to_csv(report, share),
    )
    try:
        paths = report_paths(folder)
        with overwriting(True, ""), replacing(*paths):
            for path, text in zip(paths, texts, strict=True):
                with atomic_write(path, follow_link=False) as file:
                    file.write(text.encode(errors="backslashreplace"))
    except (OSError, InputError):
        show(report)
        raise
    show(report, f"The report is {folder / 'report.html'}\n{last_words}".rstrip())
