"""Python imports this when it starts, since its folder leads the PYTHONPATH of a script that is being compared."""

import importlib
import sys
from contextlib import suppress
from pathlib import Path
from types import ModuleType


def start() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036  # Python would ignore an exception, and run the script unguarded.
        sys.exit("fastexp.ab needs scripts to run in Python 3.11 or later, unlike " + sys.executable)
    here = Path(__file__).parent
    # Under another name, since the script's environment may have no fastexp, or another release of it.
    package = sys.modules["fastexp_recorder"] = ModuleType("fastexp_recorder")
    package.__path__ = [str(here.parents[1])]
    importlib.import_module("fastexp_recorder.ab.recorder.install").install()

    sys.path[:] = [entry for entry in sys.path if Path(entry) != here]
    this = sys.modules.pop(__name__)
    with suppress(ModuleNotFoundError):  # The environment may have one of its own.
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    start()
