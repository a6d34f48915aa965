"""Datasets and their tasks. They are imported on first use, so that preparing a store does not load torch."""

from typing import TYPE_CHECKING

from fastexp.support.lazy import lazy_exports

if TYPE_CHECKING:
    from fastexp.datasets.clips.dataset import ClipsDataset
    from fastexp.datasets.clips.task import ClipsTask
    from fastexp.datasets.criteo.dataset import CriteoDataset
    from fastexp.datasets.criteo.task import CriteoTask
    from fastexp.datasets.seld.dataset import SeldDataset
    from fastexp.datasets.seld.task import SeldTask
    from fastexp.datasets.translation.dataset import TranslationDataset
    from fastexp.datasets.translation.task import TranslationTask

__all__ = [
    "ClipsDataset",
    "ClipsTask",
    "CriteoDataset",
    "CriteoTask",
    "SeldDataset",
    "SeldTask",
    "TranslationDataset",
    "TranslationTask",
]

__getattr__ = lazy_exports(
    __name__,
    {
        "ClipsDataset": ".clips.dataset",
        "ClipsTask": ".clips.task",
        "CriteoDataset": ".criteo.dataset",
        "CriteoTask": ".criteo.task",
        "SeldDataset": ".seld.dataset",
        "SeldTask": ".seld.task",
        "TranslationDataset": ".translation.dataset",
        "TranslationTask": ".translation.task",
    },
)
