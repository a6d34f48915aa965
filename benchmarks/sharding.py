"""trainer.shard on two CPU ranks: each rank's memory, a checkpoint's size, and a step beside a plain TorchRec loop."""

import json
import tempfile
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
import torch.distributed as dist
import torch.nn.functional as F

from benchmarks.harness import interleaved_times, run_command
from benchmarks.scorecard import Scorecard, main
from fastexp.config.schema import parse_config
from fastexp.jobs.training import set_up
from fastexp.runs.folder import RunFolder
from fastexp.support.machine import Member

SHARDED = ("trainer.shard=true", "trainer.ranks=2")
TWO_GB = ("dataset=criteo", "dataset.remap=false", "dataset.id_modulus=150000", "model.embedding_dim=64")
DCN = ("dataset=criteo", "model=dcn", "dataset.remap=false", "dataset.id_modulus=100000", "dataset.demo_rows=80000")
SIZES = {
    "D=16, 256 rows": ("sampler.batch_size=256",),
    "D=64, 2,048 rows": (
        *("sampler.batch_size=2048", "model.embedding_dim=64", "model.cross_rank=128"),
        *("model.bottom=[512,256]", "model.top=[512,256]"),
    ),
}
STEPS_A_TURN, ROUNDS = 4, 15


def measure_memory(card: Scorecard, scratch: Path) -> None:
    """The peaks are the system's own high-water marks, so they cover starting, saving and loading."""
    common = *TWO_GB, "trainer.max_steps=20", "trainer.checkpoint_every=10", "trainer.device=cpu"
    whole = run_command("train", scratch / "whole", *common)["peak_rss_mb"]
    result = run_command("train", scratch / "sharded", *common, *SHARDED)
    work = "DLRM with 2 GB of tables and Adagrad's sums, the larger of two ranks"
    card.memory(work, max(result["peak_rss_mb_by_rank"]), "one process", whole, at_most=0.65)
    n_bytes = sum(file.stat().st_size for file in scratch.glob("sharded/checkpoints/last.shards-*/*"))
    card.figure("Its checkpoint, for each weight", n_bytes / result["n_parameters"], " bytes")
    run_command("train", scratch / "small", "dataset=criteo", "trainer.max_steps=20", "trainer.device=cpu", *SHARDED)
    small = json.loads((scratch / "small/result.json").read_text())
    card.figure("A sharded rank with tiny tables", max(small["peak_rss_mb_by_rank"]), " MiB")


def plain_loop(config: Any, table_sizes: list[int]) -> Callable[[Any], None]:
    """Return a step as TorchRec's DLRM example takes it: its planner and fused Adagrad, and DDP for the rest."""
    from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
    from torchrec.distributed.model_parallel import DistributedModelParallel
    from torchrec.models.dlrm import DLRM_DCN
    from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
    from torchrec.optim.optimizers import in_backward_optimizer_filter

    sizes, names = config.model, [f"c{k}" for k in range(len(table_sizes))]
    dim = sizes["embedding_dim"]
    configs = [
        EmbeddingBagConfig(name=name, feature_names=[name], num_embeddings=size, embedding_dim=dim)
        for name, size in zip(names, table_sizes, strict=True)
    ]
    tables = EmbeddingBagCollection(configs, device=torch.device("meta"))
    layers = [*sizes["bottom"], dim], [*sizes["top"], 1], sizes["cross_layers"], sizes["cross_rank"]
    apply_optimizer_in_backward(torch.optim.Adagrad, tables.parameters(), {"lr": 0.02, "eps": 1e-8})
    model = DistributedModelParallel(DLRM_DCN(tables, 13, *layers), device=torch.device("cpu"))
    dense = torch.optim.Adagrad([x for _, x in in_backward_optimizer_filter(model.named_parameters())], 0.02, eps=1e-8)

    def step(batch: Any) -> None:
        ids = KeyedJaggedTensor(names, batch.ids.T.flatten(), lengths=torch.ones(batch.ids.numel(), dtype=torch.int32))
        loss = F.binary_cross_entropy_with_logits(model(batch.dense, ids)[:, 0], batch.labels)
        loss.backward()
        dense.step()
        dense.zero_grad()
        loss.item()

    return step


def take_turns(rank: int, run: Path) -> None:
    """Time both in the same two processes, on the same batches, which are read beforehand."""
    folder = RunFolder(run)
    config = parse_config(folder.read_config())
    trainer, _ = set_up(folder, config, Member(rank, 2, rank, (run / "rendezvous").as_uri()))
    with trainer.feeding(islice(trainer.batches(), STEPS_A_TURN)) as feed:
        batches = list(feed)
    theirs = plain_loop(config, trainer.parts.dataset.info["table_sizes"])

    def our_steps() -> None:
        for batch, upcoming in zip(batches, np.roll(np.arange(STEPS_A_TURN), -1), strict=True):
            trainer.take_step(batch, lambda k=upcoming: batches[k])  # type: ignore[misc]

    def their_steps() -> None:
        for batch in batches:
            theirs(batch.micro_batches[0].data)

    times = interleaved_times({"ours": our_steps, "theirs": their_steps}, ROUNDS, per=STEPS_A_TURN)
    before = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
    our_steps()
    times["bytes"] = [(psutil.net_io_counters(pernic=True)["lo"].bytes_sent - before) / STEPS_A_TURN]
    if not rank:
        (run / "times.json").write_text(json.dumps(times))
    dist.destroy_process_group()


def run(card: Scorecard) -> None:
    with tempfile.TemporaryDirectory() as name:
        measure_memory(card, Path(name))
    for size, keys in SIZES.items():
        with tempfile.TemporaryDirectory() as name:
            run_command("train", Path(name), *DCN, *keys, *SHARDED, "trainer.max_steps=1", "trainer.device=cpu")
            torch.multiprocessing.spawn(take_turns, (Path(name),), 2)  # type: ignore[attr-defined]
            times = json.loads(Path(name, "times.json").read_text())
        card.costs(f"A sharded step of DCNv2, {size}", times["ours"], "a plain TorchRec loop", times["theirs"], 1.1)
        card.figure("What both ranks send in it", times["bytes"][0] / 1e6, " MB")


if __name__ == "__main__":
    main(run)
