"""Every key outside the components, with its default and its checks. docs/configuration.md explains them."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields, is_dataclass
from typing import Any, cast

from omegaconf import MISSING, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from fastexp.support.config_keys import (
    COMPONENTS,
    FOLLOWS_IMPL,
    MACHINE_KEYS,
    SWITCHES,
    escaped,
    find_pairs,
    flatten,
    has_key,
)
from fastexp.support.errors import InputError, check_choice, check_range, suggest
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
    mirror: str | None = None
    average_best: int = 1
    patience: int | None = None
    ema: float | None = None
    save_frozen: bool = False
    eval_batches: int | None = None
    overfit_batches: int | None = None
    device: str = "auto"
    precision: str = "float32"
    tf32: bool = False
    compile: bool | str = False
    threads: int | None = None
    workers: int = 0
    ranks: int = 1
    shard: bool | str = False
    shard_blocks: list[str] | None = None
    accumulate: int = 1
    deterministic: bool = True
    isolate: bool = True
    profile_steps: int | None = None

    @property
    def epoch_limit(self) -> int | None:
        return self.default_epochs if self.max_steps is None and self.max_epochs is None else self.max_epochs

    def check(self) -> None:
        counts = (
            "max_steps",
            "max_epochs",
            "default_epochs",
            "default_batch_size",
            "validate_every",
            "checkpoint_every",
        )
        for key in (
            *counts,
            "average_best",
            "patience",
            "accumulate",
            "profile_steps",
            "eval_batches",
            "overfit_batches",
        ):
            check_range(f"trainer.{key}", getattr(self, key), at_least=1)
        check_range("trainer.ema", self.ema, above=0, below=1)
        check_range("trainer.clip_norm", self.clip_norm, above=0)
        check_range("trainer.threads", self.threads, at_least=1, at_most=1024)
        check_range("trainer.workers", self.workers, at_least=0, at_most=1024)
        check_choice("trainer.precision", self.precision, ("float32", "bfloat16", "float16"))
        for key in ("compile", "shard"):
            if getattr(self, key) not in (False, True, "checked"):
                raise InputError(f"trainer.{key} must be true, false or checked, not {getattr(self, key)!r}.")
        if self.shard and self.compile:
            raise InputError(
                "trainer.shard cannot be combined with trainer.compile, whose graph would not see the shards."
            )
        if self.shard and self.device == "mps":
            raise InputError("trainer.shard needs the CPU or NVIDIA GPUs, not trainer.device=mps.")
        check_device("trainer.device", self.device)
        check_range("trainer.checkpoint_minutes", self.checkpoint_minutes, above=0)
        check_range("trainer.ranks", self.ranks, at_least=1, at_most=4096)
        if self.ranks > 1 and self.device == "mps":
            raise InputError("trainer.device=mps is one GPU, so trainer.ranks must be 1.")
        if self.ranks > 1 and ":" in self.device:
            raise InputError("With trainer.ranks above 1, choose the GPUs by CUDA_VISIBLE_DEVICES, not trainer.device.")


@dataclass
class ScheduleConfig:
    warmup_steps: int = 0
    decay: str = "none"
    decay_fraction: float = 1.0
    final_factor: float = 0.0
    interval: str = "step"

    @classmethod
    def split(cls, node: Any) -> tuple["ScheduleConfig", dict[str, Any] | None]:
        """Return the built-in keys of `schedule`, and the scheduler that the others describe, if any."""
        if not isinstance(node, Mapping):
            raise InputError(f"schedule must have keys, as in schedule.decay=cosine, but it is {node!r}.")
        own = [field.name for field in fields(cls)]
        scheduler = {key: value for key, value in node.items() if key not in own}
        given = {key: value for key, value in node.items() if key in own}
        try:
            config = cast(ScheduleConfig, OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(cls), given)))
        except OmegaConfBaseException as error:
            raise InputError(f"schedule.{describe_omegaconf_error(error)}") from error
        config.check()
        if scheduler.get("_target_") is None:
            if scheduler.keys() - {"_target_"}:
                raise unknown_key(f"schedule.{min(scheduler.keys() - {'_target_'})}", own)
            return config, None
        if config != cls(warmup_steps=config.warmup_steps, interval=config.interval):
            raise InputError(
                "schedule._target_ takes the place of the built-in decay. Set schedule.decay=none, "
                "schedule.decay_fraction=1 and schedule.final_factor=0."
            )
        return config, scheduler

    def check(self) -> None:
        check_choice("schedule.interval", self.interval, ("step", "epoch"))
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
        others = ("impl", *SWITCHES.values(), *MACHINE_KEYS)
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
    cache_gb: float = 16.0
    cluster: str | None = None
    export: str | None = None
    publish: str | None = None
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
    schedule: Any = field(default_factory=lambda: {"_target_": None, **asdict(ScheduleConfig())})
    param_groups: Any = field(default_factory=dict)
    callbacks: Any = field(default_factory=dict)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    check: CheckConfig = field(default_factory=CheckConfig)
    compare: CompareConfig = field(default_factory=CompareConfig)


# The start-up checks that need no component imported, and so no torch.


def parse_config(tree: Mapping[str, Any]) -> Config:
    """Check a resolved config and give it types. Hydra lets any key through that is written with a `+`."""
    _check_keys(tree, Config(), "")
    sections = {key: value for key, value in tree.items() if key not in COMPONENTS}
    try:
        typed = OmegaConf.merge(OmegaConf.structured(Config), escaped(sections), dict.fromkeys(COMPONENTS))
        config = cast(Config, OmegaConf.to_object(typed))
    except OmegaConfBaseException as error:
        raise InputError(describe_omegaconf_error(error)) from error

    check_range("seed", config.seed, at_least=0, below=2**63)
    check_choice("impl", config.impl, IMPLS)
    check_range("cache_gb", config.cache_gb, above=0)
    for section in (config.trainer, config.check, config.compare):
        section.check()
    config.schedule = tree["schedule"]
    ScheduleConfig.split(config.schedule)
    config.param_groups = _named_entries(tree, "param_groups", "match", "{head: {match: 'head.*', lr: 0.01}}")
    config.callbacks = _named_entries(tree, "callbacks", "_target_", "{plot: {_target_: my.Plot}}")
    for group in COMPONENTS:
        node = tree.get(group)
        if node is None:
            raise InputError(
                f"No {group} is set. Give it a class in your YAML file: `{group}: {{_target_: my.Class}}`."
            )
        if not isinstance(node, dict) or not isinstance(node.get("_target_"), str):
            raise InputError(
                f"{group} must be a YAML file with a _target_, not {node!r}. "
                f"A saved run.yaml has no groups to choose from: change its keys, as in {group}.KEY=VALUE."
            )
        setattr(config, group, node)
    for part, impl in find_pairs(tree).items():
        check_choice(f"{part}.impl", impl, IMPLS)
    if isinstance(lr := config.optimizer.get("lr"), int | float):
        check_range("optimizer.lr", lr, at_least=0)
    elif lr is None:  # It stands for the optimizer's own default.
        config.optimizer = {key: value for key, value in config.optimizer.items() if key != "lr"}
    if config.logger is not None and not (isinstance(config.logger, dict) and "_target_" in config.logger):
        raise InputError(
            f"logger must be a YAML file with a _target_, as in logger=tensorboard, not {config.logger!r}."
        )
    return config


def _named_entries(tree: Mapping[str, Any], key: str, needed: str, example: str) -> dict[str, Any]:
    """Return a section's entries, without those that are set to null."""

    def is_whole(entry: Any) -> bool:
        value = entry.get(needed) if isinstance(entry, Mapping) else None
        return all(
            isinstance(text, str) for text in (value if isinstance(value, list) and key != "callbacks" else [value])
        )

    section = tree[key] or {}
    if not isinstance(section, Mapping) or not all(entry is None or is_whole(entry) for entry in section.values()):
        raise InputError(
            f"{key} must give each entry a name and a {needed}, as in `{key}: {example}`; not {section!r}."
        )
    return {name: entry for name, entry in section.items() if entry is not None}


