"""Where, and in what precision, torch computes."""

import os
from dataclasses import dataclass
from typing import Any

import torch

from fastexp.config.schema import TrainerConfig
from fastexp.support.errors import InputError
from fastexp.support.terminal import log
from fastexp.support.trees import map_leaves


@dataclass(frozen=True)
class Device:
    where: torch.device
    precision: str = "float32"

    @classmethod
    def set_up(cls, trainer: TrainerConfig) -> "Device":
        """Also applies the settings that hold for the whole process."""
        if trainer.threads:
            torch.set_num_threads(trainer.threads)
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS repeats itself only with this.
        torch.use_deterministic_algorithms(trainer.deterministic, warn_only=True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        device = cls.named(trainer.device, trainer.precision)
        if device.precision == "bfloat16" and device.where.type == "cpu" and not _cpu_has_bfloat16():
            log.warning("This CPU has no bfloat16 instructions, so that precision is many times slower than float32.")
        return device

    @classmethod
    def named(cls, name: str, precision: str = "float32") -> "Device":
        n_gpus = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
        where = torch.device(("cuda" if n_gpus else "cpu") if name == "auto" else name)
        if where.type == "cuda":
            if (where.index or 0) >= n_gpus:
                raise InputError(f"The device is {name}, but torch sees {n_gpus} GPU(s). Use auto or cpu.")
            torch.cuda.set_device(where.index or 0)
        return cls(where, precision)

    @property
    def name(self) -> str:
        return torch.cuda.get_device_name(self.where) if self.where.type == "cuda" else "cpu"

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.where.type, torch.bfloat16, enabled=self.precision == "bfloat16")

    def move(self, batch: Any) -> Any:
        if self.where.type == "cpu":
            return batch
        return map_leaves(torch.Tensor, lambda tensor: tensor.to(self.where), batch)

    def synchronize(self) -> None:
        if self.where.type == "cuda":
            torch.cuda.synchronize(self.where)


def _cpu_has_bfloat16() -> bool:
    return bool(torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported())
