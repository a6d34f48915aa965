"""Sharding embedding tables with TorchRec's planner and fused optimizers."""

import logging
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode
from torch import Tensor, nn
from torch.optim import Optimizer
from torchrec import KeyedJaggedTensor, KeyedTensor, optim
from torchrec.distributed.comm import get_local_size
from torchrec.distributed.comm_ops import set_gradient_division
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology
from torchrec.distributed.planner.stats import NoopEmbeddingStats
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.types import ShardingEnv
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

from fastexp.engine.capacity import fused_name, state_bytes
from fastexp.engine.distributed import Ranks
from fastexp.engine.shards import Shards
from fastexp.support.errors import InputError
from fastexp.support.terminal import log

FUSED = {"sgd": optim.SGD, "adagrad": optim.Adagrad, "rowwise_adagrad": optim.RowWiseAdagrad}
UNFUSED_SETTINGS = ("momentum", "weight_decay", "lr_decay", "initial_accumulator_value", "maximize")
KINDS = ["table_wise", "row_wise"]
"""Not by columns, since row-wise Adagrad would then keep a sum for each part of a row."""
IMBALANCE, SLACK_BYTES = 1.05, 1 << 25
"""On the CPU, a rank may take this much more than an even share. The planner by itself balances only time."""
KEPT_FREE = 0.25
"""Of a GPU, for the dense weights and the activations."""


class _Sharder(EmbeddingBagCollectionSharder):  # type: ignore[misc]
    def __init__(self, kinds: list[str]) -> None:
        # By default, the kernels would read row 0 for an id that is out of range.
        super().__init__(fused_params={"bounds_check_mode": BoundsCheckMode.FATAL})
        self._kinds = kinds

    def sharding_types(self, compute_device_type: str) -> list[str]:
        return self._kinds

    def compute_kernels(self, sharding_type: str, compute_device_type: str) -> list[str]:
        return ["fused"]


class FusedTables:
    """Replaces a task's EmbeddingBagCollections by sharded ones, which update their rows in the backward pass.

    The old weights, on `meta`, stay in the run's optimizers. They never get a gradient, but their groups give the
    learning rate, so that schedules and `param_groups` hold for tables too.
    """

    def __init__(
        self,
        task: nn.Module,
        collections: Mapping[str, Any],
        optimizers: Sequence[Optimizer],
        ranks: Ranks,
        device: torch.device,
        batch_size: int,
    ) -> None:
        self._optimizers = optimizers
        groups = [(optimizer, group) for optimizer in optimizers for group in optimizer.param_groups]
        group_of = {id(weight): k for k, (_, group) in enumerate(groups) for weight in group["params"]}
        self._groups: dict[tuple[str, str], int] = {}
        n_bytes = 0
        for path, collection in collections.items():
            for name, bag in collection.embedding_bags.items():
                if id(bag.weight) not in group_of or not bag.weight.requires_grad:
                    raise InputError(f"trainer.shard trains every embedding table, but {path}.{name} is frozen.")
                self._groups[path, name] = group_of[id(bag.weight)]
                optimizer, group = groups[group_of[id(bag.weight)]]
                _fuse(bag.weight, optimizer, group)
                n_bytes += bag.weight.nbytes + state_bytes(type(optimizer), bag.weight, is_table=True)

        set_gradient_division(False)  # Each rank's loss is already divided by the count of the global batch.
        _silence_torchrec()
        sharder = _Sharder(KINDS)
        plan = ranks.from_first(_plan(task, n_bytes, ranks.count, device, batch_size))
        environment, self.modules = ShardingEnv.from_process_group(ranks.tensor_group), {}
        for path, collection in collections.items():
            self.modules[path] = sharder.shard(collection, plan.get_plan_for_module(path), environment, device, path)
            task.set_submodule(path, self.modules[path])
        kinds = Counter(table.sharding_type for tables in plan.plan.values() for table in tables.values())
        if device.type == "cpu" and "row_wise" in kinds:
            for module in self.modules.values():
                _even_out_batches(module, ranks)
        log.info(
            "TorchRec shards the tables: " + ", ".join(f"{n} {kind.replace('_', '-')}" for kind, n in kinds.items())
        )

    def weights(self, path: str) -> dict[str, Any]:
        """Return a collection's tables by their own names."""
        return {key.split(".")[1]: table for key, table in self.modules[path].state_dict().items()}

    def set_rates(self, rates: Sequence[float]) -> None:
        """Give the next backward pass its learning rates, which are those of all the optimizers' groups."""
        for path, module in self.modules.items():
            for _, fused in module.fused_optimizer.optimizers:
                own = {float(rates[self._groups[path, key.split(".")[1]]]) for key in fused.params}
                if len(own) > 1:
                    raise InputError("Sharded tables that start with the same learning rate must keep the same one.")
                fused.param_groups[0]["lr"] = own.pop()
                fused.step()  # It only hands the rate to the kernel.

    def states(self, task: nn.Module) -> dict[str, dict[str, Shards]]:
        """Return the optimizer's state for each table, by the table's name in the task's `state_dict`."""
        names = {id(tensor): name for name, tensor in task.state_dict().items()}
        owners = [optimizer for optimizer in self._optimizers for _ in optimizer.param_groups]
        states: dict[str, dict[str, Shards]] = {}
        for path, module in self.modules.items():
            fused = module.fused_optimizer.state_dict()["state"]
            for name, table in self.weights(path).items():
                kind = fused_name(type(owners[self._groups[path, name]]))
                shape = table.size()[:1] if kind == "rowwise_adagrad" else table.size()
                own = fused.get(f"embedding_bags.{name}.weight", {}).get(f"{name}.momentum1")
                sums = Shards(shape, torch.float32, [] if own is None else Shards.of(own).blocks)
                states[names[id(table)]] = {} if kind == "sgd" else {"sum": sums}
        return states


