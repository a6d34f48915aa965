"""Fixed tolerances, and the rounding error of each dtype."""

from dataclasses import dataclass

import torch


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
    """The relative error that one operation is allowed.

    Kernels for half precision add up in float32 and round once. Those for float32 round at every addition, so they get
    16 steps. Float64 gets enough for another algorithm, and far less than a detour through float32 costs.
    """
    return {torch.float64: 2.0**-32, torch.float32: 2.0**-19}.get(dtype) or torch.finfo(dtype).eps
