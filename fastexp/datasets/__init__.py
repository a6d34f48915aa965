"""Datasets and their tasks. They are imported on first use, so that preparing a store does not load torch."""

from typing import TYPE_CHECKING

from fastexp.support.lazy import lazy_exports

if TYPE_CHECKING:
    from fastexp.datasets.criteo.dataset import CriteoDataset
    from fastexp.datasets.criteo.task import CriteoTask
    from fastexp.datasets.translation.dataset import TranslationDataset
    from fastexp.datasets.translation.task import TranslationTask

__all__ = ["CriteoDataset", "CriteoTask", "TranslationDataset", "TranslationTask"]

__getattr__ = lazy_exports(
    __name__,
    {
        "CriteoDataset": ".criteo.dataset",
        "CriteoTask": ".criteo.task",
        "TranslationDataset": ".translation.dataset",
        "TranslationTask": ".translation.task",
    },
)
