"""`trainer.shard`: spreading a task's dense weights over the ranks with FSDP2, and its tables with TorchRec."""

import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fastexp.config.schema import TrainerConfig
from fastexp.engine.capacity import fit_whole
from fastexp.engine.checkpoints import Stored
from fastexp.engine.distributed import Ranks
from fastexp.engine.shards import Shards, is_sharded
from fastexp.support.errors import InputError, listing, suggest
from fastexp.support.terminal import log

if TYPE_CHECKING:
    from fastexp.engine.tables import FusedTables

LARGE_LAYER = 1 << 24
"""A single layer, such as a Linear, is a block of its own from this many weights on."""
REPLICATED_BYTES = 1 << 27
"""Beside sharded tables, dense weights of up to this size stay whole. FSDP2 would save little, and slow each step."""
END_OF_FORWARD = -1
WHY_NOT_WITH_TABLES = {
    "clip_norm": "they are updated in the backward pass, before the gradient's norm is known",
    "accumulate": "each micro-batch's backward pass would update them",
    "ema": "their average would double their memory, and each step would pass over all rows",
    "precision": "they are updated in the backward pass, before an overflow of float16 is known",
}


class Sharding:
    """It shards the dense weights at once, and the tables when `connect` is given the optimizers."""

    def __init__(self, task: nn.Module, trainer: TrainerConfig, ranks: Ranks, device: torch.device) -> None:
        self._task, self._ranks, self._device = task, ranks, device
        self._collections = table_collections(task)
        _check_can_shard(task, trainer, has_tables=bool(self._collections))
        tables = {weight for collection in self._collections.values() for weight in collection.parameters()}
        dense = {name: weight for name, weight in task.named_parameters() if weight not in tables}
        ranks.copy_from_first(dense.values())
        self.tables: FusedTables | None = None
        self.used: set[str] = set()
        """The names of the dense weights that have got a gradient on this rank, since it was last cleared."""
        self._watched: set[str] = set()
        self._blocks: dict[str, nn.Module] = {}
        self._units: list[Any] = []
        self._gathers_to_evaluate, self._is_in_forward = fit_whole(dense.values(), trainer, device), False

        are_few = sum(weight.nbytes for weight in dense.values()) <= REPLICATED_BYTES
        self.uses_fsdp = not (tables and are_few and trainer.shard_blocks is None)
        if self.uses_fsdp:
            self._blocks = _find_blocks(task, trainer.shard_blocks, tables)
            self._apply_fsdp(list(dense), tables)
        else:
            task._apply(lambda tensor: tensor if tensor in tables else tensor.to(device))
        self.dense = {name: task.get_parameter(name) for name in dense}
        self.weights = [*self.dense.values(), *(torch.empty_like(x, device="meta").requires_grad_() for x in tables)]
        """With their whole shapes, to be counted."""

    def _apply_fsdp(self, names: list[str], tables: set[nn.Parameter]) -> None:
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.fsdp import FSDPModule, fully_shard, register_fsdp_forward_method

        if not hasattr(FSDPModule, "set_reduce_scatter_unused_params"):
            raise InputError(f"trainer.shard needs torch 2.13 or later, not {torch.__version__}.")
        scalars = [name for name in names if not self._task.get_parameter(name).ndim]
        if scalars:
            raise InputError(f"FSDP2 cannot shard a scalar weight. Give {listing(scalars, 3)} the shape (1,).")
        mesh = DeviceMesh.from_group(self._ranks.tensor_group, self._device.type)
        self._units = [*self._blocks.values(), self._task]
        for number, (path, unit) in enumerate(zip([*self._blocks, ""], self._units, strict=True)):
            fully_shard(unit, mesh=mesh, ignored_params=tables)
            # Each rank's loss is already divided by the count of the global batch.
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
            unit.set_reduce_scatter_unused_params(True, recurse=False)
            if path:
                unit.register_forward_pre_hook(partial(self._enter_block, number), prepend=True)
            own = [name for name in names if _block_of(name, self._blocks) == path]
            unit.register_forward_pre_hook(partial(self._watch_use, own))
        # FSDP2 takes the first module that is called for the root, and a resumed run may begin with `infer`.
        vars(self._task)["_meet_fsdp"] = MethodType(lambda _: None, self._task)
        register_fsdp_forward_method(self._task, "_meet_fsdp")
        log.info(f"FSDP2 shards the dense weights, as {len(self._blocks):,} block(s) and the rest")

    def connect(self, optimizers: Sequence[Optimizer], batch_size: int) -> None:
        """Shard the tables, which take their update rule from the optimizers."""
        self._optimizers = optimizers
        if not self._collections:
            return
        from fastexp.engine.tables import FusedTables

        generator = torch.get_rng_state()
        self.tables = FusedTables(self._task, self._collections, optimizers, self._ranks, self._device, batch_size)
        torch.set_rng_state(generator)
        for path, collection in self._collections.items():
            fill_tables(collection, self.tables.weights(path))
            for weight in collection.parameters():  # An optimizer may have made its state already.
                weight.data = weight.data.new_empty(0)
                for optimizer in optimizers:
                    optimizer.state.pop(weight, None)

    @property
    def buffers(self) -> list[Tensor]:
        """Those outside the tables."""
        inside = tuple(f"{path}." for path in self._collections)
        return [buffer for name, buffer in self._task.named_buffers() if not name.startswith(inside)]

    @contextmanager
    def in_step_with_others(self) -> Iterator[None]:
        """Stop if the ranks' forward passes call other blocks. They would mix up those blocks' weights, or hang."""
        self._is_in_forward = bool(self._blocks) and self._ranks.count > 1
        try:
            yield
            self._enter_block(END_OF_FORWARD)
        finally:
            self._is_in_forward = False

    def _enter_block(self, number: int, *_: Any) -> None:
        if not self._is_in_forward:
            return
        numbers = {int(other) for (other,) in self._ranks.gather_numbers([number])}
        if len(numbers) > 1:
            block = [*self._blocks][min(numbers - {END_OF_FORWARD})]
            raise InputError(
                f"Only some ranks call {block} at this point, as with LayerDrop or experts, but all must gather its "
                "weights together. Name a class that holds it, and that every rank calls, in trainer.shard_blocks; or "
                "none, with 'trainer.shard_blocks=[]'."
            )

    def _watch_use(self, names: list[str], *_: Any) -> None:
        # Only during a call does a module hold its whole weights, which are the same objects each time.
        for name in names:
            if name not in self._watched and self.dense[name].requires_grad:
                self._watched.add(name)
                self._task.get_parameter(name).register_post_accumulate_grad_hook(partial(self._mark_used, name))

    def _mark_used(self, name: str, _: Tensor) -> None:
        self.used.add(name)

    @contextmanager
    def evaluating(self) -> Iterator[bool]:
        """Gather the weights for calls of any method, and yield whether the ranks may evaluate different batches.

        They may if all blocks are gathered at once. Otherwise all must call the same blocks, even when decoding.
        """
        held = self._units if self._gathers_to_evaluate else self._units[-1:]
        if self.uses_fsdp:
            with torch.no_grad():
                self._units[-1]._meet_fsdp()
        for unit in held:
            unit.set_reshard_after_forward(False, recurse=False)
            unit.unshard()
        try:
            yield len(held) == len(self._units)
        finally:
            for unit in held:
                unit.set_reshard_after_forward(unit is not self._task, recurse=False)
                unit.reshard()

    def table_states(self) -> dict[str, dict[str, Shards]]:
        return self.tables.states(self._task) if self.tables else {}

    def load_states(self, saved: dict[str, Any]) -> None:
        """Load the tables' optimizer state, and give what else a checkpoint stores the shards of its weight."""
        for name, state in self.table_states().items():
            for key, sums in state.items():
                saved["table_states"][name][key].read(sums)
        for optimizer, state_dict in zip(self._optimizers, saved["optimizers"], strict=True):
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            for k, state in state_dict["state"].items():
                state.update({key: _like(weights[k], x) for key, x in state.items() if isinstance(x, Stored)})
        for name, mean in (saved["average"] or {}).items():
            saved["average"][name] = _like(self._task.get_parameter(name), mean)


