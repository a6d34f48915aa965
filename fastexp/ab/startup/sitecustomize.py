"""Python imports this when it starts, since its folder leads the PYTHONPATH of a script that is being compared."""

import importlib.util
import sys
from contextlib import suppress
from pathlib import Path


def start() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036  # Python would ignore an exception, and run the script unguarded.
        sys.exit("fastexp.ab needs scripts to run in Python 3.11 or later, unlike " + sys.executable)
    here = Path(__file__).parent
    # Under another name, since the script's environment may have no fastexp, or another release of it.
    spec = importlib.util.spec_from_file_location("fastexp_recorder", here.parent / "recorder" / "__init__.py")
    assert spec is not None
    assert spec.loader is not None
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    importlib.import_module(f"{spec.name}.install").install()

    sys.path[:] = [entry for entry in sys.path if Path(entry) != here]
    this = sys.modules.pop(__name__)
    with suppress(ModuleNotFoundError):  # The environment may have one of its own.
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    start()
