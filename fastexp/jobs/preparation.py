"""Preparing the data in a process of its own, so that its time and memory are measured apart from training."""

import os
from pathlib import Path

from fastexp.config.component import Component
from fastexp.config.schema import Config
from fastexp.jobs.processes import Stage, run_stage
from fastexp.protocols import Dataset, DatasetMembers, Prepared, Side, store_difference
from fastexp.runs.folder import RunFolder
from fastexp.support.config_keys import find_pairs, flatten
from fastexp.support.errors import AlreadyReported, InputError
from fastexp.support.files import MAX_DIGESTED_BYTES, digest_file
from fastexp.support.outputs import overwriting
from fastexp.support.terminal import log


def dataset_component(config: Config) -> Component:
    facts = {"cache_dir": config.cache_dir, "cache_gb": config.cache_gb, "threads": config.trainer.threads}
    component = Component("dataset", config.dataset).given(facts | {"cluster": config.cluster})
    component.check(list(find_pairs(vars(config))))
    if config.cluster and "cluster" not in component.parameters:
        raise InputError(f"cluster cannot be set: {config.dataset['_target_']} is prepared on one machine.")
    return component


def prepare(folder: RunFolder, config: Config) -> None:
    """Do the whole of `python -m fastexp.prepare`."""
    component = dataset_component(config)
    dataset = component.build()
    if config.export and not DatasetMembers(dataset).export:
        raise InputError(f"export cannot be set: {config.dataset['_target_']} has nothing to export.")
    if config.publish and not DatasetMembers(dataset).publish:
        raise InputError(f"publish cannot be set: {config.dataset['_target_']} has no store.")
    prepared = dataset.prepare()
    _record(prepared, folder, config)
    if component.is_checked:
        reference = component.build("reference")
        _prepare_apart("reference-store", reference, folder, config)
        if difference := store_difference(reference, dataset):
            raise InputError(f"The two sides of the dataset differ: {difference}.")
        if reference.prepare().fingerprint == prepared.fingerprint:
            log.info("The two sides' stores hold equal arrays.")
    if config.export:
        with overwriting(config.overwrite, "overwrite=true"):
            dataset.export(Path(config.export))
    if config.publish:
        dataset.publish(config.publish)


def build_store(folder: RunFolder, config: Config, side: Side) -> None:
    prepared = dataset_component(config).build(side).prepare()
    if side == "optimized":
        _record(prepared, folder, config)


def find_or_prepare(component: Component, dataset: Dataset, folder: RunFolder, config: Config) -> Prepared:
    was_recorded = _prepare_apart("store", dataset, folder, config)
    prepared = dataset.prepare()
    if not was_recorded:
        _record(prepared, folder, config)
    if component.is_checked:  # A store remembers its cost, so this one must not be built beside torch either.
        _prepare_apart("reference-store", component.build("reference"), folder, config)
    return prepared


def _prepare_apart(stage: Stage, dataset: Dataset, folder: RunFolder, config: Config) -> bool:
    """Build a missing store in a process of its own, and return whether one was started."""
    if not config.trainer.isolate or dataset.is_prepared():
        return False
    if not run_stage(stage, folder):
        raise AlreadyReported
    return True


def _record(prepared: Prepared, folder: RunFolder, config: Config) -> None:
    files = {}
    if prepared.inputs is None:  # No digest of its raw files is known, so its fingerprint may leave some out.
        texts = {key: value for key, value in flatten(config.dataset, "dataset.").items() if isinstance(value, str)}
        paths = {key: Path(text) for key, text in texts.items() if os.path.isfile(text)}  # noqa: PTH113 (any text)
        files = {key: digest_file(path) for key, path in paths.items() if path.stat().st_size <= MAX_DIGESTED_BYTES}
    folder.mark_prepared(prepared, files)
    sizes = ", ".join(f"{size:,} {split}" for split, size in prepared.splits.items())
    origin = "already prepared" if prepared.cached else f"prepared in {prepared.time_s:.1f} s"
    log.info(
        f"{'Synthetic demo data' if prepared.synthetic else 'Data'}: {sizes}{f'; {origin}' if prepared.store else ''}"
    )
    for fact in prepared.facts:
        log.info(fact)
    for note in prepared.notes:
        log.warning(note)