def _even_out_batches(module: nn.Module, ranks: Ranks) -> None:
    """Pad each rank's batch with empty bags to the largest. On gloo, row-wise tables need equal ones."""
    n_rows = 0

    def pad(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        nonlocal n_rows
        features = args[0] if args else kwargs["features"]
        n_rows = features.stride()
        n_missing = int(max(ranks.gather_numbers([n_rows]))[0]) - n_rows
        lengths = F.pad(features.lengths().view(-1, n_rows), (0, n_missing)).flatten()
        return (KeyedJaggedTensor(features.keys(), features.values(), features.weights_or_none(), lengths),), {}

    def cut(_: nn.Module, __: Any, pooled: Any) -> Any:
        return KeyedTensor(pooled.keys(), pooled.length_per_key(), pooled.values()[:n_rows])

    module.register_forward_pre_hook(pad, with_kwargs=True)
    module.register_forward_hook(cut)


def _silence_torchrec() -> None:
    """Drop its warnings about its own use of torch and about how it is called, on which no user can act."""
    warnings.filterwarnings(
        "ignore", r"Please use DTensor instead|`torch\.distributed\.\w+` is deprecated", FutureWarning
    )
    logging.getLogger().addFilter(lambda record: "LOCAL_WORLD_SIZE" not in str(record.msg))
    for name in ("torchrec.distributed.planner.types", "torch.fx._symbolic_trace"):
        logging.getLogger(name).setLevel(logging.ERROR)


def _fuse(weight: Tensor, optimizer: Optimizer, group: Mapping[str, Any]) -> None:
    kind = fused_name(type(optimizer))
    if kind is None:
        raise InputError(
            f"Sharded tables are updated by TorchRec's fused optimizers, of which none is {type(optimizer).__name__}. "
            "Use optimizer=sgd, adagrad or rowwise_adagrad."
        )
    for key in UNFUSED_SETTINGS:
        if group.get(key):
            raise InputError(f"The fused optimizer of sharded tables has no {key}. Leave optimizer.{key} unset.")
    if weight.shape[1] % 4:
        raise InputError(f"TorchRec needs embeddings whose width is a multiple of 4, but one has {weight.shape[1]}.")
    apply_optimizer_in_backward(FUSED[kind], [weight], {key: group[key] for key in ("lr", "eps") if key in group})


def _plan(task: nn.Module, n_bytes: int, n_ranks: int, device: torch.device, batch_size: int) -> Any:
    def plan(kinds: list[str], **memory: int) -> Any:
        planner = EmbeddingShardingPlanner(
            Topology(n_ranks, device.type, local_world_size=get_local_size(n_ranks), **memory),
            batch_size if device.type == "cuda" else 1,  # The CPU's cap only balances the tables, without buffers.
            storage_reservation=FixedPercentageStorageReservation(KEPT_FREE),
            stats=NoopEmbeddingStats(),
        )
        return planner.plan(task, [_Sharder(kinds)])

    try:
        if device.type == "cuda":
            return plan(KINDS, hbm_cap=torch.cuda.get_device_properties(device).total_memory)
        even = int(IMBALANCE * n_bytes / n_ranks) + SLACK_BYTES
        with suppress(PlannerError):  # Its cost model is a GPU's. On the CPU, whole tables are faster if they balance.
            return plan(KINDS[:1], ddr_cap=even)
        return plan(KINDS, ddr_cap=even)
    except PlannerError as error:
        raise InputError(
            f"TorchRec finds no way to fit {n_bytes / 2**30:,.1f} GiB of tables and optimizer state on {n_ranks} "
            "rank(s). Use more ranks, smaller tables, or optimizer=rowwise_adagrad."
        ) from error
