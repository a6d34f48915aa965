"""Comparing the stores of a dataset's two sides. It needs no torch, so that `prepare` can do it too."""

from fastexp.protocols import Dataset


def store_difference(reference: Dataset, candidate: Dataset) -> str | None:
    """Stores must be equal, unless the dataset has a tolerance of its own for them."""
    if reference.prepare().fingerprint == candidate.prepare().fingerprint:
        return None
    find_difference = getattr(candidate, "find_store_difference", None)
    return find_difference(reference) if find_difference else "their stores do not hold equal arrays"
