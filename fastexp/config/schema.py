"""Every key outside the components, with its default and its range. docs/configuration.md explains them."""

from dataclasses import dataclass, field
from typing import Any

from omegaconf import MISSING

from fastexp.support.config_keys import COMPILE_KEY, COMPONENTS, MACHINE_KEYS
from fastexp.support.errors import InputError, check_choice, check_range
from fastexp.support.machine import check_device

IMPLS = ("reference", "optimized", "checked")


@dataclass
class TrainerConfig:
    max_steps: int | None = None
    max_epochs: int | None = None
    default_epochs: int = 1
    default_batch_size: int = 128
    clip_norm: float | None = None
    validate_every: int | None = None
    checkpoint_every: int | None = None
    checkpoint_minutes: float | None = 10.0
    average_best: int = 1
    patience: int | None = None
    device: str = "auto"
    precision: str = "float32"
    tf32: bool = False
    compile: bool | str = False
    threads: int | None = None
    workers: int = 0
    ranks: int = 1
    accumulate: int = 1
    deterministic: bool = True
    isolate: bool = True
    tensorboard: bool = False
    profile_steps: int | None = None

    @property
    def epoch_limit(self) -> int | None:
        return self.default_epochs if self.max_steps is None and self.max_epochs is None else self.max_epochs

    def check(self) -> None:
        counts = ("max_steps", "max_epochs", "default_epochs", "default_batch_size", "validate_every")
        for key in (*counts, "checkpoint_every", "average_best", "patience", "accumulate", "profile_steps"):
            check_range(f"trainer.{key}", getattr(self, key), at_least=1)
        check_range("trainer.clip_norm", self.clip_norm, above=0)
        check_range("trainer.threads", self.threads, at_least=1, at_most=1024)
        check_range("trainer.workers", self.workers, at_least=0, at_most=1024)
        check_choice("trainer.precision", self.precision, ("float32", "bfloat16", "float16"))
        if self.compile not in (False, True, "checked"):
            raise InputError(f"trainer.compile must be true, false or checked, not {self.compile!r}.")
        check_device("trainer.device", self.device)
        check_range("trainer.checkpoint_minutes", self.checkpoint_minutes, above=0)
        check_range("trainer.ranks", self.ranks, at_least=1, at_most=4096)
        if self.ranks > 1 and ":" in self.device:
            raise InputError("With trainer.ranks above 1, choose the GPUs by CUDA_VISIBLE_DEVICES, not trainer.device.")


@dataclass
class ScheduleConfig:
    warmup_steps: int = 0
    decay: str = "none"
    decay_fraction: float = 1.0
    final_factor: float = 0.0

    def check(self) -> None:
        check_range("schedule.warmup_steps", self.warmup_steps, at_least=0)
        check_choice("schedule.decay", self.decay, ("none", "linear", "cosine", "inverse_sqrt"))
        check_range("schedule.decay_fraction", self.decay_fraction, above=0, at_most=1)
        check_range("schedule.final_factor", self.final_factor, at_least=0, at_most=1)


@dataclass
class CheckConfig:
    every: int = 1
    rtol: float | None = None
    atol: float | None = None
    settles: str | None = None
    until: int | None = None
    against: str | None = None

    def check(self) -> None:
        check_range("check.every", self.every, at_least=1)
        check_range("check.rtol", self.rtol, at_least=0)
        check_range("check.atol", self.atol, at_least=0)
        check_range("check.until", self.until, at_least=1)
        if self.until is not None and self.settles is None:
            raise InputError("check.until is for a job that settles another, named by check.settles.")


@dataclass
class CompareConfig:
    over: str | None = None
    settle: bool = True
    race: bool = True
    budget_s: float = 300.0
    trust_data: bool = False

    def check(self) -> None:
        others = ("impl", COMPILE_KEY, *MACHINE_KEYS)
        if self.over is not None and self.over not in others and self.over.partition(".")[0] not in COMPONENTS:
            raise InputError(
                f"compare.over must be a key of a component ({', '.join(COMPONENTS)}), or one of {', '.join(others)}; "
                f"not {self.over}. Without compare.over, a sweep over any key ranks its runs."
            )
        check_range("compare.budget_s", self.budget_s, at_least=0)


@dataclass
class Config:
    seed: int = 0
    impl: str = "optimized"
    cache_dir: str | None = None
    export: str | None = None
    init_from: str | None = None
    overwrite: bool = False
    # Components are plain YAML, so that users can bring their own. They are checked against their constructors.
    dataset: Any = MISSING
    task: Any = MISSING
    model: Any = None
    sampler: Any = MISSING
    loss: Any = MISSING
    optimizer: Any = MISSING
    logger: Any = None
    schedule: ScheduleConfig = field(default_factory=ScheduleConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    check: CheckConfig = field(default_factory=CheckConfig)
    compare: CompareConfig = field(default_factory=CompareConfig)
