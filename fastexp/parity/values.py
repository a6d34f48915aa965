"""Finding where two values differ: in structure, exactly, or beyond a fixed tolerance."""

import inspect
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum
from itertools import islice
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Sampler
from xxhash import xxh3_64

from fastexp.support.errors import InputError
from fastexp.support.trees import leaves

# What a comparison reports: where two implementations differ and how, or what it could not compare.

Role = Literal["output", "gradient", "input", "state", "update", "data"]
Kind = Literal[
    "value",  # Other numbers, beyond the tolerance.
    "formula",  # Within rounding in the original dtype, but different in float64.
    "shape",
    "dtype",
    "missing",  # Only one side has it.
    "mutation",  # One side writes to its inputs, or to a tensor of the backward pass.
    "stale",  # The candidate repeats an earlier result for other inputs.
    "unrepeatable",  # A side disagrees with itself.
    "random",  # The sides draw other random numbers.
    "distribution",  # Over many draws, the sides are not alike.
    "exception",
]
GapName = Literal[
    "no_output",
    "outputs",
    "gradients",
    "parameters",
    "training_mode",
    "evaluation_mode",
    "state",
    "rounding",
    "noise",
    "time_limit",
    "exploring",
    "rare_events",
    "small_bias",
]
"""What `allow` takes. docs/check-pair.md explains each."""


class Gap(str):
    """Words for something that the reference does and a check could not compare.

    Attributes:
        name: What the caller passes in `allow` to accept it.
        remedy: A sentence that says how else to close it, or nothing.
    """

    name: GapName
    remedy: str

    def __new__(cls, words: str, name: GapName = "outputs", remedy: str = "") -> Self:
        self = super().__new__(cls, words)
        self.name, self.remedy = name, remedy
        return self


class Place(NamedTuple):
    """One compared value, such as the gradient of `layers.0.weight`."""

    role: Role
    path: str

    def __str__(self) -> str:
        if self.role in ("gradient", "update"):
            return f"the {self.role} of {self.path}"
        if self.role in ("input", "state"):
            return f"after the call, {self.path}"
        return self.path


@dataclass(frozen=True, eq=False)
class Difference:
    """A mismatch, which prints as its message.

    Attributes:
        kind: How the sides differ. See `Kind`.
        index: The worst element, where the difference has one.
        expected, found: The reference's and the candidate's element, shape or dtype.
        worst_elements: A line for each of the few worst elements.
    """

    message: str
    kind: Kind = "value"
    place: Place | None = None
    index: tuple[int, ...] | None = None
    expected: Any = None
    found: Any = None
    worst_elements: Sequence[str] = ()

    def __str__(self) -> str:
        return self.message

    @property
    def role(self) -> Role | None:
        """Whether `path` names an output, the tensor whose gradient differs, an input, or a module's state."""
        return self.place.role if self.place else None

    @property
    def path(self) -> str | None:
        """Such as "output[0]", "input['mask']" or "layers.0.weight"."""
        return self.place.path if self.place else None

    @classmethod
    def of_frozen(cls, name: str, trained_in: str) -> "Difference":
        message = f"the parameter {name} requires a gradient only in the {trained_in}"
        return cls(message, "missing", Place("gradient", name))

    def reworded(self, message: str, kind: Kind | None = None) -> "Difference":
        """Return the same fields under another message, which usually quotes this one."""
        return replace(self, message=message, kind=kind or self.kind)

    def renumbered(self, renumber: Callable[[str], str]) -> "Difference":
        """Return it with `renumber` applied to the message, the path and the worst elements."""
        place = self.place and Place(self.place.role, renumber(self.place.path))
        worst = list(map(renumber, self.worst_elements))
        return replace(self, message=renumber(self.message), place=place, worst_elements=worst)

    def as_record(self) -> dict[str, Any]:
        """Return the fields, as JSON can hold them."""
        values = {"expected": self.expected, "found": self.found}
        plain = {name: x if isinstance(x, int | float | None) else str(x) for name, x in values.items()}
        return {"kind": self.kind, "role": self.role, "path": self.path, "index": self.index, **plain}


# Fixed tolerances, and the rounding error of each dtype.


