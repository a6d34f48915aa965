"""Datasets and their tasks. They are imported on first use, so that preparing a store does not load torch."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