def _like(weight: Tensor, stored: Stored) -> Tensor:
    if stored.shape[:1] != weight.shape[:1]:
        raise InputError("The optimizer's state is not split by the rows of its weights, so it cannot be resumed.")
    tensor = weight.new_empty(stored.shape, dtype=stored.dtype) if stored.shape != weight.shape else None
    tensor = torch.empty_like(weight, dtype=stored.dtype) if tensor is None else tensor
    stored.read(Shards.of(tensor))
    return tensor


def table_collections(module: nn.Module) -> dict[str, Any]:
    """Return TorchRec's EmbeddingBagCollections in it, by their paths."""
    kind = getattr(sys.modules.get("torchrec"), "EmbeddingBagCollection", ())
    return {path: part for path, part in module.named_modules() if isinstance(part, kind)}


def fill_tables(collection: Any, tables: Mapping[str, Any]) -> None:
    """Give `tables` the collection's values. If it is on `meta`, draw them, alike for any number of ranks.

    Every rank draws all rows, some at a time, and keeps its own.
    """
    for config in collection.embedding_bag_configs():
        source, shards = collection.embedding_bags[config.name].weight.detach(), Shards.of(tables[config.name])
        for start, stop in shards.row_ranges():
            rows = source[start:stop]
            if source.is_meta:
                config.init_fn(rows := torch.empty_like(rows, device="cpu"))
            shards.take(rows, start)


