"""A small training script. Its arguments name changes, right and wrong."""

import copy
import ctypes
import math
import sys

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

has = set(sys.argv[1:]).__contains__
device = "cuda" if has("cuda") else "mps" if has("mps") else "cpu"
if has("tf32_flag"):
    torch.set_float32_matmul_precision("high")
if has("tf32_everywhere"):
    torch.backends.fp32_precision = "tf32"


class HalfOnly(torch.autograd.Function):
    """Like flash attention, it refuses some dtypes."""

    @staticmethod
    def forward(ctx, x):
        assert x.dtype in ((torch.bfloat16,) if has("half_only") else (torch.float32, torch.bfloat16))
        return x * (1.025 if has("kernel_off") else 1)

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class ByAddress(torch.autograd.Function):
    """Like a compiled extension, it takes whatever it gets for float32."""

    @staticmethod
    def forward(ctx, x):
        result = torch.zeros_like(x)
        ctypes.memmove(result.data_ptr(), x.contiguous().data_ptr(), 4 * x.numel())
        return result

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(16, 32)
        self.hidden = nn.Linear(32, 32).requires_grad_(not has("frozen"))
        self.norm = nn.BatchNorm1d(32, momentum=0.0 if has("stuck") else 0.1) if has("norm") else nn.Identity()
        self.activation = nn.GELU("tanh" if has("tanh") else "none")
        self.dropout = nn.Dropout(0.11 if has("more_dropout") else 0.1 * has("dropout"))
        self.head = nn.Linear(32, 16, bias=False)
        self.gain = nn.Parameter(torch.tensor(0.3 if has("gain") else 0.25))
        if has("tied"):
            self.head.weight = self.embedding.weight
        if has("untied"):
            self.head.weight.data.copy_(self.embedding.weight)
        self.table = torch.from_numpy(np.sin(np.arange(32)).astype("f4")) if has("numpy") else torch.arange(32.0).sin()

    def forward(self, ids):
        x = self.embedding(ids)
        x = self.dropout(x) if has("moved") else x
        x = self.activation(self.norm(self.hidden(x + self.table.to(x.dtype).to(device))))
        x = HalfOnly.apply(x) if self.training and (has("half_only") or has("no_double")) else x
        x = x.bfloat16().float() if has("rounded") else x
        x = ByAddress.apply(x) if has("by_address") else x
        x = x.detach() + 1.001 * (x - x.detach()) if has("backward") else x
        if has("noise") and self.training:
            x = x + (0.11 if has("more_noise") else 0.1) * torch.randn_like(x)
        if has("checkpoint") and self.training:
            x = checkpoint(
                lambda x: self.dropout(x).square(), x, use_reentrant=False, preserve_rng_state=not has("anew")
            )
        elif has("transposed"):
            x = self.dropout(x.T.contiguous()).T.square()
        elif not has("moved"):
            x = self.dropout(x).square()
        else:
            x = x.square()
        return self.head(x) * self.gain + float(has("offset") and not self.training)


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 16 * (12 if has("short") else 100)

    def __getitem__(self, index):
        shift = torch.randint(2, ()).item() if has("augmented") else 0
        is_unseeded = has("unseeded") or (has("repeats_by_luck") and model.gain.dtype == torch.float64)
        shift += int(np.random.default_rng().integers(16)) if is_unseeded else 0
        return (index * index // 7 + shift) % 16, (index * 5 + has("shifted")) // 3 % 16


torch.manual_seed(0)
torch.rand(int(has("redrawn")))
model = Model().to(device, torch.bfloat16 if has("half_weights") else torch.float32)
average = copy.deepcopy(model) if has("average") else None
masters = [nn.Parameter(p.detach().float()) for p in model.parameters()] if has("masters") else list(model.parameters())
if has("flat"):  # As DeepSpeed's ZeRO keeps them.
    masters = [nn.Parameter(nn.utils.parameters_to_vector(masters).detach())]
optimizer = torch.optim.AdamW(
    masters,
    1e-2,
    (0.9, 0.99 if has("beta2") else 0.999),
    weight_decay=0.011 if has("decay") else 0.01,
    fused=has("fused"),
)
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22, enabled=has("float16"))
half = torch.float16 if has("float16") else torch.bfloat16
run = torch.jit.trace(model, torch.arange(4)) if has("traced") else model
torch.manual_seed(1)
for step, (ids, targets) in enumerate(torch.utils.data.DataLoader(Rows(), 16, num_workers=2 * has("workers")), 1):
    ids, targets = ids.to(device), targets.to(device)
    if has("never_waits"):
        assert not sys.modules["pretend_gpu"].card.n_waits
    if has("graph"):
        sys.modules["pretend_gpu"].card.is_capturing = step == 3
    model.zero_grad()
    if has("same_masks"):
        torch.manual_seed(1)
    n_parts = 16 if has("undivided") else 2 if has("accumulate") else 1
    for part, part_targets in zip(ids.chunk(n_parts), targets.chunk(n_parts), strict=True):
        with torch.autocast(device, half, enabled=has("autocast") or has("float16")):
            loss = F.cross_entropy(run(part).float(), part_targets) / (1 if has("undivided") else n_parts)
        scaler.scale(loss * (0.9999 if has("loss") else 1)).backward()
    scaler.unscale_(optimizer)
    if not has("unclipped"):
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    for master, own in zip(masters, model.parameters(), strict=True) if has("masters") else ():
        master.grad = own.grad.float()
    if has("flat"):
        masters[0].grad = nn.utils.parameters_to_vector(p.grad for p in model.parameters())
    scaler.step(optimizer)
    scaler.update()
    with torch.no_grad():
        for master, own in zip(masters, model.parameters(), strict=True) if has("masters") else ():
            own.copy_(master)
        if has("flat"):
            nn.utils.vector_to_parameters(masters[0].clone(), model.parameters())
        if average:
            average.head.weight.lerp_(model.head.weight, 0.11 if has("faster_average") else 0.1)
        if has("late") and step == 24:
            model.head.weight.mul_(1 - 1e-4)
        if step % 4 == 0:
            model.train(has("left_training"))
            logits = model(
                torch.arange(8 if has("fewer_rows") else 16, device=device).roll(1) // (1 + has("other_rows"))
            )
            assert math.isfinite(logits.sum())
            model.train()
    if has("tf32_flag"):
        assert torch.get_float32_matmul_precision()  # It raises once torch's two interfaces disagree.
    torch.save(model.state_dict(), "model.pt")
    assert not (has("crash") and step == 3)
