"""Auxiliary duplicating permutation invariant training (Shimada et al., 2022, arXiv:2110.07124)."""

from functools import cache
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastexp.kernels.backends import BackendWithoutTriton, check_backend, choose_backend
from fastexp.kernels.operators import Operator
from fastexp.kernels.tensors import working_dtype
from fastexp.protocols import Side
from fastexp.support.errors import ArgumentError

# ADPIT by trying each of the thirteen ways to fill three tracks.

SLOTS_BY_SOURCES = {1: (0,), 2: (1, 2), 3: (3, 4, 5)}


def reference_adpit(tracks: Tensor, slots: Tensor) -> Tensor:
    """Return the loss of (frames, 3, axes, C) outputs and (frames, 6, 1 + axes, C) targets."""
    active, vectors = slots[:, :, 0], slots[:, :, :1] * slots[:, :, 1:]
    n_sources = torch.where(active[:, 1] != 0, 2, torch.where(active[:, 3] != 0, 3, 1))
    costs = [
        (tracks - vectors[:, taken]).square().mean((1, 2)).where(n_sources == n, torch.inf)
        for n, group in SLOTS_BY_SOURCES.items()
        for taken in product(group, repeat=3)
        if len(set(taken)) == n
    ]
    return torch.stack(costs).min(0).values.mean()


# ADPIT on any device. The best assignment is found from nine distances.

MAPS = (
    *((0, 0, 0),),
    *((0, 0, 1), (0, 1, 0), (0, 1, 1), (1, 0, 0), (1, 0, 1), (1, 1, 0)),
    *((0, 1, 2), (0, 2, 1), (1, 0, 2), (1, 2, 0), (2, 0, 1), (2, 1, 0)),
)
"""Which source each track takes: with one source, with two, and with three. Ties go to the first."""


def best_targets(tracks: Tensor, slots: Tensor) -> Tensor:
    maps = _maps(tracks.device)
    vectors = slots[:, :, :1] * slots[:, :, 1:]
    last_source = torch.where(slots[:, 1, 0] != 0, 1, 2 * (slots[:, 3, 0] != 0))
    last = last_source[:, None, None]
    sources = torch.where(last == 0, vectors[:, :3], torch.where(last == 1, vectors[:, 1:4], vectors[:, 3:]))
    distances = (tracks[:, :, None] - sources[:, None]).square().sum(3)  # (frames, track, source, C)
    costs = distances[:, torch.arange(3, device=maps.device), maps].sum(2)
    best = costs.masked_fill(maps.amax(1)[:, None] != last_source[:, None], torch.inf).argmin(1)
    return sources.gather(1, maps[best].mT[:, :, None].expand_as(tracks))


@cache
def _maps(device: torch.device) -> Tensor:
    """Return MAPS on `device`. Cached, since a copy to a GPU blocks the host."""
    return torch.tensor(MAPS, device=device)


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
        return reference_adpit(tracks, slots)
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
    # The best assignment is found outside autograd, which then sees only one mean squared error.
    if backend == "numba":
        from fastexp.losses import adpit_numba  # A GPU run need not load numba.

        return adpit_numba.best_targets(tracks, slots)
    return best_targets(tracks, slots)


BEST_TARGETS = Operator(
    "adpit_targets",
    "(Tensor tracks, Tensor slots, str backend) -> Tensor",
    _best_targets,
    fake=lambda tracks, slots, backend: tracks.new_empty(tracks.shape),
)