@dataclass(frozen=True)
class Tolerance:
    """A fixed tolerance: two tensors agree if norm(candidate - reference) <= rtol * norm(reference) + atol.

    Set it as a component's class attribute `tolerance`. With neither bound, the tolerance is measured instead.

    Args:
        rtol, atol: The relative and the absolute bound. If only one is None, it gets the default for the dtype.
    """

    rtol: float | None = None
    atol: float | None = None

    def otherwise(self, fallback: "Tolerance") -> "Tolerance":
        """Return a copy whose unset bounds are taken from `fallback`."""
        return Tolerance(
            fallback.rtol if self.rtol is None else self.rtol, fallback.atol if self.atol is None else self.atol
        )

    def for_dtype(self, dtype: torch.dtype) -> tuple[float, float]:
        """Return (rtol, atol), with the defaults for `dtype` in place of unset bounds."""
        filled = self.otherwise(DEFAULTS.get(dtype, DEFAULTS[torch.float32]))
        return filled.rtol or 0.0, filled.atol or 0.0


EXACT = Tolerance(0.0, 0.0)

# Correct float32 rewrites differ by about 1e-7, and by 1e-5 in deep models. Half precision gets one rounding step
# (four for float16), which still catches a gradient that is 1% too large.
DEFAULTS = {
    torch.float64: Tolerance(1e-9, 1e-12),
    torch.float32: Tolerance(1e-4, 1e-6),
    torch.float16: Tolerance(2**-8, 1e-4),
    torch.bfloat16: Tolerance(2**-7, 1e-4),
}


def rounding_size(dtype: torch.dtype) -> float:
    """Return the relative error that one operation is allowed.

    Kernels for half precision add up in float32 and round once. Those for float32 round at every addition, so they get
    16 steps. Float64 gets enough for another algorithm, and far less than a detour through float32 costs.
    """
    return {torch.float64: 2.0**-32, torch.float32: 2.0**-19}.get(dtype) or torch.finfo(dtype).eps


# pandas, Polars and Arrow tables as dicts of columns. They are known by their methods, so none is imported.

KINDS = {
    "pandas": ("DataFrame", "Series"),
    "polars": ("DataFrame", "Series"),
    "pyarrow": ("Table", "RecordBatch", "Array", "ChunkedArray"),
}
LARGEST_EXACT_FLOAT = 2**53


class _Part(str):
    """A key that is no column's name. A path shows it as output[<index>]."""

    def __repr__(self) -> str:
        return str(self)


NAMES, INDEX, VALUES = _Part("<column names>"), _Part("<index>"), _Part("<values>")
INDEX_NAMES, NANS = _Part("<index names>"), _Part("<NaN that is not null>")


def library_of(value: Any) -> str | None:
    """Return the library of a table or of a column, and None for anything else."""
    for base in type(value).__mro__:
        if base.__name__ in KINDS.get(library := base.__module__.partition(".")[0], ()):
            return library
    return None


def as_columns(table: Any) -> Any:
    """Return the names in their order, the index unless it just counts the rows, and each column."""
    # A lone column is itself.
    library = library_of(table)
    index = _index(table.index) if library == "pandas" else {}
    if not hasattr(table, "columns"):
        return {**index, VALUES: _column(table)} if index else _column(table)
    if library == "pandas":
        named = list(table.items())
    elif library == "polars":
        named = [(column.name, column) for column in table.get_columns()]
    else:
        named = list(zip(table.column_names, table.columns, strict=True))
    parts, seen = {NAMES: _objects([name for name, _ in named]), **index}, Counter[Any]()
    for name, column in named:
        seen[name] += 1
        parts[name if seen[name] == 1 else _Part(f"<{name!r}, number {seen[name]}>")] = _column(column)
    return parts


def _index(index: Any) -> dict[Any, Any]:
    if index.names == [None] and index.dtype.kind in "iu" and np.array_equal(index, np.arange(len(index))):
        return {}
    levels = [_column(index.get_level_values(k).to_series()) for k in range(index.nlevels)]
    return {INDEX: levels if index.nlevels > 1 else levels[0], INDEX_NAMES: _objects(index.names)}


