"""An implementation pair made of two unrelated classes."""

from typing import TypeVar

from fastexp.support.errors import check_choice

T = TypeVar("T")


def pair(reference: T, optimized: T, impl: str = "optimized", *, equal_in_distribution: bool = False) -> T:
    """Return `reference` or `optimized`. As a YAML `_target_`, it makes an implementation pair of two existing classes.

    Args:
        reference, optimized: The two implementations. In YAML, each is a node with its own `_target_`, and a run
            builds only the one that it needs.
        impl: "reference" or "optimized". In YAML, write `impl: ${impl}`, which also allows "checked".
        equal_in_distribution: For samplers: the two draw other batches, and a sweep tests that they draw alike.
    """
    check_choice("impl", impl, ("reference", "optimized"))
    return reference if impl == "reference" else optimized
