"""Finding the first difference between two nested values."""

import math
from collections.abc import Iterable, Mapping, Set
from itertools import islice
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastexp.parity.tolerance import Tolerance
from fastexp.support.errors import InputError
from fastexp.support.trees import leaves

MAX_ITEMS = 10_000_000
WORST_ELEMENTS = 5
FILL_FROM = 1e4
"""Values this large and exactly equal are taken for a mask's fill, which in the norm would hide any other error."""


class Difference(str):
    """A sentence that names the worst element, with a line for each of the next ones."""

    worst_elements: list[str]


def consumed(tree: Any) -> Any:
    """With a list in place of each iterator, sampler or other lazy iterable."""
    if isinstance(tree, Mapping):
        return {key: consumed(value) for key, value in tree.items()}
    if hasattr(tree, "toarray"):  # SciPy's sparse matrices are made of rows without end.
        return tree.toarray()
    if not isinstance(tree, Iterable) or isinstance(tree, str | bytes | Set) or hasattr(tree, "__array__"):
        return tree
    items = tree if isinstance(tree, list | tuple) else list(islice(tree, MAX_ITEMS + 1))
    if len(items) > MAX_ITEMS and items is not tree:
        raise InputError(f"An output goes on beyond {MAX_ITEMS:,} items. Cut it short with itertools.islice.")
    return items if not items or isinstance(items[0], int | float) else list(map(consumed, items))


def comparable(tree: Any) -> Any:
    """Without the differences in form that mean nothing: between a list, a tuple, an iterator and an array."""
    if isinstance(tree, SimpleNamespace | torch.distributions.Distribution):
        tree = {name: value for name, value in vars(tree).items() if not name.startswith("_")}
    tree = consumed(tree)
    if isinstance(tree, Mapping):
        return {key: comparable(value) for key, value in tree.items()}
    if not isinstance(tree, list | tuple):
        return tree
    is_plain = len(set(map(type, tree))) == 1 and isinstance(tree[0], int | float | np.number)
    return np.array(tree) if is_plain or not tree else list(map(comparable, tree))


def coarsest_dtype(values: Iterable[Any]) -> torch.dtype:
    """The floating type, among the tensors and arrays in `values`, that rounds the most."""
    tensors = (
        leaf if isinstance(leaf, Tensor) else _as_tensor(leaf.ravel()[:0])
        for _, leaf in leaves(list(values))
        if isinstance(leaf, Tensor | np.ndarray | np.generic)
    )
    dtypes = {tensor.dtype for tensor in tensors if tensor is not None and tensor.is_floating_point()}
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)


def find_difference(
    name: str, reference: Any, candidate: Any, tolerance: Tolerance, dtype: torch.dtype | None = None
) -> str | None:
    """A sentence on the first leaf that differs and its worst element, or None. Only floats get any tolerance."""
    expected, found = dict(leaves(reference, name)), dict(leaves(candidate, name))
    if expected.keys() != found.keys():  # One side may hold in an array what the other has in a list of rows.
        expected, found = _split_like(expected, found), _split_like(found, expected)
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


def _split_like(own: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
    """With each array cut into rows where the other side has only those."""
    listed = {path.rpartition("[")[0] for path in other.keys() - own.keys()}
    cut = {path for path in listed & own.keys() if getattr(own[path], "ndim", 0)}
    return dict(
        pair for path, value in own.items() for pair in (leaves(list(value), path) if path in cut else [(path, value)])
    )


def norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor, dtype=torch.promote_types(tensor.dtype, torch.float32)))


def _as_tensor(value: Any) -> Tensor | None:
    if isinstance(value, Tensor):
        return value.detach().to_dense()
    if isinstance(value, np.ndarray | np.generic | float | int) and np.asarray(value).dtype.kind in "biufc":
        return torch.from_numpy(np.array(value))
    return None


def _compare_tensors(path: str, reference: Tensor, candidate: Tensor, rtol: float, atol: float) -> str | None:
    if reference.shape != candidate.shape:
        return f"{path} has shape {tuple(candidate.shape)}, but {tuple(reference.shape)} in the reference"
    candidate = candidate.to(reference.device)
    if reference.is_complex() or candidate.is_complex():
        reference, candidate = (
            torch.view_as_real(x.to(torch.complex128).resolve_conj()) for x in (reference, candidate)
        )
    inexact = reference.is_floating_point() and candidate.is_floating_point()
    if inexact and not norm(reference) < FILL_FROM:
        is_fill = (reference == candidate) & (reference.abs() >= FILL_FROM)
        reference, candidate = reference.masked_fill(is_fill, 0), candidate.masked_fill(is_fill, 0)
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
        extent = f"off by {gap / size:.2g} of its norm" if size else "its reference is zero"
        extent += f"; {rtol:.2g} is allowed"
    elif unequal.any():
        gaps, extent = unequal.double(), f"{int(unequal.sum())} of {a.numel()} elements differ"
    else:
        return None
    worst = gaps.flatten().argsort(descending=True, stable=True)[:WORST_ELEMENTS].tolist()
    lines = []
    for flat in (flat for flat in worst if gaps.flatten()[flat]):
        where = [int(index) for index in np.unravel_index(flat, a.shape)]
        found, expected = (f"{x.flatten()[flat].item():{'.9g' if wide == torch.float64 else 'd'}}" for x in (b, a))
        lines.append(f"{path}{where or ''} is {found}, but {expected} in the reference")
    difference = Difference(f"{lines[0]} ({extent})")
    difference.worst_elements = lines if a.numel() > 1 else []
    return difference
