"""The loss of a model that computes its own."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from fastexp.support.errors import InputError


class LossFromModel(nn.Module):
    """Picks the loss out of a model's output, as transformers returns it. It is the default of `dataset=torch`."""

    head = "own_loss"

    def forward(self, output: Any) -> Tensor:
        """Return the entry or attribute `loss`, the first scalar of a tuple, or an output that is a scalar."""
        if isinstance(output, Mapping):
            candidates = [output.get("loss")]
        elif hasattr(output, "loss"):
            candidates = [output.loss]
        else:
            candidates = list(output) if isinstance(output, tuple | list) else [output]
        for loss in candidates:
            if isinstance(loss, Tensor) and loss.ndim == 0 and loss.is_floating_point():
                return loss
        found = f"the keys {', '.join(output)}" if isinstance(output, Mapping) else f"a {type(output).__name__}"
        raise InputError(
            f"No loss is set, and the model's output has no scalar loss of its own: it returned {found}. "
            "Give the model its `labels`, or set a loss, as in `loss: {_target_: torch.nn.CrossEntropyLoss}`."
        )