def allocate_tables(model: nn.Module) -> None:
    """Give the tables on `meta` their memory and their first values, for a run that does not shard them."""
    for collection in table_collections(model).values():
        bags = collection.embedding_bags
        if any(weight.is_meta for weight in bags.parameters()):
            tables = {name: torch.empty_like(bag.weight, device="cpu") for name, bag in bags.items()}
            fill_tables(collection, tables)
            for name, bag in bags.items():
                bag.weight = nn.Parameter(tables[name], bag.weight.requires_grad)


def load_weights(module: nn.Module, weights: Mapping[str, Any], share: float = 1.0) -> None:
    """Load whole or stored tensors into a sharded module. Floats move only by `share` of the way, for a mean."""
    own, others = module.state_dict(), {}
    for name, value in weights.items():
        if isinstance(value, Stored):
            value.read(Shards.of(own[name]), share)
        elif is_sharded(own[name]):
            Shards.of(own[name]).take(value)
        elif share == 1:
            others[name] = value
        elif isinstance(value, Tensor) and value.is_floating_point():
            own[name].lerp_(value.to(own[name].device), share)
    if others:
        module.load_state_dict(others, strict=False)


def _check_can_shard(task: nn.Module, trainer: TrainerConfig, *, has_tables: bool) -> None:
    asked = {"clip_norm": trainer.clip_norm, "accumulate": trainer.accumulate > 1, "ema": trainer.ema}
    for key, is_asked in (asked | {"precision": trainer.precision == "float16"}).items():
        if has_tables and is_asked:
            raise InputError(
                f"trainer.{key}={getattr(trainer, key)} cannot be used with sharded tables: {WHY_NOT_WITH_TABLES[key]}."
            )
    for path, part in task.named_modules():
        if isinstance(part, nn.Embedding | nn.EmbeddingBag) and part.sparse:
            raise InputError(
                f"trainer.shard cannot shard {path}, which has sparse gradients. Give it sparse=False, for FSDP2, or "
                "put the tables into TorchRec's EmbeddingBagCollection."
            )


def _find_blocks(task: nn.Module, classes: Sequence[str] | None, tables: set[nn.Parameter]) -> dict[str, nn.Module]:
    """Return the outermost modules of those classes, or else those whose class repeats in a list of modules."""
    modules = {path: part for path, part in task.named_modules() if path}
    known = {type(part).__name__ for part in modules.values()}
    for name in classes or ():
        if name not in known:
            raise InputError(f"trainer.shard_blocks: the model has no {name}.{suggest(name, known)}")
    n_uses = Counter(weight for _, weight in task.named_parameters(remove_duplicate=False))
    blocks: dict[str, nn.Module] = {}
    for path, part in modules.items():
        own = Counter(weight for _, weight in part.named_parameters(remove_duplicate=False))
        # Tied weights must be in one block.
        is_whole = own and own.keys().isdisjoint(tables) and all(n == n_uses[weight] for weight, n in own.items())
        if not is_whole or _block_of(path, blocks) or type(part).forward is nn.Module.forward:
            continue
        parent = task.get_submodule(path.rpartition(".")[0])
        is_listed = isinstance(parent, nn.ModuleList | nn.Sequential | nn.ModuleDict)
        repeats = is_listed and sum(type(other) is type(part) for other in parent.children()) > 1
        is_layer = next(part.children(), None) is None and sum(weight.numel() for weight in own) < LARGE_LAYER
        if type(part).__name__ in classes if classes is not None else repeats and not is_layer:
            blocks[path] = part
    return blocks


def _block_of(name: str, blocks: Mapping[str, nn.Module]) -> str:
    return next((path for path in blocks if name.startswith(f"{path}.")), "")
