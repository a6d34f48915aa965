"""Auxiliary duplicating permutation invariant training (Shimada et al., 2022, arXiv:2110.07124).

In each frame, each class has three output tracks and up to three sources. Every source must be taken by a track, and
spare tracks repeat one. The loss is the mean squared error under the best such map. No source counts as one at zero.
"""

from torch import Tensor, nn

from fastexp.kernels.backends import BackendWithoutTriton, check_backend, choose_backend
from fastexp.losses.adpit import in_torch, reference
from fastexp.losses.precision import working_dtype
from fastexp.protocols import Side
from fastexp.support.errors import ArgumentError
from fastexp.support.errors import check_choice as check_choice


def adpit_loss(
    output: Tensor, target: Tensor, *, impl: Side = "optimized", backend: BackendWithoutTriton = "auto"
) -> Tensor:
    """The mean over batch, frames and classes. Half precision is scored, and returned, in float32.

    Args:
        output: (B, T, 9C), which is (track, axis, class) flattened.
        target: (B, T, 6, 4, C). Slot 0 holds a lone source, slots 1 and 2 a pair, and 3 to 5 three, each as
            (active, x, y, z). It gets no gradient.
        backend: Of the optimized form. "auto" is numba on the CPU and torch elsewhere.
    """
    chosen = choose_backend(impl, backend, output.device, BackendWithoutTriton)
    if target.ndim != 5 or target.shape[2:4] != (6, 4):
        raise ArgumentError(f"target must have shape (B, T, 6, 4, C), not {tuple(target.shape)}.")
    if output.shape != (expected := (*target.shape[:2], 9 * target.shape[4])) or not output.is_floating_point():
        raise ArgumentError(f"output must be floats of shape {expected}, not {output.dtype} {tuple(output.shape)}.")
    tracks = output.to(working_dtype(output)).flatten(0, 1).unflatten(1, (3, 3, -1))
    slots = target.detach().to(tracks).flatten(0, 1)
    if impl == "reference":
        return reference.adpit(tracks, slots)
    if chosen == "numba":
        from fastexp.losses.adpit import in_numba  # A GPU run need not load numba.

        return in_numba.adpit(tracks, slots)
    return in_torch.adpit(tracks, slots)


class ADPITLoss(nn.Module):
    """`adpit_loss` as a module."""

    head = "multi_accdoa"

    def __init__(self, *, impl: Side = "optimized", backend: BackendWithoutTriton = "auto") -> None:
        super().__init__()
        check_backend(impl, backend, BackendWithoutTriton)
        self.impl = impl
        self.backend = backend
        self.backend_used: str | None = None

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        self.backend_used = choose_backend(self.impl, self.backend, output.device, BackendWithoutTriton)
        return adpit_loss(output, target, impl=self.impl, backend=self.backend)
