"""Which of the candidate's parameters are which of the reference's, and whose values the two sides run on."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from types import EllipsisType
from typing import Literal

import torch
from torch import Tensor

from fastexp.parity.running.sides import Side
from fastexp.parity.values import as_tensor, same_bits
from fastexp.support.errors import ArgumentError

Choice = Literal["auto", "shared", "own"]
Named = dict[str, Tensor]
Relation = Literal["equal", "shared", "edited", "own"]
Mapper = Callable[[Named], Named]
Part = EllipsisType | Literal["T"] | slice
"""A whole tensor, its transpose, or some of its rows."""


@dataclass(frozen=True)
class Weights:
    as_reference: Mapper
    """Maps the candidate's parameters, or their gradients, to the names and shapes of the reference's."""
    relation: Relation
    """With "shared" the reference gets the candidate's weights. With "edited" and "own", each side keeps its own."""
    trained: list[str]
    """The reference's parameters whose gradients are compared."""
    frozen: list[str]
    """Those of them that require no gradient in the candidate."""
    unmatched: list[str]
    """The parameters of either side that have no counterpart."""
    prefixes: tuple[str, str]
    """What wrappers add to the names of the reference's submodules, and to the candidate's."""

    @property
    def are_alike(self) -> bool:
        return self.relation in ("equal", "shared")


def match_weights(reference: Side, candidate: Side, choice: Choice) -> Weights:
    """Match parameters by the candidate's method `as_reference`, else by name, else by value."""
    theirs, ours = reference.parameters(), candidate.parameters()
    prefixes = _wrapper_prefixes(theirs, ours)

    def by_name(tensors: Named) -> Named:
        return {prefixes[0] + name.removeprefix(prefixes[1]): tensor for name, tensor in tensors.items()}

    def in_order(tensors: Named) -> Named:
        return dict(zip(theirs, tensors.values(), strict=True))

    as_reference: Mapper = getattr(candidate.root, "as_reference", by_name)
    mapped = as_reference(dict(ours))
    if choice == "shared" and mapped.keys() != theirs.keys() and _shape_list(theirs) == _shape_list(ours):
        as_reference, mapped = in_order, in_order(ours)
    unmatched: list[str] = []
    is_rearranged = choice != "shared" and as_reference is by_name and _is_rearranged(theirs, mapped)
    if _shapes(mapped) == _shapes(theirs) and not reference.captured and not is_rearranged:
        relation = _relation(theirs, mapped, choice)
    elif choice == "shared" and not reference.captured:
        odd = min(name for name, _ in _shapes(mapped).items() ^ _shapes(theirs).items())
        raise ArgumentError(
            f"weights cannot be shared, since the parameter {odd} has no counterpart of its name and shape. "
            "Give the candidate a method as_reference that maps its parameters to the reference's."
        )
    else:
        as_reference, unmatched = _by_value(theirs, ours)
        mapped, relation = as_reference(ours), "own" if unmatched else "equal"
    trained = [name for name in theirs if name in mapped and theirs[name].requires_grad]
    frozen = [name for name in trained if not mapped[name].requires_grad] if as_reference is by_name else []
    return Weights(as_reference, relation, trained, frozen, unmatched, prefixes)


def _relation(theirs: Named, ours: Named, choice: Choice) -> Relation:
    if all(same_bits(_dense(theirs[name]), _dense(ours[name])) for name in theirs):
        return "equal"
    if choice == "auto":
        return "edited" if _is_edited_copy(theirs, ours) else "shared"
    return choice


def _wrapper_prefixes(theirs: Named, ours: Named) -> tuple[str, str]:
    """Either side may be wrapped in other modules, which prefix all its names."""
    for prefixes in product(_common_prefixes(theirs), _common_prefixes(ours)):
        if {prefixes[0] + name.removeprefix(prefixes[1]) for name in ours} == theirs.keys():
            return prefixes
    return "", ""


def _common_prefixes(names: Named) -> Iterator[str]:
    yield ""
    steps = next(iter(names), "").split(".")[:-1]
    prefixes = (".".join(steps[: k + 1]) + "." for k in range(len(steps)))
    yield from (prefix for prefix in prefixes if all(name.startswith(prefix) for name in names))


def _by_value(theirs: Named, ours: Named) -> tuple[Mapper, list[str]]:
    """Find parameters that were renamed, transposed, or stacked into one as queries, keys and values often are.

    Also returns the names of the rest.
    """
    sources: dict[str, tuple[str, Part]] = {}
    for name, weight in theirs.items():
        found = [(own, part) for own in ours for part in _parts_holding(ours[own], weight)]
        found = [source for source in found if source[0] == name] or found
        if len(found) == 1:  # Constants, such as a norm's ones, match several parameters.
            sources[name] = found[0]
    uses = list(sources.values())
    sources = {name: source for name, source in sources.items() if uses.count(source) == 1}

    def as_reference(tensors: Named) -> Named:
        return {name: tensors[own].T if part == "T" else tensors[own][part] for name, (own, part) in sources.items()}

    used = {own for own, _ in sources.values()}
    unmatched = [name for name in theirs if name not in sources] + [name for name in ours if name not in used]
    return as_reference, list(dict.fromkeys(unmatched))


def _parts_holding(whole: Tensor, weight: Tensor) -> list[Part]:
    whole, weight = _dense(whole), _dense(weight)
    if same_bits(whole, weight):
        return [...]
    if whole.ndim == 2 and same_bits(whole.T, weight):
        return ["T"]
    if whole.ndim != weight.ndim or whole.shape[1:] != weight.shape[1:] or not 0 < weight.numel() < whole.numel():
        return []
    first_column = whole.reshape(len(whole), -1)[:, 0]
    starts = (first_column == weight.flatten()[0].item()).nonzero()[:8, 0].tolist()
    return [slice(k, k + len(weight)) for k in starts if same_bits(whole[k : k + len(weight)], weight)]


def _is_rearranged(theirs: Named, ours: Named) -> bool:
    """Whether the candidate holds one of the reference's weights transposed, or in another's place."""
    moved = [name for name in theirs if name in ours and not same_bits(_dense(theirs[name]), _dense(ours[name]))]
    varied = [name for name in moved if _dense(theirs[name]).flatten()[:64].unique().numel() > 1]
    return any(_parts_holding(ours[other], theirs[name]) for name in varied[:8] for other in moved)


def _is_edited_copy(theirs: Named, ours: Named) -> bool:
    """Weights that were pruned, quantised or converted still correlate with the original. Fresh ones do not."""
    n_equal = n_edited = n_elements = 0
    agreement = 0.0
    for name, weight in theirs.items():
        a, b = (_dense(tensor).flatten()[: 1 << 16].cpu().double() for tensor in (weight, ours[name]))
        if len(a) < 2 or a.min() == a.max():
            continue  # Any two modules start with the same constants.
        if same_bits(_dense(weight), _dense(ours[name])):
            n_equal += 1
        elif b.min() < b.max():
            n_edited, n_elements = n_edited + 1, n_elements + len(a)
            agreement += len(a) * float(torch.corrcoef(torch.stack([a, b]))[0, 1].nan_to_num())
    is_beyond_chance = agreement > 4 * math.sqrt(n_elements) or agreement > 0.99 * n_elements >= 4
    return is_beyond_chance or n_equal > n_edited


def _shape_list(tensors: Named) -> list[torch.Size]:
    return [tensor.shape for tensor in tensors.values()]


def _dense(tensor: Tensor) -> Tensor:
    dense = as_tensor(tensor)
    assert dense is not None
    return dense


def _shapes(tensors: Named) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}
