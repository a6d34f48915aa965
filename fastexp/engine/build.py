"""Building a run's components, refusing those that do not fit together, and loading the weights of `init_from`."""

import sys
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn, optim
from torch.optim import Optimizer

from fastexp.config.component import Component
from fastexp.config.options import built_in_options
from fastexp.config.schema import IMPLS, Config, ScheduleConfig, TrainerConfig
from fastexp.engine import checkpoints
from fastexp.engine.callbacks import check_callbacks
from fastexp.engine.capacity import check_fits, fit_whole
from fastexp.engine.data import Position, Purpose, global_batches, read_by_index, seed_generators
from fastexp.engine.device import Device, compile_model
from fastexp.engine.distributed import Ranks
from fastexp.engine.frozen import with_frozen
from fastexp.engine.schedule import check_groups, grouped
from fastexp.engine.sharding import Sharding, allocate_tables, load_weights, table_collections
from fastexp.parity.sides import CallableModule
from fastexp.protocols import (
    SPLIT_FACTS,
    Dataset,
    DatasetMembers,
    LossMembers,
    ModelMembers,
    Prepared,
    Sampler,
    Side,
    Split,
    Stream,
    Task,
    TaskMembers,
)
from fastexp.runs.mirror import local_checkpoint
from fastexp.support.config_keys import COMPONENTS, find_pairs
from fastexp.support.errors import InputError, listing
from fastexp.support.terminal import log
from fastexp.support.trees import map_leaves

if TYPE_CHECKING:

    class TaskModule(nn.Module, Task): ...

else:
    TaskModule = nn.Module

EXAMINED_BATCHES = 4


@dataclass(frozen=True)
class Parts:
    components: dict[str, Component]
    """How each part was built, so that it can be built again."""
    dataset: Dataset
    prepared: Prepared
    train: Split
    head: str
    sampler: Sampler
    task: TaskModule
    optimizers: list[Optimizer]
    total_steps: int
    sharding: Sharding | None = None


def check_parts(config: Config) -> str:
    """Refuse all that can be refused before the data is touched, and return the head that the loss needs."""
    components = {group: Component(group, getattr(config, group)) for group in COMPONENTS}
    pairs = list(find_pairs(vars(config)))
    for component in components.values():
        component.check(pairs)
    _check_impl_reaches_pairs(config, components)
    if config.logger:
        Component("logger", config.logger).check(pairs)
    check_callbacks(config.callbacks)
    scheduler = ScheduleConfig.split(config.schedule)[1]
    if scheduler:
        Component("schedule", scheduler).check(pairs)
    if components["task"].is_checked:
        raise InputError("task.impl cannot be checked. Make a pair of the task's model or its loss instead.")

    _check_accumulation(components["task"].target, config)

    heads = components["task"].target.heads  # type: ignore[attr-defined]
    offered = DatasetMembers(components["dataset"].target).split_facts
    _check_fit(components["sampler"], lambda sampler: set(sampler.missing) & set(SPLIT_FACTS) <= set(offered))
    if not heads:
        return ""

    def head_of(loss: Component) -> str:
        return LossMembers(loss.target).head or heads[0]

    def heads_of(model: Component) -> Collection[str]:
        return ModelMembers(model.target).heads or heads

    _check_fit(components["loss"], lambda loss: head_of(loss) in heads)
    head, fitting = head_of(components["loss"]), {*heads} & {*heads_of(components["model"])}
    fits_loss = ModelMembers(components["model"].target).fits_loss
    if fits_loss and fitting:  # Without any fitting head, it is the model that does not fit.
        _check_fit(components["loss"], lambda loss: head_of(loss) in fitting and fits_loss(loss.target), "model")
    _check_fit(components["model"], lambda model: head in heads_of(model))
    task = TaskMembers(components["task"].target)
    if task.sparse_gradients:
        _check_fit(components["optimizer"], _takes_sparse_gradients)
    if task.check_fit:
        task.check_fit(config.task, head, components["loss"].target)
    return head