def _column(column: Any) -> Any:
    # Numbers have NaN where one is missing, as in pandas. Other values are objects, with None.
    library = library_of(column)
    missing = np.asarray(column.isna() if library == "pandas" else column.is_null(), bool)
    rest = getattr(column, {"pandas": "dropna", "polars": "drop_nulls", "pyarrow": "drop_null"}[library or ""])()
    present = np.asarray(rest)
    if present.dtype.kind not in "biuf" or present.ndim > 1 or (missing.any() and not _fit_floats(present)):
        cells = _objects([None] * len(missing))
        cells[~missing] = _objects(rest.to_pylist() if library == "pyarrow" else rest.to_list())
        return list(cells) if any(isinstance(cell, list | dict | np.ndarray) for cell in cells) else cells
    if not missing.any():
        values = present.copy()
    else:
        values = np.full(len(missing), np.nan, present.dtype if present.dtype.kind == "f" else np.float64)
        values[~missing] = present
    if present.dtype.kind == "f" and np.isnan(present).any():
        return {VALUES: values, NANS: np.isnan(values) & ~missing}
    return values


def _fit_floats(numbers: Any) -> bool:
    return bool(numbers.dtype.kind == "f" or np.abs(numbers.astype(np.float64)).max(initial=0) < LARGEST_EXACT_FLOAT)


def _objects(values: list[Any]) -> Any:
    return np.fromiter(values, object, len(values))


# Comparing nested values leaf by leaf: their structure, shapes and dtypes, and their numbers to a fixed tolerance.

Values = dict[Place, Any]
"""Tensors, arrays and other leaves."""

MAX_ITEMS = 10_000_000
WORST_ELEMENTS = 5
WORD_WISE_FROM = 1 << 16
FILL_FROM = 1e4
"""Values this large and exactly equal are taken for a mask's fill, which in the norm would hide any other error."""
IN_THE_REFERENCE = "in the reference"


class Numbers(np.ndarray[Any, Any]):
    """A list of Python's numbers, which have no dtype of their own to compare."""


def consumed(tree: Any) -> Any:
    """Return the tree with a list in place of each iterator, sampler, dataset or other lazy iterable."""
    if isinstance(tree, Mapping):
        return {key: consumed(value) for key, value in tree.items()}
    if hasattr(tree, "toarray"):  # A SciPy sparse row iterates to itself, so recursion would never end.
        return tree.toarray()
    if type(tree).__name__ == "LazyFrame":  # Of Polars.
        return tree.collect()
    if isinstance(tree, Tensor) and tree.is_nested:
        return list(tree.unbind())
    if isinstance(tree, str | bytes | Set | Enum) or hasattr(tree, "__array__"):
        return tree
    if isinstance(tree, list | tuple):
        items = tree
    elif isinstance(tree, Iterable):
        try:
            items = list(islice(tree, MAX_ITEMS + 1))
        except (AttributeError, NotImplementedError):  # As the cache of a state-space model in transformers does.
            if isinstance(tree, Iterator | Sampler | Dataset | DataLoader):
                raise
            return tree
        if len(items) > MAX_ITEMS:
            raise InputError(f"An output yields more than {MAX_ITEMS:,} items. Truncate it with itertools.islice.")
    elif hasattr(tree, "__len__") and hasattr(tree, "__getitem__"):
        items = [tree[k] for k in range(len(tree))]
    else:
        return tree
    return items if not items or isinstance(items[0], int | float) else list(map(consumed, items))


def comparable(tree: Any, _enclosing: tuple[int, ...] = ()) -> Any:
    """Remove differences in form: lists, tuples, iterators and arrays become alike, and objects dicts."""
    if id(tree) in _enclosing:  # An object that refers to itself.
        return None
    enclosing = (*_enclosing, id(tree))
    if isinstance(tree, np.ma.MaskedArray):
        return {"data": tree.filled(0), "mask": np.ma.getmaskarray(tree)}
    if isinstance(tree, torch.distributions.Distribution):
        with suppress(NotImplementedError):  # Reading them fills in `probs` from `logits`, and the reverse.
            for name in tree.arg_constraints:
                getattr(tree, name, None)
        tree = {"type": type(tree).__name__, **_public_attributes(tree)}
    tree = consumed(tree)
    if not isinstance(tree, Tensor | np.ndarray) and library_of(tree):
        tree = as_columns(tree)
    tree = _public_attributes(tree) or tree
    if isinstance(tree, Mapping):
        return {key: comparable(value, enclosing) for key, value in tree.items()}
    if not isinstance(tree, list | tuple):
        return tree
    if not tree or (len(set(map(type, tree))) == 1 and isinstance(tree[0], int | float | np.number)):
        return np.array(tree) if tree and isinstance(tree[0], np.number) else np.array(tree).view(Numbers)
    return [comparable(item, enclosing) for item in tree]


