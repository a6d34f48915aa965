"""Taking a folder for a sweep."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fastexp.support.errors import InputError
from fastexp.support.files import atomic_write
from fastexp.support.outputs import refuse_foreign
from fastexp.support.secrets import masked
from fastexp.support.terminal import waiting_for
from fastexp.sweep_plan import PLAN_FILE, read_plan

HYDRAS_RECORD = "multirun.yaml"


@contextmanager
def taking_sweep_folder(folder: Path) -> Iterator[None]:
    """Stop if the sweep would overwrite someone's files, and wait for any other sweep that is at work in the folder."""
    record, plan = folder / HYDRAS_RECORD, folder / PLAN_FILE
    refuse_foreign([] if record.is_file() and b"fastexp.config.SweepCallback" in record.read_bytes() else [record])
    with waiting_for(folder / ".sweep.lock", f"another sweep to finish in {folder}"):
        try:
            read_plan(folder)
        except (InputError, FileNotFoundError):
            refuse_foreign([plan])
            plan.unlink(missing_ok=True)
        try:
            yield
        finally:
            hide_in_hydras_record(folder)


def hide_in_hydras_record(folder: Path) -> None:
    """Hydra saves the config as it was written, with any secret that a YAML file spells out."""
    with suppress(OSError):
        text = (folder / HYDRAS_RECORD).read_text(encoding="utf-8")
        if masked(text) != text:
            with atomic_write(folder / HYDRAS_RECORD, follow_link=False) as file:
                file.write(masked(text).encode())
