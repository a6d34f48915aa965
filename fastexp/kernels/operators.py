"""Registering a kernel as a torch operator, which `torch.compile` calls and does not trace."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

LIBRARY = torch.library.Library("fastexp", "FRAGMENT")


class Operator:
    """fastexp::NAME. Eager calls skip the dispatcher, whose way back into Python takes as long as a small loss.

    Unlike `torch.library.custom_op`, this does not import the compiler.

    Args:
        fake: Returns empty tensors of the shapes and dtypes that `run` would return.
        keep: An autograd function's `setup_context`. Only the first result has a gradient.
        differentiate: Takes the context and that gradient, and returns those of the first few arguments.
        waits_for_host: If true, the compiler leaves it out of CUDA graphs. torch 2.6 lacks that tag.
    """

    def __init__(
        self,
        name: str,
        schema: str,
        run: Callable[..., Any],
        fake: Callable[..., Any],
        keep: Callable[..., None] | None = None,
        differentiate: Callable[..., Any] | None = None,
        *,
        waits_for_host: bool = False,
    ) -> None:
        self._run, self._keep, self._differentiate = run, keep, differentiate
        tags = [torch.Tag.pt2_compliant_tag]
        if waits_for_host and hasattr(torch.Tag, "cudagraph_unsafe"):
            tags.append(torch.Tag.cudagraph_unsafe)
        LIBRARY.define(name + schema, tags=tags)
        LIBRARY.impl(name, run, "CompositeExplicitAutograd")
        self.registered = getattr(torch.ops.fastexp, name).default
        torch.library.register_fake(self.registered, fake, lib=LIBRARY)
        torch.library.register_autograd(self.registered, self._backward, setup_context=self._set_up, lib=LIBRARY)
        methods = {"forward": staticmethod(self._forward), "backward": staticmethod(self._backward)}
        self._function: Any = type(name, (torch.autograd.Function,), methods)

    def __call__(self, *arguments: Any) -> Any:
        if torch.compiler.is_compiling() or type(arguments[0]) not in (Tensor, nn.Parameter):
            return self.registered(*arguments)
        return self._function.apply(*arguments) if torch.is_grad_enabled() else self._run(*arguments)

    def _forward(self, ctx: Any, *inputs: Any) -> Any:
        self._set_up(ctx, inputs, output := self._run(*inputs))
        return output

    def _set_up(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        if self._keep:
            self._keep(ctx, inputs, output)
            ctx.mark_non_differentiable(*output[1:] if isinstance(output, tuple) else ())
            ctx.set_materialize_grads(False)

    def _backward(self, ctx: Any, upstream: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
        if self._differentiate is None:
            raise RuntimeError('An optimized implementation cannot be differentiated twice. Use impl="reference".')
        gradients = () if upstream is None else self._differentiate(ctx, upstream)
        return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))
