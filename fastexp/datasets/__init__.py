"""Datasets and their tasks. They are imported on first use, so that preparing a store does not load torch."""

from typing import TYPE_CHECKING

from fastexp.support.lazy import lazy_exports

if TYPE_CHECKING:
    from fastexp.datasets.base_split import BaseSplit
    from fastexp.datasets.clips.dataset import ClipsDataset
    from fastexp.datasets.clips.task import ClipsTask
    from fastexp.datasets.criteo.dataset import CriteoDataset
    from fastexp.datasets.criteo.task import CriteoTask
    from fastexp.datasets.feature_store import FeatureStore, write_features
    from fastexp.datasets.from_torch.dataset import TorchDataset
    from fastexp.datasets.from_torch.task import TorchTask
    from fastexp.datasets.seld.dataset import SeldDataset
    from fastexp.datasets.seld.task import SeldTask
    from fastexp.datasets.stored import RawFiles, StoredDataset
    from fastexp.datasets.task import BaseTask
    from fastexp.datasets.translation.dataset import TranslationDataset
    from fastexp.datasets.translation.task import TranslationTask
    from fastexp.storage.reader import RowReader
    from fastexp.storage.store import Store
    from fastexp.storage.writer import RowWriter, StoreWriter

__all__ = [
    "BaseSplit",
    "BaseTask",
    "ClipsDataset",
    "ClipsTask",
    "CriteoDataset",
    "CriteoTask",
    "FeatureStore",
    "RawFiles",
    "RowReader",
    "RowWriter",
    "SeldDataset",
    "SeldTask",
    "Store",
    "StoreWriter",
    "StoredDataset",
    "TorchDataset",
    "TorchTask",
    "TranslationDataset",
    "TranslationTask",
    "write_features",
]

__getattr__ = lazy_exports(
    __name__,
    {
        "BaseSplit": ".base_split",
        "BaseTask": ".task",
        "ClipsDataset": ".clips.dataset",
        "ClipsTask": ".clips.task",
        "CriteoDataset": ".criteo.dataset",
        "CriteoTask": ".criteo.task",
        "FeatureStore": ".feature_store",
        "RawFiles": ".stored",
        "RowReader": "..storage.reader",
        "RowWriter": "..storage.writer",
        "SeldDataset": ".seld.dataset",
        "SeldTask": ".seld.task",
        "Store": "..storage.store",
        "StoreWriter": "..storage.writer",
        "StoredDataset": ".stored",
        "TorchDataset": ".from_torch.dataset",
        "TorchTask": ".from_torch.task",
        "TranslationDataset": ".translation.dataset",
        "TranslationTask": ".translation.task",
        "write_features": ".feature_store",
    },
)
