"""Where, in what precision and with which compiler torch computes."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fastexp.config.schema import TrainerConfig
from fastexp.support.devices import allow_tf32, allows_tf32, moved
from fastexp.support.errors import InputError
from fastexp.support.memory import MIB
from fastexp.support.terminal import log


@dataclass(frozen=True)
class Device:
    where: torch.device
    precision: str = "float32"

    @classmethod
    def set_up(cls, trainer: TrainerConfig, local_rank: int = 0) -> "Device":
        """Choose this rank's device, and apply the settings that hold for the whole process."""
        if trainer.threads:
            torch.set_num_threads(trainer.threads)
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS repeats itself only with this.
        device = cls.named(_own_device(trainer, local_rank), trainer.precision, tf32=trainer.tf32)
        torch.use_deterministic_algorithms(trainer.deterministic, warn_only=True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        if device.is_cuda:
            torch.cuda.reset_peak_memory_stats(device.where)
            # With `warn_only`, the backward passes of these attention kernels would not repeat.
            for kind in ("flash", "mem_efficient", "cudnn"):
                getattr(torch.backends.cuda, f"enable_{kind}_sdp")(not trainer.deterministic)
        elif device.is_cpu and device.precision != "float32" and not _cpu_has(device.precision):
            log.warning(f"This CPU has no {device.precision} instructions, so that is many times slower than float32.")
        return device

    @classmethod
    def named(cls, name: str, precision: str = "float32", *, tf32: bool = False) -> "Device":
        n_gpus = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
        where = torch.device(("cuda" if n_gpus else "cpu") if name == "auto" else name)
        if where.type == "cuda":
            if (where.index or 0) >= n_gpus:
                raise InputError(f"The device is {name}, but torch sees {n_gpus} GPU(s). Use auto or cpu.")
            torch.cuda.set_device(where.index or 0)
            # By itself torch allows it for convolutions only, so two backends of one layer would round differently.
            allow_tf32(tf32)
        if where.type == "mps" and not torch.backends.mps.is_available():
            raise InputError("The device is mps, but torch sees no Apple GPU. Use auto or cpu.")
        return cls(where, precision)

    @property
    def is_cpu(self) -> bool:
        return self.where.type == "cpu"

    @property
    def is_cuda(self) -> bool:
        return self.where.type == "cuda"

    @property
    def name(self) -> str:
        return torch.cuda.get_device_name(self.where) if self.is_cuda else self.where.type

    @property
    def numerics(self) -> dict[str, Any]:
        """The settings that decide rounding, as they are in force."""
        return {
            "precision": self.precision,
            "tf32": self.is_cuda and allows_tf32("matmul"),
            "deterministic": torch.are_deterministic_algorithms_enabled(),
        }

    @property
    def peak_memory_mb(self) -> float | None:
        """The most that tensors have taken on a GPU."""
        return torch.cuda.max_memory_allocated(self.where) / MIB if self.is_cuda else None

    def autocast(self) -> AbstractContextManager[object]:
        is_half = self.precision != "float32"
        return torch.autocast(self.where.type, getattr(torch, self.precision)) if is_half else nullcontext()

    def move(self, batch: Any) -> Any:
        return batch if self.is_cpu else moved(batch, self.where)


def read_scalars(values: Sequence[torch.Tensor | float]) -> list[float]:
    """Read them all at once, so that the host waits for a GPU only once."""
    values = [value.detach() if isinstance(value, torch.Tensor) else value for value in values]
    queued = {k: value for k, value in enumerate(values) if isinstance(value, torch.Tensor) and not value.is_cpu}
    read = torch.stack([value.float().reshape(()) for value in queued.values()]).tolist() if queued else []
    return list(map(float, (dict(enumerate(values)) | dict(zip(queued, read, strict=True))).values()))


@contextmanager
def explaining_lack_of_memory(less_memory: str) -> Iterator[None]:
    # `less_memory` says which settings help.
    try:
        yield
    except torch.OutOfMemoryError as error:
        asked = re.search(r"Tried to allocate ([\d.]+ \w+)", str(error))
        free, total = torch.cuda.mem_get_info() if torch.cuda.is_initialized() else (0, 0)
        raise InputError(
            f"The GPU ran out of memory{f' when asked for {asked[1]} more' if asked else ''}. This job holds "
            f"{torch.cuda.memory_reserved() / MIB:,.0f} MiB, and {free / MIB:,.0f} of {total / MIB:,.0f} are free. "
            f"{less_memory}"
        ) from error


def _own_device(trainer: TrainerConfig, local_rank: int) -> str:
    # Each rank takes a GPU of its own.
    if trainer.ranks == 1 or trainer.device == "cpu" or (trainer.device == "auto" and not torch.cuda.is_available()):
        return trainer.device
    if local_rank >= (n_gpus := torch.cuda.device_count()):
        raise InputError(
            f"Each rank needs a GPU, but torch sees {n_gpus}. Lower trainer.ranks, or set trainer.device=cpu."
        )
    return f"cuda:{local_rank}"


def _cpu_has(precision: str) -> bool:
    feature = f"_is_mkldnn_{'bf16' if precision == 'bfloat16' else 'fp16'}_supported"
    return bool(torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, feature)())


def compile_model(model: nn.Module) -> None:
    """Compile `forward` in place, so that the model keeps its names, and its hooks stay outside the graph."""
    for part in model.modules():
        if isinstance(part, nn.Embedding | nn.EmbeddingBag) and part.sparse:  # Inductor has no sparse gradients.
            vars(part)["forward"] = torch.compiler.disable(part.forward)
    # With Inductor's own generator, dropout would draw other masks than in eager mode, and nothing could be compared.
    vars(model)["forward"] = torch.compile(model.forward, options={"fallback_random": True})
