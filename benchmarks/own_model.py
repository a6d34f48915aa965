"""The two examples of `dataset=torch` beside a plain loop with a DataLoader, alone and with two ranks under DDP."""

import copy
import multiprocessing
import os
import socket
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from benchmarks.engine import Loop, race
from benchmarks.harness import in_fresh_process
from benchmarks.scorecard import Scorecard, main
from fastexp.engine.trainer import Trainer

ROOT = Path(__file__).parents[1]
STEPS = {"digits": 20, "language_model": 6}
"""In a round."""


def plain_loop(trainer: Trainer) -> Loop:
    """On a copy of the model, and on the same rows, since their lengths decide a step's time."""
    items: Any = trainer.parts.train
    model: Any = copy.deepcopy(trainer.task.model)
    optimizer = torch.optim.AdamW(model.parameters(), trainer.parts.optimizers[0].defaults["lr"])
    if trainer.ranks.count > 1:
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)

    def own_rows() -> Iterator[list[int]]:
        for batch in trainer.batches():
            for part in trainer.take_step.partition.own(len(batch.indices)):
                yield batch.indices[part.rows.start : part.rows.stop].tolist()

    loader = iter(DataLoader(items.source, batch_sampler=list(islice(own_rows(), 1000)), collate_fn=items._collate))

    def take_steps(n_steps: int) -> None:
        for batch in islice(loader, n_steps):
            loss = model(**batch).loss if isinstance(batch, dict) else F.cross_entropy(model(batch[0]), batch[1])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            loss.item()

    return take_steps


def race_example(name: str) -> tuple[list[float], list[float], float]:
    os.chdir(ROOT)
    return race(["--config-dir", "examples/conf", f"experiment={name}", "trainer.device=cpu"], STEPS[name], plain_loop)


def race_as_rank(name: str, rank: int, port: int) -> tuple[list[float], list[float], float] | None:
    """As if under torchrun, where the second rank exits after training."""
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "TORCHELASTIC_RUN_ID": name}
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    os.environ.update({key: str(value) for key, value in (place | address).items()})
    with suppress(SystemExit):
        return race_example(name)
    return None


def run(card: Scorecard) -> None:
    for name in STEPS:
        engine, hand, _ = in_fresh_process(race_example, name)
        card.costs(f"A step of `experiment={name}`", engine, "a plain loop", hand, at_most=1.03)
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
            first, _ = pool.map(race_as_rank, [name] * 2, range(2), [port] * 2)
        assert first is not None
        card.costs("with two ranks", first[0], "a plain DDP loop", first[1], at_most=1.05)


if __name__ == "__main__":
    main(run)