def _public_attributes(value: Any) -> dict[str, Any]:
    """Return them only for an object without its own `==`, such as a distribution or a key-value cache."""
    if (_has_equality(value) and not isinstance(value, SimpleNamespace)) or isinstance(value, type | nn.Module):
        return {}
    slots = (name for base in type(value).__mro__ for name, x in vars(base).items() if inspect.ismemberdescriptor(x))
    found = {name: getattr(value, name, None) for name in slots if hasattr(type(value), "__slots__")}
    return {name: item for name, item in (found | getattr(value, "__dict__", {})).items() if not name.startswith("_")}


def _has_equality(value: Any) -> bool:
    return any("__eq__" in vars(base) for base in type(value).__mro__[:-1])


def are_opaque(a: Any, b: Any) -> bool:
    """Return whether two leaves are distinct objects that hide their contents, such as closures or handles."""
    is_value = isinstance(a, type | Enum | torch.dtype | torch.layout | None) or _has_equality(a)
    return a is not b and type(a) is type(b) and not is_value


def flatten(role: Role, name: str, tree: Any) -> Values:
    return {Place(role, path): leaf for path, leaf in leaves(tree, name)}


def split_like(own: Values, places: Iterable[Place]) -> Values:
    """Return the values with each array cut into rows, where `places` has only its rows."""
    listed = {Place(role, path.rpartition("[")[0]) for role, path in places if (role, path) not in own}
    values: Values = {}
    for place, value in own.items():
        is_cut = place in listed and getattr(value, "ndim", 0) > 0
        values |= flatten(*place, list(value)) if is_cut else {place: value}
    return values


