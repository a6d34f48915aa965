"""Fingerprints of what goes into a model, and of what comes out of it and its layers."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, is_dataclass
from typing import Any

import torch
from torch import Tensor

from ...support.fingerprints import Fingerprint, added, chunks, in_float64, of_rows

Key = tuple[str, str, str, str]
"""The kind of tensor, its name, what tells it from others of that name, and the phase."""
Fingerprints = dict[Key, Fingerprint]
LOSS_NODES = 12
"""How far back from the loss its targets are looked for."""
MOST_SCORES = 1 << 16


@dataclass
class ModelCall:
    """One call of an outermost module. It counts as training if a backward pass reaches it, and else as evaluation."""

    name: str
    layers: dict[int, str]
    is_training: bool = False
    has_drawn: bool = False
    _found: Fingerprints = field(default_factory=dict)

    def add(self, kind: str, name: str, label: str, tensor: Tensor) -> None:
        key = kind, name, f"{label} {list(tensor.shape[1:]) if tensor.ndim else 'scalar'}", ""
        self._found[key] = added(self._found.get(key), of_rows(torch.atleast_1d(tensor)))

    def add_outputs(self, output: Any) -> None:
        for label, tensor in tensors_in(output):
            self.add("output", self.name, label, tensor)
            if tensor.grad_fn:
                tensor.grad_fn.register_prehook(self._reach)
            # The forms in which logits equal log-probabilities and probabilities. A rewrite may return either.
            for _, chunk in chunks(tensor) if tensor.ndim and tensor.is_floating_point() else ():
                x = in_float64(chunk)
                if x.ndim > 1 and x.shape[-1] > 1:
                    self.add("centred", self.name, label, x - x.mean(-1, keepdim=True))
                if x[0].numel() <= MOST_SCORES:
                    self.add("sigmoid", self.name, label, x.sigmoid())

    def add_to(self, totals: Fingerprints) -> None:
        phase = "training" if self.is_training else "evaluation"
        for key, found in self._found.items():
            totals[*key[:3], phase] = added(totals.get((*key[:3], phase)), found)

    def _reach(self, _: object) -> None:
        self.is_training = True


def tensors_in(value: Any, label: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor with its place, such as "[0]" or ".logits"."""
    if isinstance(value, Tensor):
        is_plain = type(value) is Tensor or hasattr(value, "trigger_wait")  # The latter is a collective's result.
        is_dense = is_plain and value.layout == torch.strided and not value.is_nested
        if is_dense and value.numel() and not (value.is_meta or value.is_quantized):
            yield label, value
    elif isinstance(value, Mapping) or (is_dataclass(value) and hasattr(value, "__dict__")):
        for key, item in (value if isinstance(value, Mapping) else vars(value)).items():
            yield from tensors_in(item, f"{label}.{key}")
    elif isinstance(value, tuple | list):
        for k, item in enumerate(value):
            yield from tensors_in(item, f"{label}[{k}]")


def targets_of(loss: Tensor) -> list[Tensor]:
    """Return the targets of torch's own losses, each as one row. A model's inputs need not show the labels."""
    nodes: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    for node in nodes:
        if len(nodes) < LOSS_NODES:
            nodes += [parent for parent, _ in node.next_functions if parent]
    # A tensor that is saved through a hook, as by checkpointing, would be recomputed.
    saved = (node for node in nodes if getattr(getattr(node, "_raw_saved_target", None), "unpack_hook", 0) is None)
    return [target.reshape(1, -1) for _, target in tensors_in([node._saved_target for node in saved])]
