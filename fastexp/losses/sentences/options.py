"""The options of the sequence losses. Each is declared once, as a keyword of the loss function."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar, get_args

from torch import nn

from fastexp.losses.sentences.labels import Reduction
from fastexp.protocols import Side
from fastexp.support.errors import check_choice, check_range

Init = TypeVar("Init", bound=Callable[..., None])
Fused = bool | Literal["auto"]
BATCH_KEYWORDS = ("observed", "projection")
"""Keywords that change with each batch, and so belong to `forward` and not to the constructor."""


def check_options(
    *,
    label_smoothing: float,
    reduction: str,
    impl: str = "optimized",
    delta: float | None = None,
    truncation: float | None = None,
    **others: Any,
) -> None:
    check_range("label_smoothing", label_smoothing, at_least=0, below=1)
    check_choice("reduction", reduction, get_args(Reduction))
    check_choice("impl", impl, get_args(Side))
    check_range("delta", delta, above=0)
    check_range("truncation", truncation, at_least=0, below=1)


def takes_options_of(function: Callable[..., Any]) -> Callable[[Init], Init]:
    """List the options of `function` in place of `**options` in a constructor's signature, so configs are checked."""

    def decorate(init: Init) -> Init:
        this, *own, _ = inspect.signature(init).parameters.values()
        theirs = inspect.signature(function).parameters
        keywords = {name: theirs[name] for name in _defaults(function)} | {keyword.name: keyword for keyword in own}
        vars(init)["__signature__"] = inspect.Signature([this, *keywords.values()], return_annotation=None)
        return init

    return decorate


class LossModule(nn.Module):
    """A module that keeps the options of a loss function as attributes."""

    def __init__(self, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
        super().__init__()
        if unknown := options.keys() - _defaults(function).keys():
            raise TypeError(f"{type(self).__name__} got an unexpected keyword argument {min(unknown)!r}")
        for name, default in _defaults(function).items():
            setattr(self, name, options.get(name, default))
        check_options(**self._options_for(function))

    def _options_for(self, function: Callable[..., Any]) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _defaults(function)}


def _defaults(function: Callable[..., Any]) -> dict[str, Any]:
    return {name: value for name, value in (function.__kwdefaults__ or {}).items() if name not in BATCH_KEYWORDS}
