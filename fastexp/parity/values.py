"""Finding the first difference between two nested values."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastexp.parity.tolerance import Tolerance
from fastexp.support.trees import leaves


def coarsest_dtype(values: Iterable[Any]) -> torch.dtype:
    """The floating type, among the tensors in `values`, that rounds the most."""
    dtypes = {leaf.dtype for _, leaf in leaves(list(values)) if isinstance(leaf, Tensor) and leaf.is_floating_point()}
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)


def find_difference(
    name: str, reference: Any, candidate: Any, tolerance: Tolerance, dtype: torch.dtype | None = None
) -> str | None:
    """A sentence on the first leaf that differs and its worst element, or None. Only floats get any tolerance."""
    expected, found = dict(leaves(reference, name)), dict(leaves(candidate, name))
    if one_sided := [path for path in (*expected, *found) if (path in expected) != (path in found)]:
        return f"{one_sided[0]} exists only in the {'reference' if one_sided[0] in expected else 'optimized'} form"
    for path in expected:
        a, b = _as_tensor(expected[path]), _as_tensor(found[path])
        if a is not None and b is not None:
            difference = _compare_tensors(path, a, b, *tolerance.for_dtype(dtype or coarsest_dtype([a, b])))
        else:
            same = a is b and np.array_equal(expected[path], found[path])
            difference = None if same else f"{path} is {found[path]!r}, but {expected[path]!r} in the reference"
        if difference:
            return difference
    return None


def norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor, dtype=torch.promote_types(tensor.dtype, torch.float32)))


def _as_tensor(value: Any) -> Tensor | None:
    if isinstance(value, Tensor):
        return value.detach().to_dense()
    if isinstance(value, np.ndarray | np.generic | float) and np.asarray(value).dtype.kind in "biufc":
        return torch.from_numpy(np.array(value))
    return None


def _compare_tensors(path: str, reference: Tensor, candidate: Tensor, rtol: float, atol: float) -> str | None:
    if reference.shape != candidate.shape:
        return f"{path} has shape {tuple(candidate.shape)}, but {tuple(reference.shape)} in the reference"
    candidate = candidate.to(reference.device)
    if reference.is_complex() and candidate.is_complex():
        reference, candidate = torch.view_as_real(reference), torch.view_as_real(candidate)
    inexact = reference.is_floating_point() and candidate.is_floating_point()
    if inexact and rtol and norm(candidate - reference) <= rtol * norm(reference) + atol < math.inf:
        return None  # Nearly always. What follows takes many passes, and is right for NaN and infinity too.
    # A float that stands for an integer is widened too, or ids that passed through float32 would compare equal.
    wide = torch.float64 if reference.is_floating_point() or candidate.is_floating_point() else torch.int64
    a, b = reference.to(wide), candidate.to(wide)
    if a.equal(b):
        return None

    unequal = (a != b) & ~(a.isnan() & b.isnan())
    if inexact:
        gaps = (b - a).abs().where(unequal, 0).nan_to_num(nan=torch.inf, posinf=torch.inf)
        gap, size = float(gaps.norm()), float(a.nan_to_num(0, 0, 0).norm())
        if gap <= rtol * size + atol:
            return None
        worst, extent = gaps.argmax(), f"off by {gap / size:.2g} of its norm" if size else "its reference is zero"
        extent += f"; {rtol:.2g} is allowed"
    elif unequal.any():
        worst, extent = unequal.byte().argmax(), f"{int(unequal.sum())} of {a.numel()} elements differ"
    else:
        return None
    where = [int(index) for index in np.unravel_index(int(worst), a.shape)]
    found, expected = (f"{x.flatten()[worst].item():{'.9g' if wide == torch.float64 else 'd'}}" for x in (b, a))
    return f"{path}{where or ''} is {found}, but {expected} in the reference ({extent})"
