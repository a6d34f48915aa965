"""A small transformer on padded sentences."""

import os
import sys
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

SEED, CHANGES = int(sys.argv[1]), sys.argv[2:]
VOCABULARY, WIDTH, LENGTH, BATCH = 50, 32, 12, 8


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.qkv: Any = qkv
        if "split" in CHANGES:
            with torch.random.fork_rng():
                self.qkv = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in "qkv")
            for layer, weight, bias in zip(self.qkv, qkv.weight.chunk(3), qkv.bias.chunk(3), strict=True):
                layer.load_state_dict({"weight": weight, "bias": bias})
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Any:
        y = self.norm1(x)
        parts = [layer(y) for layer in self.qkv] if "split" in CHANGES else self.qkv(y).chunk(3, -1)
        q, k, v = (part.unflatten(-1, (4, -1)).transpose(1, 2) for part in parts)
        if "sdpa" in CHANGES:
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            future = torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(2 if "mask" in CHANGES else 1)
            scale = q.shape[-1] ** -0.5 * (1.015 if "scale" in CHANGES else 1)
            y = (q @ k.mT * scale).masked_fill(future, -torch.inf).softmax(-1) @ v
        x = x + y.transpose(1, 2).flatten(2)
        y = F.gelu(self.up(self.norm2(x)), approximate="tanh" if "tanh" in CHANGES else "none")
        return x + F.dropout(self.down(y), 0.1 * ("dropout" in CHANGES), self.training or "dropout_on" in CHANGES)


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.add_module("layers" if "renamed" in CHANGES else "blocks", nn.ModuleList([Block(), Block()]))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: Tensor) -> Any:
        x = self.embed(tokens)
        for block in getattr(self, "layers" if "renamed" in CHANGES else "blocks"):
            x = checkpoint(block, x, use_reentrant=False) if "checkpoint" in CHANGES else block(x)
        return self.head(x).log_softmax(-1) if "log_probabilities" in CHANGES else self.head(x)


def make_batch(number: int) -> tuple[Tensor, Tensor]:
    generator = torch.Generator().manual_seed(1000 * SEED + number + 7 * ("order" in CHANGES))
    tokens = torch.randint(1, 4, (BATCH, LENGTH + 1), generator=generator).cumsum(1) % VOCABULARY
    padding = torch.arange(LENGTH) >= torch.randint(3, LENGTH + 1, (BATCH, 1), generator=generator)
    return tokens[:, :-1], (tokens[:, :-1] if "shifted" in CHANGES else tokens[:, 1:]).masked_fill(padding, -100)


def main() -> None:
    rank, n_ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    torch.manual_seed(SEED)
    model: Any = Model()
    parameters = list(model.parameters())
    if n_ranks > 1:
        dist.init_process_group("gloo")
        model = model if "unsynchronised" in CHANGES else nn.parallel.DistributedDataParallel(model)
    model = torch.compile(model, fullgraph=n_ranks == 1) if "compile" in CHANGES else model
    options: Any = {"betas": (0.9, 0.95 if "beta2" in CHANGES else 0.999), "fused": "fused" in CHANGES}
    options |= {"lr": 1e-6 if "warming" in CHANGES else 3e-3, "weight_decay": 0 if "no_decay" in CHANGES else 0.1}
    groups = [parameters[:5], parameters[5:]] if "two_optimizers" in CHANGES else [parameters]
    optimizers = [torch.optim.AdamW(group, **options) for group in groups]
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.995) for optimizer in optimizers]
    scaler = torch.amp.GradScaler("cpu", enabled="scaler" in CHANGES)
    n_parts = 4 if "accumulate" in CHANGES else 1

    def loss_of(tokens: Tensor, targets: Tensor) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled="bfloat16" in CHANGES):
            return F.cross_entropy(model(tokens).flatten(0, 1).float(), targets.flatten(), reduction="sum")

    summed = torch.compile(loss_of) if "compiled_loss" in CHANGES else loss_of
    update = torch.compile(optimizers[0].step, backend="aot_eager") if "compiled_update" in CHANGES else None
    for step in range(1, 301):
        tokens, targets = make_batch(step)
        for part in list(zip(tokens.chunk(n_ranks * n_parts), targets.chunk(n_ranks * n_parts), strict=True))[
            rank::n_ranks
        ]:
            n_targets = (part[1] >= 0).sum() * n_parts if "mean_of_means" in CHANGES else (targets >= 0).sum() / n_ranks
            scaler.scale(summed(*part) / n_targets * (n_parts if "undivided" in CHANGES else 1)).backward()
        for optimizer in optimizers if "still_scaled" not in CHANGES else ():
            scaler.unscale_(optimizer)
        if "unclipped" not in CHANGES and not ("unclipped_later" in CHANGES and step > 110):
            nn.utils.clip_grad_norm_(parameters, 0.1)
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            update() if update else scaler.step(optimizer)
            for _ in range(2 if "scheduler_twice" in CHANGES else 1):
                scheduler.step()
            if "not_zeroed" not in CHANGES or optimizer is not optimizers[-1]:
                optimizer.zero_grad()
        scaler.update()
        if step % 5 == 0:
            with torch.no_grad():
                model.eval()(make_batch(0)[0])
            model.train()


if __name__ == "__main__":
    main()
