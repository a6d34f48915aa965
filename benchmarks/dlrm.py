"""A DLRM training step with Adagrad: the embeddings beside 26 tables and fbgemm, and the whole beside its MLPs."""

from collections.abc import Callable
from itertools import cycle

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.criteo_data import CARDINALITIES, zipf_ranks
from benchmarks.harness import interleaved_times
from benchmarks.scorecard import Scorecard, main
from fastexp.models import DLRM
from fastexp.models.tables import LOOK_UP
from fastexp.optimizers import Adagrad
from fastexp.protocols import Side

BATCH_SIZE, LR = 2048, 0.01
SIZES = np.minimum(CARDINALITIES, 400_000)
MLPS = {16: ([512, 256, 64], [512, 256]), 64: ([512, 256], [512, 512, 256])}

Step = Callable[[Tensor], object]


def random_ids(generator: np.random.Generator) -> Tensor:
    """Zipf-distributed, with the frequent ids scattered over each table."""
    return torch.tensor(zipf_ranks(generator, BATCH_SIZE, SIZES) * 2654435761 % SIZES)


def training(forward: Callable[[Tensor], Tensor], optimizer: torch.optim.Optimizer) -> Step:
    labels = (torch.rand(BATCH_SIZE) < 0.25).float()

    def step(ids: Tensor) -> None:
        F.binary_cross_entropy_with_logits(forward(ids), labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def whole_step(dim: int, impl: Side) -> Step:
    model = DLRM(SIZES.tolist(), embedding_dim=dim, bottom=MLPS[dim][0], top=MLPS[dim][1], impl=impl)
    dense = torch.rand(BATCH_SIZE, 13)
    return training(lambda ids: model(dense, ids), Adagrad(model.parameters(), LR, impl=impl))


def compiled_step(dim: int) -> Step:
    """The reference under `torch.compile`, but for its look-ups: Inductor cannot give a sparse gradient."""
    model = DLRM(SIZES.tolist(), embedding_dim=dim, bottom=MLPS[dim][0], top=MLPS[dim][1], impl="reference")
    dense, (first, second) = torch.rand(BATCH_SIZE, 13), torch.triu_indices(len(SIZES) + 1, len(SIZES) + 1, offset=1)
    tables = list(model.get_submodule("sparse.tables").children())

    @torch.compile(dynamic=False)
    def from_rows(rows: list[Tensor]) -> Tensor:
        vectors = torch.stack([model.bottom(dense), *rows], dim=1)
        logits: Tensor = model.top(torch.cat([vectors[:, 0], (vectors @ vectors.mT)[:, first, second]], dim=1))
        return logits[:, 0]

    def forward(ids: Tensor) -> Tensor:
        return from_rows([table(column) for table, column in zip(tables, ids.T, strict=True)])

    ids = random_ids(np.random.default_rng(0))
    torch.testing.assert_close(forward(ids), model(dense, ids))
    return training(forward, Adagrad(model.parameters(), LR, impl="reference"))


def mlps_alone(dim: int) -> Step:
    model = DLRM([1] * len(SIZES), embedding_dim=dim, bottom=MLPS[dim][0], top=MLPS[dim][1])
    dense, dots = torch.rand(BATCH_SIZE, 13), torch.rand(BATCH_SIZE, 351) / 100
    return training(
        lambda _: model.top(torch.cat([model.bottom(dense), dots], 1))[:, 0], Adagrad(model.parameters(), LR)
    )


def separate_tables(dim: int, upstream: Tensor) -> Step:
    tables = nn.ModuleList(nn.EmbeddingBag(size, dim, mode="sum", sparse=True) for size in SIZES).to(upstream.device)
    optimizer, offsets = torch.optim.Adagrad(tables.parameters(), LR), torch.arange(BATCH_SIZE, device=upstream.device)

    def step(ids: Tensor) -> None:
        rows = [table(column, offsets) for table, column in zip(tables, ids.T.contiguous(), strict=True)]
        torch.stack(rows, 1).backward(upstream)
        optimizer.step()
        optimizer.zero_grad()

    return step


def fbgemm_tables(dim: int, upstream: Tensor) -> Step:
    from fbgemm_gpu.split_embedding_configs import EmbOptimType
    from fbgemm_gpu.split_table_batched_embeddings_ops_common import ComputeDevice, EmbeddingLocation
    from fbgemm_gpu.split_table_batched_embeddings_ops_training import SplitTableBatchedEmbeddingBagsCodegen

    specs = [(int(size), dim, EmbeddingLocation.HOST, ComputeDevice.CPU) for size in SIZES]
    tables = SplitTableBatchedEmbeddingBagsCodegen(specs, optimizer=EmbOptimType.EXACT_ADAGRAD, learning_rate=LR)
    offsets = torch.arange(len(SIZES) * BATCH_SIZE + 1)
    return lambda ids: tables(ids.T.flatten(), offsets).backward(upstream.flatten(1))


def joined_table(dim: int, upstream: Tensor) -> Step:
    """The optimized model's look-up with its backward pass, and the table's update."""
    weight, embedded = nn.Parameter(torch.randn(SIZES.sum(), dim)), torch.zeros(BATCH_SIZE, dim)
    starts, sizes = torch.tensor(SIZES.cumsum() - SIZES), torch.tensor(SIZES)
    optimizer, gradients = Adagrad([weight], LR), F.pad(upstream, (0, 0, 1, 0))

    def step(ids: Tensor) -> None:
        LOOK_UP(embedded, weight, ids, starts, sizes)[0].backward(gradients)
        optimizer.step()
        optimizer.zero_grad()

    return step


def compare(card: Scorecard, dim: int, rounds: int = 31) -> None:
    torch.manual_seed(0)
    generator, upstream = np.random.default_rng(0), torch.randn(BATCH_SIZE, len(SIZES), dim)
    batches = [random_ids(generator) for _ in range(rounds + 1)]
    steps = {
        "embeddings: 26 tables": separate_tables(dim, upstream),
        "embeddings: fbgemm": fbgemm_tables(dim, upstream),
        "embeddings: optimized": joined_table(dim, upstream),
        "whole step: reference": whole_step(dim, "reference"),
        "whole step: compiled": compiled_step(dim),
        "whole step: optimized": whole_step(dim, "optimized"),
        "floor: the two MLPs": mlps_alone(dim),
    }

    def on_fresh_batches(step: Step) -> Callable[[], object]:
        stream = cycle(batches)
        return lambda: step(next(stream))

    times = interleaved_times({name: on_fresh_batches(step) for name, step in steps.items()}, rounds)
    separate, fbgemm, joined, reference, compiled, optimized, mlps = times.values()
    card.faster(f"Look-up, backward and update, D={dim}", joined, "26 `EmbeddingBag`s", separate, at_least=2.5)
    card.faster("", joined, "fbgemm", fbgemm, at_least=1)
    rivals = {"the reference": reference, "the reference, compiled": compiled}
    card.against_best(f"A whole step, D={dim}", optimized, rivals, at_least=1.35)
    card.costs("", optimized, "its two MLPs", mlps, at_most=1.2)


def run(card: Scorecard) -> None:
    torch.sparse.check_sparse_tensor_invariants.disable()
    for dim in MLPS:
        compare(card, dim)


if __name__ == "__main__":
    main(run)
