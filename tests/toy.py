"""A user's whole dataset, with a sparse table and dropout, in which every part is a pair and can be given a fault."""

import os
import signal
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

from fastexp.protocols import Monitor, Prepared, Scores, StepOutput

SIZES = {"train": 40, "val": 21, "test": 9}


def rank():
    return torch.distributed.get_rank() if torch.distributed.is_initialized() else 0


class Rows:
    def __init__(self, size, shift):
        self.ids = np.arange(size) % 7
        self.shift = shift

    def __len__(self):
        return len(self.ids)

    def read(self, indices, seeds):
        noise = np.array([np.random.default_rng(seed).normal(0, 0.01) for seed in seeds])
        noise += np.random.normal(0, 0.01, len(indices))
        targets = np.sin(self.ids[indices]) + noise + self.shift * (indices == 13)
        return {"ids": torch.from_numpy(self.ids[indices]), "targets": torch.tensor(targets, dtype=torch.float32)}


class Dataset:
    split_facts = ()

    def __init__(self, impl, fault=False, name="toy"):
        self.info = {"n_ids": 7, "scale": np.ones(1, np.float32)}
        self.shift = 1e-5 if fault and impl == "optimized" else 0
        self.name, self.fault = name, fault

    def is_prepared(self):
        return True

    def prepare(self):
        return Prepared(self.name, SIZES)

    def open(self, split):
        return Rows(SIZES[split], self.shift if self.fault in (True, split) else 0)


class Model(nn.Module):
    def __init__(self, n_ids, impl, fault=None):
        super().__init__()
        self.impl, self.fault = impl, fault if impl == "optimized" else None
        self.table = nn.Embedding(n_ids, 8, sparse=True)
        self.mix = nn.Linear(8, 8)
        self.norm = nn.BatchNorm1d(8)
        self.readout = nn.Parameter(torch.randn(8) * (0.2 if self.fault == "start" else 0.3))

    def train(self, mode=True):
        return super().train(mode or self.fault == "stays_training")

    def forward(self, ids):
        hidden = nn.functional.dropout(self.norm(self.mix(self.table(ids))), 0.1, self.training)
        if self.fault == "draw":
            torch.rand(1, device=ids.device)
        readout = self.readout.detach() if self.fault == "frozen" else self.readout
        if self.fault == "evaluation":
            return (hidden * readout).sum(1) + (not self.training)
        return (hidden * readout).sum(1) if self.impl == "reference" else hidden @ readout.to(hidden.dtype)


class Loss(nn.Module):
    """Squared error. The sides differ by `gap`, which is below any tolerance, yet lets their curves drift."""

    def __init__(self, impl, fault=None, at=1, gap=0.0):
        super().__init__()
        self.fault, self.gap = (fault, gap) if impl == "optimized" else (None, 0.0)
        self.at, self.calls = at, 0
        self.register_buffer("average", torch.zeros(()))

    def forward(self, outputs, targets):
        self.calls += 1
        loss = (outputs - targets).square().mean() * (1 + self.gap)
        fault = self.fault if self.calls >= self.at else None
        self.average = torch.lerp(self.average, loss.detach(), 0.5 if fault == "average" else 0.1)
        if fault == "scribble":
            targets[0] = 0
        if fault == "overwrite":
            outputs.register_hook(lambda gradient: outputs.data.copy_(gradient).clone())
        if fault == "raise":
            raise KeyError("a fault of the user's")
        if fault == "planned" and (plan := Path(f"plan-{self.calls}-{rank()}")).exists():
            action = plan.read_text()
            plan.unlink()
            if action == "raise":
                raise KeyError("a planned fault")
            os.kill(os.getpid(), getattr(signal, action))
        if fault == "greedy":
            if loss.is_cpu:
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 4096.00 GiB.")
            torch.empty(1 << 40, device=loss.device)
        if fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "hang":
            Path("hanging").write_text(str(os.getpid()))
            time.sleep(120)
        if fault == "once_trained" and loss < self.at / 100:
            return loss * 1.5
        faults = {"nan_loss": loss * torch.nan, "nan_gradient": loss + (0 * loss).sqrt(), "scale": loss * 1.01}
        return outputs if fault == "vector" else faults.get(fault, loss)


class Weighted(nn.Module):
    """Wrong in a constant that is no part of its state_dict."""

    def __init__(self, impl):
        super().__init__()
        self.register_buffer("weight", torch.tensor(1.0 if impl == "reference" else 3.0), persistent=False)

    def forward(self, outputs, targets):
        return self.weight * (outputs - targets).square().mean()


class WarmingLoss:
    """Right on both sides, with its state in plain attributes."""

    def __init__(self, impl):
        self.calls, self.history = 0, []

    def __call__(self, outputs, targets):
        self.calls += 1
        self.history.append(1.0)
        return (outputs - targets).square().mean() * self.calls / (1 + sum(self.history))


class Counter(nn.Module):
    def forward(self):
        self.calls += 1
        return self.calls


class CountingLoss(nn.Module):
    """Right on both sides, with state in a submodule and in a tensor that is no buffer."""

    def __init__(self, impl):
        super().__init__()
        self.counter, self.total = Counter(), torch.zeros(())
        self.counter.calls = 0

    def forward(self, outputs, targets):
        return (outputs - targets).square().mean() * self.counter() / self.total.add_(0.5).item()


class AdamW(torch.optim.AdamW):
    def __init__(self, params, lr, impl, fault):
        super().__init__(
            params, lr, weight_decay=0 if fault and impl == "optimized" else 0.01, fused=impl == "optimized"
        )


class OtherMomentum(torch.optim.SGD):
    def __init__(self, params, lr, impl, fault):
        super().__init__(params, lr, momentum=0.5 if fault and impl == "optimized" else 0.9)


class Optimizer(torch.optim.SGD):
    def __init__(self, params, lr, impl, fault=False):
        super().__init__(params, lr)
        self.overshoot = 1.01 if fault and impl == "optimized" else 1

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in (parameter for parameter in group["params"] if parameter.grad is not None):
                parameter.add_(parameter.grad, alpha=-group["lr"] * self.overshoot)


class Task(nn.Module):
    heads = ("number",)
    headline_metrics = ("error",)
    monitor = Monitor("error", maximize=False)
    couples_rows = False
    eval_batch_size = 8

    def __init__(self, model, loss, scale, dropout=0.0):
        super().__init__()
        self.model, self.loss, self.dropout = model, loss, dropout
        self.register_buffer("scale", torch.from_numpy(scale), persistent=False)

    def counts(self, batch):
        return {"error": len(batch["ids"])}

    def forward(self, batch, step):
        outputs = nn.functional.dropout(self.model(batch["ids"]), self.dropout)
        loss = self.loss(outputs * self.scale, batch["targets"])
        return StepOutput({"error": loss * len(batch["ids"])}, {"step_seen": step})

    def optimizers(self, make):
        return [make(self.parameters())]

    def infer(self, batch):
        return (self.model(batch["ids"]) - batch["targets"]).abs()

    def score(self, inferred):
        errors = torch.cat(inferred)
        return Scores({"error": errors.mean().item(), "rows": len(errors), "undefined": float("nan")}, {})
