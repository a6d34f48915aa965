"""Is the fast implementation the same as the reference, how much faster is it, and how much memory does it save?"""

from typing import TYPE_CHECKING

from fastexp.support.errors import InputError
from fastexp.support.lazy import lazy_exports
from fastexp.support.pair import pair

if TYPE_CHECKING:
    from fastexp.engine.checking.checks import replay
    from fastexp.parity.distribution.check import check_distribution
    from fastexp.parity.optimizers import check_optimizers
    from fastexp.parity.pair import check_pair
    from fastexp.parity.result import PairResult
    from fastexp.parity.running.calls import Call
    from fastexp.parity.scaling import check_scaling

__all__ = [
    "Call",
    "InputError",
    "PairResult",
    "check_distribution",
    "check_optimizers",
    "check_pair",
    "check_scaling",
    "pair",
    "replay",
]

__getattr__ = lazy_exports(
    __name__,
    {
        "Call": ".parity.running.calls",
        "PairResult": ".parity.result",
        "check_distribution": ".parity.distribution.check",
        "check_optimizers": ".parity.optimizers",
        "check_pair": ".parity.pair",
        "check_scaling": ".parity.scaling",
        "replay": ".engine.checking.checks",
    },
)
