"""Is the fast implementation the same as the reference, how much faster is it, and how much memory does it save?"""

from fastexp.support.errors import InputError

__all__ = ["InputError"]
