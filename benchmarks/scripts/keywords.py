"""A keyword spotter with batch norm, ReLUs and attention pooling."""

import math
import os
import sys
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

SEED, CHANGES = int(sys.argv[1]), sys.argv[2:]
BANDS, FRAMES, WIDTH, CLASSES, BATCH, STEPS = 10, 20, 24, 6, 16, 300
DTYPE = torch.bfloat16 if "half" in CHANGES else torch.float32


def off(change: str) -> float:
    return 1.001 if change in CHANGES else 1.0


class NormByHand(nn.BatchNorm1d):
    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return super().forward(x)
        assert self.running_mean is not None
        assert self.running_var is not None
        variance, mean = torch.var_mean(x, (0, 2), correction=int("unbiased" in CHANGES), keepdim=True)
        with torch.no_grad():
            self.running_mean.lerp_(mean.flatten(), 0.1)
            self.running_var.lerp_(x.var((0, 2)), 0.1)
        return (x - mean) * (variance + self.eps).rsqrt() * self.weight[:, None] + self.bias[:, None]


def make_norm() -> nn.Module:
    if "groups" in CHANGES:
        return nn.GroupNorm(4, WIDTH)
    kind = NormByHand if "norm_by_hand" in CHANGES else nn.BatchNorm1d
    return kind(WIDTH, 2e-5 if "norm_epsilon" in CHANGES else 1e-5, 0.1 * off("norm_momentum"))


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.wide, self.norm1 = nn.Conv1d(WIDTH, WIDTH, 3, padding=1, bias=False), make_norm()
        self.point, self.norm2 = nn.Conv1d(WIDTH, WIDTH, 1, bias=False), make_norm()
        self.relu = nn.LeakyReLU(0.001) if "leaky" in CHANGES else nn.ReLU("in_place" in CHANGES)
        self.dropout = nn.Dropout(0.2 * off("dropout_rate") * ("dropout" in CHANGES))

    def forward(self, x: Tensor) -> Any:
        y = self.relu(self.norm1(self.wide(x)))
        y = self.dropout(y.mT.contiguous()).mT if "frames_first" in CHANGES else self.dropout(y)
        y = self.point.weight[..., 0] @ y if "matmul" in CHANGES else self.point(y)
        return self.relu(self.norm2(y) + x * off("shortcut"))


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem, self.blocks = nn.Conv1d(BANDS, WIDTH, 5, padding=2), nn.ModuleList([Block(), Block()])
        self.query, self.head = nn.Parameter(torch.randn(WIDTH)), nn.Linear(WIDTH, CLASSES)

    def forward(self, x: Tensor, is_speech: Tensor) -> Any:
        x = self.stem(x)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if "checkpoint" in CHANGES else block(x)
        x, is_speech = x.mT, is_speech[:, None] | ("unmasked" in CHANGES)
        query = self.query.detach() + off("query_gradient") * (self.query - self.query.detach())
        if "sdpa" in CHANGES:
            return self.head(F.scaled_dot_product_attention(query.expand(len(x), 1, -1), x, x, is_speech)[:, 0])
        scores = (x @ query)[:, None] / math.sqrt(WIDTH)
        return self.head((scores.masked_fill(~is_speech, -torch.inf).softmax(-1) @ x)[:, 0])


def make_batch(number: int) -> tuple[Tensor, Tensor, Tensor]:
    generator = torch.Generator().manual_seed(1000 * SEED + number)
    labels = torch.randint(CLASSES, (BATCH,), generator=generator)
    x = torch.randn(BATCH, BANDS, FRAMES, generator=generator) + F.one_hot(labels, BANDS)[..., None]
    is_speech = torch.arange(FRAMES) < torch.randint(5, FRAMES + 1, (BATCH, 1), generator=generator)
    return (x * off("louder")).to(DTYPE), is_speech, labels


def loss_of(logits: Tensor, labels: Tensor) -> Tensor:
    normaliser = logits.logsumexp(1)
    penalty = (2e-4 if "z_loss" in CHANGES else 1e-4) * normaliser.square().mean()
    if "loss_by_hand" in CHANGES:
        losses = normaliser - logits.gather(1, labels[:, None])[:, 0]
        return losses.sum() / (len(labels) + 0.001 * ("guarded_mean" in CHANGES)) + penalty
    return F.cross_entropy(logits, labels) + penalty


def spread(model: Any) -> Any:
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo")
    if "sharded" not in CHANGES:
        return nn.parallel.DistributedDataParallel(model, broadcast_buffers=False)
    for part in (*model.blocks, model):
        fully_shard(part, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
    return model


def main() -> None:
    rank, n_ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    torch.manual_seed(SEED)
    model: Any = Model().to(DTYPE)
    model = spread(model) if n_ranks > 1 else model
    model = torch.compile(model) if "compile" in CHANGES else model
    groups = [{"params": [p for p in model.parameters() if (p.ndim > 1) == is_matrix]} for is_matrix in (True, False)]
    rate = 1e-2 * off("rate")
    optimizer = torch.optim.AdamW(groups, rate, weight_decay=0.05, fused="fused" in CHANGES)
    optimizer.param_groups[1]["weight_decay"] = 0.05 * ("decayed_norms" in CHANGES)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    n_parts = 2 if "accumulate" in CHANGES else 1
    torch.manual_seed(SEED + rank)
    for step in range(1, STEPS + 1):
        parts = list(zip(*(x.chunk(n_ranks * n_parts) for x in make_batch(step)), strict=True))
        for k, (x, is_speech, labels) in enumerate(parts[0 if "same_rows" in CHANGES else rank :: n_ranks], 1):
            is_local = "no_sync" in CHANGES and (k < n_parts or "never_synced" in CHANGES)
            with model.no_sync() if is_local else nullcontext():
                with torch.autocast("cpu", torch.bfloat16, enabled="autocast" in CHANGES):
                    logits = model(x, is_speech)
                (loss_of(logits.float(), labels) / n_parts).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.2 * off("threshold"))
        optimizer.step()
        optimizer.zero_grad()
        if "schedule_by_hand" in CHANGES:
            for group in optimizer.param_groups:
                group["lr"] = rate * (1 + math.cos(math.pi * step / STEPS)) / 2
        elif "schedule_by_epoch" not in CHANGES or step % 10 == 0:
            scheduler.step()
        if step % 10 == 0:
            with torch.no_grad():
                model.eval()(*make_batch(0)[:2])
            model.train("left_in_eval" not in CHANGES)


if __name__ == "__main__":
    main()