def as_tensor(value: Any) -> Tensor | None:
    """Return a dense, real tensor, with a last axis of two for complex numbers. None for what is not numeric.

    One on MPS comes to the host, since judging it takes float64.
    """
    if isinstance(value, np.ndarray | np.generic | float | int):
        array = np.asarray(value)
        if array.dtype.kind not in "biufc":
            return None
        value = torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
    if not isinstance(value, Tensor):
        return None
    tensor = value.dequantize() if value.is_quantized else value.detach().to_dense()
    tensor = tensor.cpu() if tensor.is_mps else tensor
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def span(tensor: Tensor) -> int:
    """Return how many elements of its storage lie from a tensor's first element to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def as_bytes(tensor: Tensor) -> memoryview:
    """Return the elements of a dense tensor in row-major order, for a digest."""
    # A tensor of one element or none counts as contiguous with any stride, which the view as bytes would refuse.
    return tensor.cpu().contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data


def digest_of(tensors: Iterable[Tensor]) -> int:
    digest = xxh3_64()
    for tensor in tensors:
        digest.update(as_bytes(tensor))
    return digest.intdigest()


def same_bits(a: Tensor, b: Tensor) -> bool:
    """Return whether two dense tensors are equal, with NaN equal to NaN."""
    if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
        return False
    if a.numel() > WORD_WISE_FROM and _fills_words(a) and _fills_words(b) and _words(a).equal(_words(b)):
        return True
    return a.equal(b) or (a.is_floating_point() and bool(a.sum().isnan()) and not _unequal(a, b).any())


def _fills_words(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.nbytes % 8 == 0 and tensor.storage_offset() == 0 and not tensor.is_conj()


def _words(tensor: Tensor) -> Tensor:
    # `equal` takes as long for an element of any width.
    return tensor.detach().view(-1).view(torch.int64)


def norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor, dtype=torch.promote_types(tensor.dtype, torch.float32)))


def float_dtypes(tree: Any) -> set[torch.dtype]:
    dtypes = (_dtype(leaf) for _, leaf in leaves(tree))
    return {dtype.to_real() for dtype in dtypes if dtype and (dtype.is_floating_point or dtype.is_complex)}


def coarsest(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    """Return the floating type that rounds the most."""
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)


def find_difference(
    name: str, reference: Any, candidate: Any, tolerance: Tolerance, versus: str = IN_THE_REFERENCE
) -> Difference | None:
    """Return the first leaf that differs, with its worst element. Only floats get any tolerance."""
    floats, difference = match_values(flatten("data", name, reference), flatten("data", name, candidate), versus)
    for place, (expected, found) in floats.items():
        limits = tolerance.for_dtype(coarsest([expected.dtype, found.dtype]))
        difference = difference or beyond_tolerance(place, expected, found, *limits, versus)
    return difference


def match_values(
    expected: Values, found: Values, versus: str = IN_THE_REFERENCE
) -> tuple[dict[Place, tuple[Tensor, Tensor]], Difference | None]:
    """Pair up the floats, which need a tolerance, and compare everything else exactly."""
    if expected.keys() != found.keys():  # One side may hold in an array what the other has in a list of rows.
        expected, found = split_like(expected, found), split_like(found, expected)
    sides = ["in the reference", "in the candidate"] if versus == IN_THE_REFERENCE else ["earlier", "later"]
    for side, own, other in zip(sides, (expected, found), (found, expected), strict=True):
        for place in own:
            if place not in other:
                return {}, Difference(f"{place} exists only {side}", "missing", place)

    floats = {}
    for place in expected:
        x, y = expected[place], found[place]
        a, b = as_tensor(x), as_tensor(y)
        if a is None or b is None:
            if difference := _compare_objects(place, x, y, versus):
                return {}, difference
            continue
        if _is_complex(x) != _is_complex(y):
            a, b = (t if _is_complex(v) else torch.stack([t, 0 * t], -1) for t, v in [(a, x), (b, y)])
        if a.shape != b.shape:
            shapes = {"expected": tuple(a.shape), "found": tuple(b.shape)}
            sentence = "{} has shape {found}, but {expected} {}".format(place, versus, **shapes)
            return {}, Difference(sentence, "shape", place, expected=shapes["expected"], found=shapes["found"])
        b = b.to(a.device)
        if a.is_floating_point() and b.is_floating_point():
            floats[place] = a, b
        elif difference := beyond_tolerance(place, a, b, *EXACT.for_dtype(torch.float64), versus):
            return {}, difference
    return floats, None


def _compare_objects(place: Place, x: Any, y: Any, versus: str) -> Difference | None:
    """Compare what is not numeric, such as text and dates. Of two arrays, name the first element that differs."""
    index = None
    if isinstance(x, np.ndarray) and isinstance(y, np.ndarray) and x.shape == y.shape and x.size:
        first, second = x.astype(object), y.astype(object)
        if x.dtype.kind == y.dtype.kind and x.dtype.kind in "mM":  # As objects, times would depend on their unit.
            first, second = x, y
        unequal = np.argwhere((first != second) & ((first == first) | (second == second)))  # NaN equals NaN here.
        if not len(unequal):
            return None
        index = tuple(unequal[0].tolist())
        x, y = first[index], second[index]
    elif as_tensor(x) is None and as_tensor(y) is None and np.array_equal(x, y):
        return None
    sentence = f"{place}{list(index or ()) or ''} is {y!r}, but {x!r} {versus}"
    return Difference(sentence, "value", place, index=index, expected=x, found=y)


def compare_dtypes(expected: Values, found: Values) -> tuple[Difference | None, list[str]]:
    """Return a difference for a wider float or another kind of number, and notes for other changes of type."""
    notes = []
    for place in (place for place in expected if place in found):
        a, b = _dtype(expected[place]), _dtype(found[place])
        if a is None or b is None:
            continue
        if isinstance(expected[place], Tensor) != isinstance(found[place], Tensor):
            kinds = [type(values[place]).__name__ for values in (found, expected)]
            notes.append("The type of {} is {}, but {} in the reference.".format(place, *kinds))
        if a == b:
            continue
        sentence = f"{place} has dtype {dtype_name(b)}, but {dtype_name(a)} in the reference"
        if _number_kind(a) != _number_kind(b) or (_number_kind(a) in ("float", "complex") and b.itemsize > a.itemsize):
            return Difference(sentence, "dtype", place, expected=a, found=b), notes
        notes.append(f"{sentence}.")
    return None, notes


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def beyond_tolerance(
    place: Place, reference: Tensor, candidate: Tensor, rtol: float, atol: float, versus: str = IN_THE_REFERENCE
) -> Difference | None:
    """Apply the fixed rule of `Tolerance` to two tensors of one shape."""
    if same_bits(reference, candidate):
        return None
    inexact = reference.is_floating_point() and candidate.is_floating_point()
    if inexact and not norm(reference) < FILL_FROM:
        is_fill = (reference == candidate) & (reference.abs() >= FILL_FROM)
        reference, candidate = reference.masked_fill(is_fill, 0), candidate.masked_fill(is_fill, 0)
    if inexact and rtol and norm(candidate - reference) <= rtol * norm(reference) + atol < math.inf:
        return None  # The common case. The slower code below also handles NaN and infinity.
    # A float that stands for an integer is widened too, or ids that passed through float32 would compare equal.
    wide = torch.float64 if reference.is_floating_point() or candidate.is_floating_point() else torch.int64
    a, b = reference.to(wide), candidate.to(wide)
    unequal = _unequal(a, b)
    if not unequal.any():
        return None
    if not inexact:
        extent = f"{int(unequal.sum())} of {a.numel()} elements differ"
        return describe_worst(place, a, b, unequal.float(), extent, versus)
    gaps = (b - a).abs().where(unequal, 0).nan_to_num(nan=torch.inf, posinf=torch.inf)
    gap, size = float(gaps.norm()), float(a.nan_to_num(0, 0, 0).norm())
    if gap <= rtol * size + atol:
        return None
    extent = f"off by {gap / size:.2g} of its norm" if size else "its reference is zero"
    return describe_worst(place, a, b, gaps, f"{extent}; {rtol:.2g} is allowed" if rtol else extent, versus)


def describe_worst(
    place: Place, reference: Tensor, candidate: Tensor, badness: Tensor, extent: str, versus: str = IN_THE_REFERENCE
) -> Difference:
    """Return a difference that names the element with the most `badness`, and lists the next ones."""
    scores, ranked = badness.flatten().clone(), list[int]()
    while len(ranked) < WORST_ELEMENTS and (not ranked or scores.max() > 0):
        ranked.append(int(scores.argmax()))
        scores[ranked[-1]] = 0
    indices = [tuple(int(k) for k in np.unravel_index(flat, reference.shape)) for flat in ranked]
    form = ".9g" if reference.is_floating_point() else "d"
    lines = [
        f"{place}{list(index) or ''} is {candidate[index].item():{form}}, but {reference[index].item():{form}} {versus}"
        for index in indices
    ]
    return Difference(
        f"{lines[0]} ({extent})",
        "value",
        place,
        index=indices[0],
        expected=reference[indices[0]].item(),
        found=candidate[indices[0]].item(),
        worst_elements=lines if reference.numel() > 1 else [],
    )


def _unequal(a: Tensor, b: Tensor) -> Tensor:
    return (a != b) & ~(a.isnan() & b.isnan())


def _dtype(value: Any) -> torch.dtype | None:
    if isinstance(value, Tensor):
        return value.dtype
    if isinstance(value, np.ndarray | np.generic) and not isinstance(value, Numbers) and value.dtype.kind in "biufc":
        return torch.from_numpy(np.empty(0, value.dtype.newbyteorder("="))).dtype
    return None


def _is_complex(value: Any) -> bool:
    return value.is_complex() if isinstance(value, Tensor) else bool(np.iscomplexobj(value))


def _number_kind(dtype: torch.dtype) -> str:
    if dtype.is_complex:
        return "complex"
    if dtype.is_floating_point:
        return "float"
    return "bool" if dtype == torch.bool else "integer"