def check_something_is_checked(tree: Mapping[str, Any]) -> None:
    pairs = find_pairs(tree)
    if tree["check"]["against"] and str(tree["compare"]["over"]).partition(".")[0] not in COMPONENTS:
        raise InputError("check.against needs compare.over, set to the key of a component in which that run differs.")
    switches = tree["trainer"]["compile"], tree["trainer"]["shard"]
    is_checked = "checked" in (*pairs.values(), *switches) or tree["check"]["against"]
    if not is_checked and (tree["impl"] == "checked" or tree["check"]["settles"]):
        reason = f"each pair has another impl ({', '.join(pairs)})" if pairs else "no part of this run is a pair"
        raise InputError(f"impl=checked has nothing to check: {reason}.")


def check_something_is_varied(saved: Mapping[str, Any], swept_keys: Collection[str]) -> None:
    """Refuse a sweep's job whose verdict would be on an implementation that never ran."""
    pairs, over = find_pairs(saved), saved["compare"]["over"]
    if "impl" in swept_keys and FOLLOWS_IMPL not in pairs.values():
        reason = f"each pair has an impl of its own ({', '.join(pairs)})" if pairs else "no part of this run is a pair"
        raise InputError(
            f"Sweeping impl would vary nothing: {reason}. Write `impl: ${{impl}}` in the YAML of the part to compare."
        )
    if over and not has_key(saved, over):
        raise InputError(f"compare.over: the config has no {over}.{suggest(over, flatten(saved))}")


def unknown_key(key: str, known: Iterable[str]) -> InputError:
    parent, dot, name = key.rpartition(".")
    names = [other for other in known if not other.startswith("_") and other != "hydra"]
    hint = suggest(name, names, prefix=parent + dot)
    return InputError(f"Unknown key {key}.{hint} {parent or 'The top level'} has: {', '.join(names) or 'no keys'}.")


def not_a_pair(part: str, pairs: Iterable[str]) -> InputError:
    others = ", ".join(pair for pair in pairs if pair != part) or "none"
    return InputError(f"{part}.impl cannot be set: this {part} has one implementation. The run's pairs are: {others}.")


def describe_omegaconf_error(error: OmegaConfBaseException) -> str:
    problem = str(error).splitlines()[0].rstrip(".")
    return f"{error.full_key}: {problem}." if error.full_key else f"{problem}."


def _check_keys(node: Mapping[str, Any], defaults: Any, prefix: str) -> None:
    known = [field.name for field in fields(defaults)]
    if removed := [key for key in known if key not in node and key not in COMPONENTS]:
        raise InputError(f"{prefix}{removed[0]} cannot be removed. Give it a value instead.")
    for key, value in node.items():
        if key not in known:
            raise unknown_key(f"{prefix}{key}", known)
        if is_dataclass(section := getattr(defaults, key)) and isinstance(value, Mapping):
            _check_keys(value, section, f"{prefix}{key}.")
