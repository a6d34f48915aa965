"""What differs between the CPU, CUDA and MPS: generators, clocks, TF32, and how a batch gets there.

The recorder of `fastexp.ab` uses this inside the user's processes, so it needs only torch and `trees`.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor

from .trees import map_every_leaf

Family = Literal["matmul", "conv", "rnn"]


def generator_states() -> dict[str, Any]:
    """Return the states of torch's global generators. That of a GPU which is not in use is None."""
    return {
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else None,
        "mps": [torch.mps.get_rng_state()] if torch.backends.mps.is_available() else None,
    }


def listed_states(states: dict[str, Any]) -> list[Tensor]:
    return [states["torch"], *(states["cuda"] or []), *(states.get("mps") or [])]


def set_generator_states(states: dict[str, Any]) -> None:
    torch.set_rng_state(states["torch"])
    if states["cuda"]:
        torch.cuda.set_rng_state_all(states["cuda"][: torch.cuda.device_count()])
    if states.get("mps"):
        torch.mps.set_rng_state(states["mps"][0])


def seed_torch(seed: int) -> None:
    """Seed the generators that are in use. `torch.manual_seed` is too slow for each step."""
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)
    if torch.backends.mps.is_available():
        torch.mps.manual_seed(seed)


class Clock:
    """Marks moments in a device's work without waiting for it.

    On CUDA a mark is an event in the queue, so a span gets the work that it queued, and the time that it left the GPU
    idle. Elsewhere it is the host's time. MPS's events can hang, and can end before they start.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self._has_events = device, device.type == "cuda"

    def mark(self) -> Any:
        if not self._has_events:
            return time.perf_counter()
        return torch.cuda.current_stream(self.device).record_event(torch.cuda.Event(enable_timing=True))

    def last_mark(self) -> Any:
        """Mark the end of all that has been queued, and wait for it."""
        if self._has_events:
            event = self.mark()
            event.synchronize()
            return event
        synchronize(self.device)
        return self.mark()

    def has_passed(self, mark: Any, *, wait: bool) -> bool:
        if self._has_events and wait:
            mark.synchronize()
        return not self._has_events or bool(mark.query())

    def seconds(self, start: Any, end: Any) -> float:
        return float(start.elapsed_time(end) / 1e3 if self._has_events else end - start)


def synchronize(device: torch.device) -> None:
    if device.type not in ("cpu", "meta"):
        torch.accelerator.synchronize(device)


def allows_tf32(family: Family) -> bool:
    """Return whether CUDA may now round such float32 operations to 10 bits, whichever of torch's settings said so."""
    if os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":
        return False
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    if not hasattr(cudnn, "conv"):  # A script under `fastexp.ab` may have a torch from before 2.9.
        return bool(cuda.matmul.allow_tf32 if family == "matmul" else cudnn.allow_tf32)
    # `allow_tf32` raises once `fp32_precision` has been set, but setting it also sets that.
    return bool((cuda.matmul if family == "matmul" else getattr(cudnn, family)).fp32_precision == "tf32")


def allow_tf32(allowed: bool) -> None:
    """Set TF32 for all operations, so that both of torch's interfaces agree, and neither raises when it is read."""
    cudnn = torch.backends.cudnn
    torch.set_float32_matmul_precision("high" if allowed else "highest")
    cudnn.allow_tf32 = allowed
    if hasattr(cudnn, "conv"):
        for family in ("conv", "rnn"):
            getattr(cudnn, family).fp32_precision = "tf32" if allowed else "ieee"


@contextmanager
def without_cudnn() -> Iterator[None]:
    """Let recurrent layers have a backward pass in evaluation mode. `cudnn.flags` would change TF32 as well."""
    was_enabled = torch.backends.cudnn.enabled
    torch._C._set_cudnn_enabled(False)  # The property refuses once torch's test utilities have been imported.
    try:
        yield
    finally:
        torch._C._set_cudnn_enabled(was_enabled)


def moved(batch: Any, device: torch.device, move_tensor: Callable[[Tensor], Tensor] | None = None) -> Any:
    """Return the batch on the device. An object with a `to` of its own, such as a PackedSequence, moves itself."""

    def moves_itself(value: Any) -> bool:
        return callable(getattr(type(value), "to", None))

    def move(value: Any) -> Any:
        if isinstance(value, Tensor):
            is_too_wide = device.type == "mps" and value.dtype == torch.float64  # Python's floats collate to that.
            tensor = value.float() if is_too_wide else value
            return move_tensor(tensor) if move_tensor else tensor.to(device)
        result = value.to(device) if moves_itself(value) else None
        return value if result is None else result

    return map_every_leaf(move, batch, is_leaf=moves_itself)
