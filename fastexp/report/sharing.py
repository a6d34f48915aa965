"""Making a report's texts fit for a pull request: no secret, no absolute path and no control character."""

import re
from functools import cache
from pathlib import Path

from fastexp.report.report import Report
from fastexp.support.secrets import masked
from fastexp.support.terminal import printable
from fastexp.support.trees import leaves

ABSOLUTE_PATH = (
    r"(?:(?<![\w.:/\\~%*…<>)}-])/|(?<=://)/+|(?<=:)/(?!/)|(?<=-[IL])/|\b[A-Za-z]:\\)[\w.~@+-][^\s'\",:;()<>|\[\]]*"
)


class Sharing:
    """Call it on any text. A path becomes relative to the current folder or to the report's, or is cut to its name."""

    def __init__(self, report: Report, folder: Path) -> None:
        self._bases = [base for base in (Path.cwd().resolve(), folder.resolve().parent) if base.parent != base]
        values = {x for run in report.runs for _, x in leaves(run.config) if isinstance(x, str) and " " in x}
        known = {*values, *map(str, [*self._bases, Path.home()]), *(str(run.folder.path) for run in report.runs)}
        with_spaces = sorted(
            (text for text in known if " " in text and Path(text).is_absolute()), key=len, reverse=True
        )
        starts = [rf"{re.escape(text)}[^\s'\",:;()]*" for text in with_spaces]
        self._paths = re.compile("|".join([*starts, ABSOLUTE_PATH]))
        self._shared = cache(lambda text: printable(self._paths.sub(self._shortened, masked(text))))

    def __call__(self, text: str) -> str:
        return self._shared(text)

    def _shortened(self, match: re.Match[str]) -> str:
        path = Path(match[0])
        base = next((base for base in self._bases if path.is_relative_to(base)), None)
        if path == Path.home():
            return "~"
        return path.relative_to(base).as_posix() if base else f"…/{path.name}"
