"""Registering a kernel as a torch operator, which `torch.compile` calls and does not trace."""

from collections.abc import Callable
from typing import Any

import torch

LIBRARY = torch.library.Library("fastexp", "FRAGMENT")


def define(
    name: str,
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    keep: Callable[..., None] | None = None,
    differentiate: Callable[..., Any] | None = None,
    *,
    waits_for_host: bool = False,
) -> Any:
    """Return the new operator fastexp::NAME. Unlike `torch.library.custom_op`, this does not import the compiler.

    Args:
        fake: Returns empty tensors of the shapes and dtypes that `run` would return.
        keep: An autograd function's `setup_context`. Only the first result has a gradient.
        differentiate: Takes the context and that gradient, and returns those of the first few arguments.
        waits_for_host: If true, the compiler leaves it out of CUDA graphs. torch 2.6 lacks that tag.
    """

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        if keep:
            keep(ctx, inputs, output)
            ctx.mark_non_differentiable(*output[1:] if isinstance(output, tuple) else ())
            ctx.set_materialize_grads(False)

    def backward(ctx: Any, upstream: torch.Tensor | None, *_: Any) -> tuple[torch.Tensor | None, ...]:
        if differentiate is None:
            raise RuntimeError('An optimized implementation cannot be differentiated twice. Use impl="reference".')
        gradients = () if upstream is None else differentiate(ctx, upstream)
        return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))

    tags = [torch.Tag.pt2_compliant_tag]
    if waits_for_host and hasattr(torch.Tag, "cudagraph_unsafe"):
        tags.append(torch.Tag.cudagraph_unsafe)
    LIBRARY.define(name + schema, tags=tags)
    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fastexp::{name}", fake, lib=LIBRARY)
    torch.library.register_autograd(f"fastexp::{name}", backward, setup_context=setup_context, lib=LIBRARY)
    return getattr(torch.ops.fastexp, name).default
