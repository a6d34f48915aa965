"""Building a run's parts, in the order dataset, loss, model, and refusing those that do not fit together."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn, optim
from torch.optim import Optimizer

from fastexp.config.component import Component
from fastexp.config.options import built_in_options
from fastexp.config.schema import Config, TrainerConfig
from fastexp.engine.device import Device
from fastexp.engine.seeds import Stream, seed_generators
from fastexp.parity.running.state import CallableModule
from fastexp.protocols import Dataset, Sampler, Side, Split, Task
from fastexp.support.config_keys import COMPONENTS, find_pairs
from fastexp.support.errors import InputError
from fastexp.support.terminal import log

SPLIT_FACTS = ("lengths", "labels", "block_size")

if TYPE_CHECKING:

    class TaskModule(nn.Module, Task): ...

else:
    TaskModule = nn.Module


@dataclass(frozen=True)
class Parts:
    components: dict[str, Component]
    """How each part was built, so that it can be built again."""
    dataset: Dataset
    train: Split
    head: str
    sampler: Sampler
    task: TaskModule
    optimizers: list[Optimizer]
    total_steps: int


def check_parts(config: Config) -> str:
    """Everything that can be refused before the data is touched. Returns the head that the loss needs."""
    components = {group: Component(group, getattr(config, group)) for group in COMPONENTS}
    pairs = list(find_pairs(vars(config)))
    for component in components.values():
        component.check(pairs)
    _warn_of_pairs_left_behind(config, components)
    if components["task"].is_checked:
        raise InputError("task.impl cannot be checked. Make a pair of the task's model or its loss instead.")

    if config.trainer.accumulate > 1 and getattr(components["task"].target, "couples_rows", False):
        raise InputError(
            "trainer.accumulate must be 1 for this dataset: its loss compares the rows of a batch with each other, "
            "so the batch cannot be trained in parts. Use trainer.ranks, or a smaller batch."
        )

    heads = components["task"].target.heads  # type: ignore[attr-defined]
    offered = getattr(components["dataset"].target, "split_facts", SPLIT_FACTS)
    _check_fit(components["loss"], lambda loss: getattr(loss.target, "head", heads[0]) in heads)
    _check_fit(components["sampler"], lambda sampler: set(sampler.missing) & set(SPLIT_FACTS) <= set(offered))
    head = str(getattr(components["loss"].target, "head", heads[0]))
    _check_fit(components["model"], lambda model: head in getattr(model.target, "heads", [head]))
    if getattr(components["task"].target, "sparse_gradients", False):
        _check_fit(components["optimizer"], _takes_sparse_gradients)
    if check_fit := getattr(components["task"].target, "check_fit", None):
        check_fit(config.task, head, components["loss"].target)
    return head


def build_parts(config: Config, dataset_component: Component, dataset: Dataset, head: str, device: Device) -> Parts:
    train = dataset.open("train")
    facts = {**dataset.info, "head": head, "seed": config.seed, "pretrained": config.init_from is not None}
    offered = getattr(dataset, "split_facts", SPLIT_FACTS)
    asked = Component("sampler", config.sampler).parameters  # Labels may be too many to read unless they are needed.
    split_facts = {name: getattr(train, name) for name in offered if name in asked and hasattr(train, name)}
    components = {
        "dataset": dataset_component,
        "sampler": Component("sampler", config.sampler).given({**facts, **split_facts, "n_items": len(train)}),
        "loss": Component("loss", config.loss).given(facts),
        "model": Component("model", config.model).given(facts),
        "optimizer": Component("optimizer", config.optimizer),
    }
    sampler = build_seeded(components["sampler"], config.seed)
    loss, model = (build_seeded(components[group], config.seed) for group in ("loss", "model"))
    loss.register_forward_hook(_check_loss_is_scalar)
    total_steps = _planned_steps(config.trainer, len(sampler))
    facts |= {"model": model, "loss": loss, "total_steps": total_steps}
    task = Component("task", config.task).given(facts).build().to(device.where)
    optimizers = task.optimizers(lambda parameters: build_optimizer(components["optimizer"], parameters))
    return Parts(components, dataset, train, head, sampler, task, optimizers, total_steps)


def build_seeded(component: Component, seed: int, checked_as: Side = "optimized") -> Any:
    """Both sides of a pair start from the same generator state, whatever was built before them."""
    stream = {"loss": Stream.LOSS_WEIGHTS, "model": Stream.MODEL_WEIGHTS, "sampler": Stream.SAMPLER}[component.key]
    seed_generators(seed, stream)
    built = component.build(checked_as)
    return CallableModule(built) if component.key == "loss" and not isinstance(built, nn.Module) else built


def build_optimizer(component: Component, parameters: Iterable[Any], checked_as: Side = "optimized") -> Optimizer:
    optimizer: Optimizer = component.given({"params": parameters}).build(checked_as)
    return optimizer


def _planned_steps(trainer: TrainerConfig, steps_per_epoch: int) -> int:
    limits = trainer.max_steps, trainer.epoch_limit and trainer.epoch_limit * steps_per_epoch
    return max(min(limit for limit in limits if limit is not None), 1)


def _warn_of_pairs_left_behind(config: Config, components: dict[str, Component]) -> None:
    """Otherwise a sweep of `impl` could pass without ever having varied the part that it was meant for."""
    for group, component in components.items():
        if "impl" in component.parameters and "impl" not in component.node:
            log.warning(f"The {group} takes an impl, but its YAML file lacks `impl: ${{impl}}`, so it is no pair.")
    if config.impl != "optimized":
        for part, impl in find_pairs(vars(config)).items():
            if impl != config.impl and "." not in part:  # A pair inside a part is meant to be set apart.
                log.warning(f"impl={config.impl} does not reach the {part}, which has {part}.impl={impl}.")


def _check_fit(chosen: Component, fits: Callable[[Component], bool]) -> None:
    if not fits(chosen):
        options = [name for name, node in built_in_options(chosen.key).items() if fits(Component(chosen.key, node))]
        raise InputError(
            f"The {chosen.key} {chosen.node['_target_']} does not fit this dataset. "
            f"These do: {', '.join(f'{chosen.key}={name}' for name in options) or 'no built-in one'}."
        )


def _takes_sparse_gradients(optimizer: Component) -> bool:
    """Only of torch's own is it known which do not."""
    is_torchs = optimizer.target.__module__.startswith("torch.optim.")
    return not is_torchs or optimizer.target in (optim.SGD, optim.Adagrad)


def _check_loss_is_scalar(module: nn.Module, inputs: Any, output: Any) -> None:
    if not isinstance(output, Tensor) or output.numel() != 1:
        found = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
        raise InputError(f"The loss must return its mean as a scalar tensor, but returned {found}.")
