"""Preparing the data in a process of its own, so that its time and memory are measured apart from training."""

from fastexp.config.component import Component
from fastexp.config.schema import Config
from fastexp.engine.processes import run_stage
from fastexp.protocols import Dataset, Prepared
from fastexp.run_folder import RunFolder
from fastexp.support.nodes import find_pairs
from fastexp.support.terminal import log


class AlreadyReported(Exception):
    """Another process of this job has failed, and has said why."""


def dataset_component(config: Config) -> Component:
    component = Component("dataset", config.dataset).given({"cache_dir": config.cache_dir})
    component.check(list(find_pairs(vars(config))))
    return component


def prepare(folder: RunFolder, config: Config) -> None:
    _record(dataset_component(config).build().prepare(), folder)


def find_or_prepare(dataset: Dataset, folder: RunFolder, config: Config) -> Prepared:
    if config.trainer.isolate and not dataset.is_prepared():
        if not run_stage("prepare", folder):
            raise AlreadyReported
        return dataset.prepare()
    prepared = dataset.prepare()
    _record(prepared, folder)
    return prepared


def _record(prepared: Prepared, folder: RunFolder) -> None:
    folder.update_result(
        prepare={key: getattr(prepared, key) for key in ("time_s", "peak_rss_mb", "cached")},
        data={key: getattr(prepared, key) for key in ("fingerprint", "store", "splits", "synthetic", "notes")},
    )
    sizes = ", ".join(f"{size:,} {split}" for split, size in prepared.splits.items())
    origin = "already prepared" if prepared.cached else f"prepared in {prepared.time_s:.1f} s"
    log.info(f"{'Synthetic demo data' if prepared.synthetic else 'Data'}: {sizes}; {origin}")
    for note in prepared.notes:
        log.warning(note)
