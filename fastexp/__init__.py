"""Is the fast implementation the same as the reference, how much faster is it, and how much memory does it save?"""

from typing import TYPE_CHECKING

from fastexp.support.errors import InputError
from fastexp.support.lazy import lazy_exports

if TYPE_CHECKING:
    from fastexp.engine.checked import replay

__all__ = ["InputError", "replay"]

__getattr__ = lazy_exports(__name__, {"replay": ".engine.checked"})
