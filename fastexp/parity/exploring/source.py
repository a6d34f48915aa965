"""The source of a test that repeats one call of `check_pair`, with the inputs' exact values and strides."""

import re
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastexp.parity.exploring.recipes import as_plain_tensor
from fastexp.parity.running.calls import Call, map_inputs, needs_gradient


class _Code:
    """Prints as itself inside the repr of a tuple, a list or a dict."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return self._text


def source_of_test(functions: Mapping[str, Any], call: Call, options: Mapping[str, Any], *, gradients: bool) -> str:
    """Write the test as a module for pytest.

    Args:
        functions: "reference", "candidate", and perhaps "select". They are imported if they have a name to import.
        options: The other keyword arguments of `check_pair`.
    """
    imports, names, body = ["import torch", "from fastexp import Call, check_pair"], dict[str, str](), list[str]()
    for role, function in functions.items():
        name, module = getattr(function, "__name__", ""), getattr(function, "__module__", None) or ""
        is_named = getattr(sys.modules.get(module), name, None) is function and name not in names.values()
        names[role] = name if is_named else role
        if is_named and module != "__main__":
            imports.append(f"from {module} import {name}")
        else:
            body.append(f"# Define {names[role]} as in your check.")

    def assign(leaf: Any, _: str) -> Any:
        if as_plain_tensor(leaf) is None:
            return leaf
        name = f"x{sum(line.startswith('x') for line in body)}"
        body.append(f"{name} = {_literal(leaf)}")
        return _Code(name)

    arguments = [names["reference"], names["candidate"], repr(map_inputs(assign, call))]
    arguments += [f"select={names['select']}"] if "select" in names else []
    arguments += [f"{key}={value!r}" for key, value in options.items()]
    check = f"assert check_pair({', '.join(arguments)}, time_s=0)"
    body += [check] if gradients else ["with torch.no_grad():", f"    {check}"]
    if any(re.search(r"\b(inf|nan)\b", line) for line in body):
        imports.insert(0, "from math import inf, nan")
    return "\n".join([*imports, "", "", "def test_the_case_that_exploring_found():", *(f"    {line}" for line in body)])


def _literal(leaf: Any) -> str:
    tensor = (
        leaf.detach() if isinstance(leaf, Tensor) else torch.from_numpy(leaf if leaf.flags.writeable else leaf.copy())
    )
    options = f"dtype={tensor.dtype}" + ("" if tensor.is_cpu else f", device={str(tensor.device)!r}")
    offset = int(tensor.storage_offset()) if tensor.untyped_storage().nbytes() <= 4 * tensor.nbytes else 0
    if not tensor.numel():
        text = f"torch.zeros({tuple(tensor.shape)}, {options})"
    elif tensor.is_contiguous() and not offset:
        text = f"torch.tensor({_numbers(tensor)}, {options})"
    else:  # With what lies between its elements, which wrong code reads.
        span = offset + 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        memory = _numbers(tensor.as_strided((span,), (1,), tensor.storage_offset() - offset))
        text = f"torch.tensor({memory}, {options}).as_strided({tuple(tensor.shape)}, {tensor.stride()}, {offset})"
    if not isinstance(leaf, Tensor):
        return f"{text}.numpy()"
    return f"{text}.requires_grad_()" if needs_gradient(leaf) else text


def _numbers(tensor: Tensor) -> Any:
    """As nested lists. A float32 gets the fewest digits that give it back."""
    if not tensor.is_floating_point() or tensor.dtype == torch.float64:
        return tensor.tolist()
    return tensor.float().cpu().numpy().astype(str).astype(np.float64).tolist()
