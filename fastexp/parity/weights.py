"""Which of the candidate's parameters are which of the reference's, and whose values the two sides run on."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Literal

import torch
from torch import Tensor

from fastexp.parity.sides import Side
from fastexp.parity.values import as_tensor, same_bits
from fastexp.support.errors import ArgumentError
from fastexp.support.pairing import Edges, Link, Pairing

Choice = Literal["auto", "shared", "own"]
Named = dict[str, Tensor]
Relation = Literal["equal", "shared", "edited", "own"]
Mapper = Callable[[Named], Named]


@dataclass(frozen=True)
class Weights:
    as_reference: Mapper
    """Maps the candidate's parameters, or their gradients, to the names and shapes of the reference's."""
    relation: Relation
    """With "shared" the reference gets the candidate's weights. With "edited" and "own", each side keeps its own."""
    trained: list[str]
    """The reference's parameters whose gradients are compared."""
    frozen: list[str]
    """The reference's parameters that require a gradient on one side only."""
    unmatched: list[str]
    """The parameters of either side that have no counterpart."""
    prefixes: tuple[str, str]
    """What wrappers add to the names of the reference's submodules, and to the candidate's."""
    guessed: tuple[str, ...] = ()
    """The reference's parameters that were paired only by their order and shapes."""

    @property
    def are_alike(self) -> bool:
        return self.relation in ("equal", "shared")


def match_weights(reference: Side, candidate: Side, choice: Choice, *, guesses: bool = True) -> Weights:
    """Match parameters by the candidate's method `as_reference`, else by name, else as `Pairing` does."""
    theirs, ours = reference.parameters(), candidate.parameters()
    prefixes = _wrapper_prefixes(theirs, ours)

    def by_name(tensors: Named) -> Named:
        return {prefixes[0] + name.removeprefix(prefixes[1]): tensor for name, tensor in tensors.items()}

    as_reference: Mapper = getattr(candidate.root, "as_reference", by_name)
    mapped = as_reference(dict(ours))
    guessed, unmatched = list[str](), list[str]()
    is_rearranged = choice != "shared" and as_reference is by_name and _is_rearranged(theirs, mapped)
    if _shapes(mapped) != _shapes(theirs) or reference.captured or is_rearranged:
        links, guessed = _links(theirs, ours, choice, guesses)
        as_reference = partial(_as_linked, links, _shapes(theirs))
        mapped = as_reference(ours)
        for k, side in enumerate((theirs, ours)):
            paired = {name for link in links for name in link.names[k]}
            unmatched += [name for name in side if name not in paired and name not in unmatched and side[name].numel()]
    if unmatched and choice == "shared" and not reference.captured:
        raise ArgumentError(
            f"weights cannot be shared, since the parameter {unmatched[0]} has no counterpart. "
            "Give the candidate a method as_reference that maps its parameters to the reference's."
        )
    relation = "own" if unmatched else _relation({name: theirs[name] for name in mapped}, mapped, choice)
    trained = [name for name in theirs if name in mapped and theirs[name].requires_grad]
    frozen = [name for name in mapped if name in theirs and mapped[name].requires_grad != theirs[name].requires_grad]
    frozen = [] if hasattr(candidate.root, "as_reference") else frozen  # It need not keep `requires_grad`.
    return Weights(as_reference, relation, trained, frozen, unmatched, prefixes, tuple(guessed))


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


def _links(theirs: Named, ours: Named, choice: Choice, guesses: bool) -> tuple[list[Link], list[str]]:
    """Return the links that can be relied on, and the reference's names in those that are guesses."""
    pairing = Pairing(*({name: _edges(x) for name, x in side.items() if x.numel()} for side in (theirs, ours)))
    links = [link for link in pairing.links if guesses or link not in pairing.by_order]
    mapped = _as_linked(links, _shapes(theirs), ours)
    is_whole = links == pairing.links and not any(pairing.unpaired)
    if not is_whole or _relation({name: theirs[name] for name in mapped}, mapped, choice) != "shared":
        # Other values may mean another parametrisation, whose gradients are rightly other ones.
        unequal = {
            name
            for name in mapped
            if not same_bits(_dense(mapped[name]).to(_dense(theirs[name])), _dense(theirs[name]))
        }
        is_cast = {name: mapped[name].dtype != theirs[name].dtype for name in mapped}
        links = [link for link in links if all(name not in unequal or is_cast[name] for name in link.names[0])]
    return links, [name for link in links if link in pairing.by_order for name in link.names[0]]


def _as_linked(links: list[Link], shapes: dict[str, torch.Size], tensors: Named) -> Named:
    mapped = {}
    for (theirs, ours), axis, transposed in links:
        parts = [tensors[name] for name in ours]
        if len(theirs) > 1 or len(ours) > 1:
            whole = torch.cat([torch.atleast_1d(part.to_dense()) for part in parts], axis)
            parts = list(whole.split([(*shapes[name], 1)[axis] for name in theirs], axis))
        for name, part in zip(theirs, parts, strict=True):
            part = part.to_dense().T if transposed else part
            mapped[name] = part if part.shape == shapes[name] else part.reshape(shapes[name])
    return mapped


def _edges(weight: Tensor) -> Edges:
    matrix = torch.atleast_1d(_dense(weight))
    matrix = matrix[..., 0] if weight.is_complex() and weight.ndim else matrix
    matrix = matrix.reshape(len(matrix), -1)
    return Edges(tuple(weight.shape), [edge.cpu().double().numpy() for edge in (matrix[:, 0], matrix[0])])


def _is_rearranged(theirs: Named, ours: Named) -> bool:
    """Return whether the candidate holds one of the reference's weights transposed, or in another's place."""
    moved = [name for name in theirs if name in ours and not same_bits(_dense(theirs[name]), _dense(ours[name]))]
    varied = [_dense(theirs[name]) for name in moved if _dense(theirs[name]).flatten()[:64].unique().numel() > 1]
    others = [_dense(ours[name]) for name in moved]
    return any(same_bits(x, y) or (y.ndim == 2 and same_bits(x, y.T)) for x in varied[:8] for y in others)


def _is_edited_copy(theirs: Named, ours: Named) -> bool:
    # Weights that were pruned, quantised or converted still correlate with the original. Fresh ones do not.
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


def _dense(tensor: Tensor) -> Tensor:
    dense = as_tensor(tensor)
    assert dense is not None
    return dense


def _shapes(tensors: Named) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}
