"""Auxiliary duplicating permutation invariant training (Shimada et al., 2022, arXiv:2110.07124)."""

import torch.nn.functional as F
from torch import Tensor, nn

from fastexp.kernels.backends import BackendWithoutTriton, check_backend, choose_backend
from fastexp.kernels.operators import Operator
from fastexp.losses.adpit import in_torch, reference
from fastexp.losses.precision import working_dtype
from fastexp.protocols import Side
from fastexp.support.errors import ArgumentError


def adpit_loss(
    output: Tensor, target: Tensor, *, impl: Side = "optimized", backend: BackendWithoutTriton = "auto"
) -> Tensor:
    """Compute the ADPIT loss for sound event localization, where sources of one class may overlap.

    In each frame, each class has three output tracks and up to three sources. Every source is assigned to a track, and
    spare tracks duplicate one. The loss is the mean squared error under the best assignment. Silence has the target 0.

    Args:
        output: (B, T, 3AC) floats for T frames, A axes and C classes. The last dimension is (track, axis, class)
            flattened. The axes are x, y and z; those and the distance (DCASE 2024); or x, y and the distance (2025).
        target: (B, T, 6, 1 + A, C): six slots of activity and axes. A single source is in slot 0, two are in slots 1
            and 2, and three in slots 3 to 5. Whether slot 1, or else slot 3, is active decides. It gets no gradient.
        impl: "reference" differentiates through all 13 assignments, and "optimized" through only the best.
        backend: The optimized implementation's: "numba", "torch", or "auto" for numba on the CPU and torch elsewhere.

    Returns:
        The scalar mean over batch, frames and classes. Half precision is computed, and returned, in float32.
    """
    chosen = choose_backend(impl, backend, output.device, BackendWithoutTriton)
    if target.ndim != 5 or target.shape[2:4] not in ((6, 4), (6, 5)):
        raise ArgumentError(f"target must have shape (B, T, 6, 4, C) or (B, T, 6, 5, C), not {tuple(target.shape)}.")
    n_axes = target.shape[3] - 1
    if (
        output.shape != (expected := (*target.shape[:2], 3 * n_axes * target.shape[4]))
        or not output.is_floating_point()
    ):
        raise ArgumentError(f"output must be floats of shape {expected}, not {output.dtype} {tuple(output.shape)}.")
    tracks = output.to(working_dtype(output)).flatten(0, 1).unflatten(1, (3, n_axes, -1))
    slots = target.detach().to(tracks).flatten(0, 1)
    if impl == "reference":
        return reference.adpit(tracks, slots)
    return F.mse_loss(tracks, BEST_TARGETS(tracks.detach(), slots, chosen))


class ADPITLoss(nn.Module):
    """The ADPIT loss as a module. Its arguments are those of `adpit_loss`."""

    head = "multi_accdoa"

    def __init__(self, *, impl: Side = "optimized", backend: BackendWithoutTriton = "auto") -> None:
        super().__init__()
        check_backend(impl, backend, BackendWithoutTriton)
        self.impl = impl
        self.backend = backend
        self.backend_used: str | None = None

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        """Return the scalar loss of a (B, T, 3AC) output and a (B, T, 6, 1 + A, C) target."""
        self.backend_used = choose_backend(self.impl, self.backend, output.device, BackendWithoutTriton)
        return adpit_loss(output, target, impl=self.impl, backend=self.backend)


def _best_targets(tracks: Tensor, slots: Tensor, backend: str) -> Tensor:
    """The best assignment is found outside autograd, which then sees only one mean squared error."""
    if backend == "numba":
        from fastexp.losses.adpit import in_numba  # A GPU run need not load numba.

        return in_numba.best_targets(tracks, slots)
    return in_torch.best_targets(tracks, slots)


BEST_TARGETS = Operator(
    "adpit_targets",
    "(Tensor tracks, Tensor slots, str backend) -> Tensor",
    _best_targets,
    fake=lambda tracks, slots, backend: tracks.new_empty(tracks.shape),
)
