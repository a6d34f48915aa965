"""`trainer.compile`."""

import torch
from torch import nn


def compile_model(model: nn.Module) -> None:
    """Compile `forward` in place, so that the model keeps its names, and its hooks stay outside the graph."""
    for part in model.modules():
        if isinstance(part, nn.Embedding | nn.EmbeddingBag) and part.sparse:  # Inductor has no sparse gradients.
            vars(part)["forward"] = torch.compiler.disable(part.forward)
    # With Inductor's own generator, dropout would draw other masks than in eager mode, and nothing could be compared.
    vars(model)["forward"] = torch.compile(model.forward, options={"fallback_random": True})