def build_parts(
    config: Config,
    dataset_component: Component,
    dataset: Dataset,
    prepared: Prepared,
    head: str,
    device: Device,
    ranks: Ranks,
) -> Parts:
    shards = bool(config.trainer.shard)
    checkpoints.check_loadable("the dataset's info", dataset.info)
    train = dataset.open("train")
    facts = {**dataset.info, "seed": config.seed}
    if head:  # Any other model may mean something else by these names.
        facts |= {"head": head, "pretrained": config.init_from is not None}
    offered = DatasetMembers(dataset).split_facts
    asked = Component("sampler", config.sampler).parameters  # Labels may be too many to read unless they are needed.
    n_items = _stream_length(train, config) if isinstance(train, Stream) else len(train)
    split_facts = {name: getattr(train, name) for name in offered if name in asked and hasattr(train, name)}
    components = {
        "dataset": dataset_component,
        "sampler": Component("sampler", config.sampler).given({**facts, **split_facts, "n_items": n_items}),
        "loss": Component("loss", config.loss).given(facts),
        "model": Component("model", config.model).given(facts),
        "optimizer": Component("optimizer", config.optimizer),
    }
    sampler = build_seeded(components["sampler"], config.seed)
    loss = build_seeded(components["loss"], config.seed)
    model = _build_model(components, config, device)
    after_model = torch.get_rng_state()
    total_steps = _planned_steps(config.trainer, len(sampler))
    facts |= {"model": model, "loss": loss, "total_steps": total_steps}
    task = Component("task", config.task).given(facts).build()
    if shards and (table_collections(task) or not fit_whole(task.parameters(), config.trainer, device.where)):
        examining = Device(torch.device("cpu"))  # Sharding moves it, one block at a time.
    else:
        task, examining = task.to(device.where), device
    _check_accumulation(task, config)
    if not task.couples_rows:
        _check_is_mean(loss, components["loss"], config)
    _check_first_loss_is_scalar(task.get_submodule("loss"))
    task.train()  # A pretrained model may arrive in evaluation mode.
    examine = TaskMembers(task).examine
    if examine:
        n_parts = config.trainer.ranks * config.trainer.accumulate
        for tables in table_collections(task).values() if shards else ():
            tables.register_forward_pre_hook(_refuse_unallocated)
        batches = _first_batches(train, sampler, config.seed)
        examine(lambda rows: examining.move(read_by_index(train, rows)), batches, n_parts)
    if config.trainer.compile:
        compile_model(model)
    sharding = Sharding(task, config.trainer, ranks, device.where) if shards else None

    def make_optimizer(parameters: Iterable[Any]) -> Optimizer:
        groups = grouped(parameters, task, config.param_groups) if config.param_groups else parameters
        return build_optimizer(components["optimizer"], groups)

    optimizers = task.optimizers(make_optimizer)
    check_groups(optimizers, task, config.param_groups)
    if sharding:
        torch.set_rng_state(after_model)  # From there, an unsharded run draws its tables.
        batch_size = getattr(sampler, "batch_size", None) or config.trainer.default_batch_size
        sharding.connect(optimizers, -(-batch_size // ranks.count))
    return Parts(components, dataset, prepared, train, head, sampler, task, optimizers, total_steps, sharding)


def _build_model(components: dict[str, Component], config: Config, device: Device) -> Any:
    """Build it unless it cannot fit. One with tables is measured on `meta` first, before they take their memory."""
    component, trainer = components["model"], config.trainer
    has_tables = TaskMembers(Component("task", config.task).target).sparse_gradients
    check = partial(check_fits, optimizer=components["optimizer"].target, trainer=trainer, device=device.where)
    if "sharded_tables" in component.parameters:
        with torch.device("meta"):
            check(component.build(), has_tables=True)
    seed_generators(config.seed, Purpose.MODEL_WEIGHTS)
    model = component.given({"sharded_tables": bool(trainer.shard)}).build()
    if isinstance(model, nn.Module):
        check(model, has_tables=has_tables or bool(table_collections(model)))
        if not trainer.shard:
            allocate_tables(model)
    return model


def _refuse_unallocated(tables: nn.Module, _: Any) -> None:
    if any(weight.is_meta for weight in tables.parameters()):
        raise InputError(
            "The task would try the model out before its tables are sharded. Say what the loss is a mean over instead, "
            "as in task.average=rows."
        )


def _stream_length(train: Any, config: Config) -> int:
    """Return the number of items, if the length of the run depends on it. Counting them takes a pass."""
    sampler = Component("sampler", config.sampler)
    if sampler.sides or sampler.parameters.keys() != {"n_items", "batch_size", "seed"}:
        raise InputError(
            f"The training data is a stream, so {sampler.node['_target_']} cannot choose its items. "
            "Use sampler=sequential, which gives only the batch size, or a map-style Dataset."
        )
    log.info("The training data is a stream, so it comes in its own order")
    needs_epochs = config.schedule.get("interval") == "epoch" or "epochs" in config.schedule
    return len(train) if config.trainer.epoch_limit or needs_epochs else sys.maxsize


def _first_batches(train: Any, sampler: Any, seed: int) -> list[NDArray[np.int64]]:
    if isinstance(train, Stream):
        n_items = sum(1 for _ in islice(train.open_pass(0, 0, 0, 1), EXAMINED_BATCHES * sampler.batch_size))
        return np.array_split(np.arange(n_items), range(sampler.batch_size, n_items, sampler.batch_size))
    return [batch.indices for batch in islice(global_batches(sampler, len(train), seed, Position()), EXAMINED_BATCHES)]


def build_seeded(component: Component, seed: int, checked_as: Side = "optimized") -> Any:
    """Build a part so that both sides of a pair start from the same generator state, whatever was built before them."""
    purpose = {"loss": Purpose.LOSS_WEIGHTS, "model": Purpose.MODEL_WEIGHTS, "sampler": Purpose.SAMPLER}[component.key]
    seed_generators(seed, purpose)
    built = component.build(checked_as)
    if component.key == "model" and isinstance(built, nn.Module):
        allocate_tables(built)
    return CallableModule(built) if component.key == "loss" and not isinstance(built, nn.Module) else built


def build_optimizer(component: Component, parameters: Iterable[Any], checked_as: Side = "optimized") -> Optimizer:
    optimizer: Optimizer = component.given({"params": parameters}).build(checked_as)
    return optimizer


def _planned_steps(trainer: TrainerConfig, steps_per_epoch: int) -> int:
    steps_per_epoch = min(steps_per_epoch, trainer.overfit_batches or steps_per_epoch)
    limits = trainer.max_steps, trainer.epoch_limit and trainer.epoch_limit * steps_per_epoch
    return max(min(limit for limit in limits if limit is not None), 1)


def _check_impl_reaches_pairs(config: Config, components: dict[str, Component]) -> None:
    # Otherwise a sweep of `impl` could pass without ever having varied the part that it was meant for.
    for group, component in components.items():
        argument = component.parameters.get("impl")
        is_unlinked = argument and "impl" not in component.node and argument.default in (*IMPLS, None)
        if is_unlinked and config.impl != "optimized":
            raise InputError(
                f"impl={config.impl} would not reach the {group}, whose class takes an impl. Write `impl: ${{impl}}` "
                f"in its YAML, or fix it with +{group}.impl=reference or optimized."
            )
    if config.impl != "optimized":
        for part, impl in find_pairs(vars(config)).items():
            if impl != config.impl and "." not in part:  # A pair inside a part is meant to be set apart.
                log.warning(f"impl={config.impl} does not reach the {part}, which has {part}.impl={impl}.")


def _check_accumulation(task: Any, config: Config) -> None:
    if config.trainer.accumulate > 1 and TaskMembers(task).couples_rows:
        raise InputError(
            "trainer.accumulate must be 1 for this dataset: its loss compares the rows of a batch with each other, "
            "so the batch cannot be trained in parts. Use trainer.ranks, or a smaller batch."
        )


def _check_is_mean(loss: nn.Module, component: Component, config: Config) -> None:
    # Tasks weight each micro-batch's loss as a mean, which would divide a sum by the number of micro-batches.
    is_sum = "sum" in (getattr(loss, "reduction", None), component.node.get("reduction"))
    is_cut = config.trainer.accumulate > 1 or config.trainer.ranks > 1
    if is_sum and is_cut:
        raise InputError(
            "The loss has reduction=sum, so the update would depend on trainer.accumulate and trainer.ranks. "
            "Use reduction=mean, or leave both of those at 1."
        )


def _check_first_loss_is_scalar(loss: nn.Module) -> None:
    def check(module: nn.Module, inputs: Any, output: Any) -> None:
        hook.remove()
        if not isinstance(output, Tensor) or output.numel() != 1:
            found = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
            raise InputError(f"The loss must return its mean as a scalar tensor, but returned {found}.")

    hook = loss.register_forward_hook(check)


def _check_fit(chosen: Component, fits: Callable[[Component], bool], what: str = "dataset") -> None:
    if not fits(chosen):
        options = [name for name, node in built_in_options(chosen.key).items() if fits(Component(chosen.key, node))]
        raise InputError(
            f"The {chosen.key} {chosen.node['_target_']} does not fit this {what}. "
            f"These do: {', '.join(f'{chosen.key}={name}' for name in options) or 'no built-in one'}."
        )


def _takes_sparse_gradients(optimizer: Component) -> bool:
    # Any optimizer from outside torch is trusted to.
    is_torchs = optimizer.target.__module__.startswith("torch.optim.")
    return not is_torchs or optimizer.target in (optim.SGD, optim.Adagrad)


def read_start(config: Config, sharded_over: Ranks | None = None) -> dict[str, Any]:
    """Return a run's best checkpoint, or a checkpoint file."""
    file = local_checkpoint(str(config.init_from), "best", Path(str(config.cache_dir)))
    if not file.is_file():
        raise InputError(
            f"init_from: there is no {file}. Name one run's folder, such as a sweep's job, or a checkpoint."
        )
    if "weights" not in (saved := checkpoints.load(file, sharded_over)):
        raise InputError(f"init_from: {file} is not a checkpoint.")
    return saved | {"file": file}


def warm_start(parts: Parts, saved: dict[str, Any], seed: int) -> None:
    # The models may differ in their head, whose own weights then start fresh, but in nothing else.
    model, file = parts.task.get_submodule("model"), saved["file"]
    for fact in TaskMembers(parts.task).warm_start_facts:
        if not np.array_equal(saved["info"].get(fact, ()), parts.dataset.info[fact]):
            raise InputError(
                f"init_from: {file} was trained with another {fact}, so its weights mean other things. "
                f"Use the data and the dataset keys of that run, or its {fact}."
            )
    weights = checkpoints.weights_to_use(with_frozen(saved, model, file))
    trained = {name.removeprefix("model."): w for name, w in weights.items() if name.startswith("model.")}
    theirs, ours = {name: tuple(weight.shape) for name, weight in trained.items()}, _shapes(model)
    expected = ours
    if saved["head"] != parts.head and saved["head"] in ModelMembers(model).heads:
        expected = _shapes(build_seeded(parts.components["model"].given({"head": saved["head"]}), seed))
    for name in sorted(theirs | expected):
        if theirs.get(name) != expected.get(name):
            raise InputError(
                f"init_from: {file} is of another model: its {name} is {theirs.get(name, 'absent')}, "
                f"and here {expected.get(name, 'absent')}. Use the model keys of that run."
            )
    fresh = [name for name, shape in ours.items() if theirs.get(name) != shape]
    kept = {name: trained[name] for name in ours if name not in fresh}
    if parts.sharding:
        load_weights(model, kept)
    else:
        model.load_state_dict(model.state_dict() | map_leaves(checkpoints.Stored, checkpoints.Stored.whole, kept))
    but = f", but for {listing(fresh)}, which belong to another head" if fresh else ""
    log.info(f"Starting from the weights of step {saved['step']:,} in {file}{but}")


def _shapes(model: nn.Module) -> dict[str, tuple[int, ...]]:
    return {name: tuple(weight.shape) for name, weight in model.state_dict().items()}
