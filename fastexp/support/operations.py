"""What a dispatch mode needs to know of torch's operations. The recorder of `fastexp.ab` uses it too."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

PROBABILITIES = {"binary_cross_entropy": ("self", "target"), "bernoulli": ("self",)}
OTHERS = ("multinomial", "assert_async", "multi_margin_loss")
COUNTERS = ("state_steps", "lr", "grad_scale", "found_inf")
CHECKED_ARGUMENTS = {"index", "indices", "ignore_index"}


class WouldAssert(IndexError):
    """A GPU would fail an assertion, after which the process could not use it again."""


@cache
def name_of(operation: OpOverload) -> str:
    """Return the name without its namespace, and without the underscores that mark it as private or in-place."""
    return str(operation._schema.name.partition("::")[2].strip("_"))


@cache
def written_arguments(operation: OpOverload) -> frozenset[int]:
    # Batch norm updates its running statistics without saying so in its schema.
    return frozenset(
        k
        for k, argument in enumerate(operation._schema.arguments)
        if (argument.alias_info and argument.alias_info.is_write) or argument.name.startswith("running_")
    )


def with_float32_counters(operation: OpOverload, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Narrow what CUDA's fused optimizers read as float32, whatever its dtype. A float64 step would be read as 0."""
    if not name_of(operation).startswith("fused_"):
        return args, kwargs

    def narrowed(name: str, value: Any) -> Any:
        if name in COUNTERS and isinstance(value, list):
            return [narrowed(name, item) for item in value]
        if name in COUNTERS and isinstance(value, Tensor) and value.is_cuda:
            return torch.ops.aten._to_copy.default(value, dtype=torch.float32)
        return value

    names = (argument.name for argument in operation._schema.arguments)
    return list(map(narrowed, names, args)), {name: narrowed(name, value) for name, value in kwargs.items()}


@cache
def asserts_on_values(operation: OpOverload) -> bool:
    """Return whether a GPU checks the operation's indices or probabilities as it runs."""
    name = name_of(operation)
    # A backward pass gets the forward one's values, and a masked look-up may have any index under its mask.
    if operation.namespace != "aten" or operation.is_view or {"backward", "masked", "sparse"} & {*name.split("_")}:
        return False
    arguments = {argument.name for argument in operation._schema.arguments if not argument.kwarg_only}
    return name in (*PROBABILITIES, *OTHERS) or bool(arguments & CHECKED_ARGUMENTS)


def check_values(operation: OpOverload, args: Any) -> None:
    """Raise `WouldAssert` for what the CPU refuses with an exception, and a GPU only by an assertion."""
    name = name_of(operation)
    given = {argument.name: argument.default_value for argument in operation._schema.arguments}
    given |= zip(list(given), args, strict=False)
    if name == "assert_async" and not args[0].all():
        raise WouldAssert(args[1] if len(args) > 1 else "an assertion is false")
    for values, low, high in _ranges(name, given):
        outside = values[~((values >= low) & (values <= high))]
        if outside.numel():
            raise WouldAssert(f"{name} got {outside[0].item()}, which is out of its range from {low} to {high}")


def _ranges(name: str, given: dict[str, Any]) -> list[tuple[Tensor, float, float]]:
    """Return each tensor that is checked, with its lowest and its highest valid value."""
    own, indices = given.get("self"), given.get("index", given.get("indices"))
    if name in PROBABILITIES:
        names = ["p"] if "p" in given else PROBABILITIES[name]
        return [(given[key], 0, 1) for key in names if isinstance(given.get(key), Tensor)]
    if name.startswith("embedding") and "weight" in given:
        return [(given["indices"].long(), 0, len(given["weight"]) - 1)]
    if not isinstance(own, Tensor) or not own.ndim:
        return []
    if name == "multinomial":
        return [(own, 0, torch.finfo(own.dtype).max)]
    if "target" in given:
        targets = given["target"].long()
        return [(targets[targets != given.get("ignore_index", 0)], 0, own.shape[min(own.ndim - 1, 1)] - 1)]
    if isinstance(indices, Tensor) and name in ("take", "put"):
        return [(indices, -own.numel(), own.numel() - 1)]
    if isinstance(indices, Tensor) and "dim" in given:
        size = own.shape[given["dim"]]
        return [(indices.long(), -size if name == "index_fill" else 0, size - 1)]
    ranges, axis = list[tuple[Tensor, float, float]](), 0
    for index in indices if isinstance(indices, list | tuple) else ():  # As in x[rows, :, columns].
        is_mask = isinstance(index, Tensor) and index.dtype in (torch.bool, torch.uint8)
        if isinstance(index, Tensor) and not is_mask and axis < own.ndim:
            ranges.append((index.long(), -own.shape[axis], own.shape[axis] - 1))
        axis += index.ndim if is_mask else 1
    return ranges
