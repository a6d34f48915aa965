"""Zarr stores that appear whole or not at all, are checked on opening, and are read in bounded memory."""

from fastexp.storage.blocks import BlockCache
from fastexp.storage.digests import Digests
from fastexp.storage.folders import create_once
from fastexp.storage.reader import RowReader
from fastexp.storage.store import Store
from fastexp.storage.writer import StoreWriter

__all__ = ["BlockCache", "Digests", "RowReader", "Store", "StoreWriter", "create_once"]
