"""A pair of two classes that know nothing of each other."""

from typing import TypeVar

from fastexp.support.errors import check_choice

T = TypeVar("T")


def pair(reference: T, optimized: T, impl: str = "optimized") -> T:
    """The `_target_` of such a pair in YAML. A run builds only the side that it needs, with the facts that it names."""
    check_choice("impl", impl, ("reference", "optimized"))
    return reference if impl == "reference" else optimized
