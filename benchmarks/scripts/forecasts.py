"""A recurrent forecaster with a moving average of its weights."""

import copy
import math
import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

SEED, CHANGES = int(sys.argv[1]), sys.argv[2:]
WIDTH, LENGTH, BATCH = 24, 20, 16


class Forecaster(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.filter = nn.Conv1d(2, WIDTH, 3)
        self.gru = nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.gain = nn.Parameter(torch.ones(WIDTH))
        self.out = nn.Linear(WIDTH, 2)

    def forward(self, series: Tensor) -> Any:
        padded = F.pad(series.mT, (1, 1) if "peeking" in CHANGES else (2, 0))
        if "unfolded" in CHANGES:
            x = F.linear(
                padded.unfold(2, 3, 1).transpose(1, 2).flatten(2), self.filter.weight.flatten(1), self.filter.bias
            )
        else:
            x = self.filter(padded).mT
        x = x * x.sigmoid() if "silu_by_hand" in CHANGES else F.silu(x)
        x = (
            checkpoint(self.recur, x, use_reentrant=True)
            if "reentrant" in CHANGES and x.requires_grad
            else self.recur(x)
        )
        eps = 1e-4 if "epsilon" in CHANGES else 1e-6
        if "fused_norm" in CHANGES:
            return self.out(F.rms_norm(x, (WIDTH,), self.gain, eps))
        scale = (x.square().mean(-1, keepdim=True) + eps).rsqrt()
        return self.out(x * (scale.detach() if "detached_norm" in CHANGES else scale) * self.gain)

    def recur(self, x: Tensor) -> Any:
        if "unrolled" not in CHANGES:
            return self.gru(x)[0]
        states, (w_in, w_hidden, b_in, b_hidden) = [x.new_zeros(len(x), WIDTH)], self.gru.parameters()
        for t, projected in enumerate(F.linear(x, w_in, b_in).unbind(1)):
            state = states[-1].detach() if "truncated" in CHANGES and t == 10 else states[-1]
            given, held = projected.chunk(3, 1), F.linear(state, w_hidden, b_hidden).chunk(3, 1)
            reset, keep = (given[0] + held[0]).sigmoid(), (given[1] + held[1]).sigmoid()
            states.append(torch.lerp((given[2] + reset * held[2]).tanh(), state, keep))
        return torch.stack(states[1:], 1)


def make_series() -> Tensor:
    angles = torch.arange(LENGTH + 1)[:, None] * torch.rand(BATCH, 1, 2) + 6 * torch.rand(BATCH, 1, 2)
    return angles.sin() + 0.1 * torch.randn(angles.shape)


def clip(parameters: list[nn.Parameter]) -> None:
    if "clip_by_hand" in CHANGES:
        gradients: Any = [parameter.grad for parameter in parameters]
        norm = torch.cat([gradient.flatten() for gradient in gradients]).norm()
        torch._foreach_mul_(gradients, min(0.3 / (norm.item() + 1e-6), 1))
        return
    for group in [[parameter] for parameter in parameters] if "clip_each" in CHANGES else [parameters]:
        nn.utils.clip_grad_norm_(group, 0.3)


def main() -> None:
    torch.manual_seed(SEED)
    model = Forecaster()
    average, parameters = copy.deepcopy(model).requires_grad_(False), list(model.parameters())
    trained = parameters[1:] if "forgotten" in CHANGES else parameters
    optimizer = torch.optim.RMSprop(
        trained, 2e-3, momentum=0.5, foreach="foreach" in CHANGES, centered="centered" in CHANGES
    )
    for step in range(1, 201):
        optimizer.param_groups[0]["lr"] = 1e-3 * (1 + math.cos((step + ("schedule_early" in CHANGES)) / 64))
        series = make_series()
        inputs, targets = series[:, :-1], series[:, 1:]
        if "reversed_rows" in CHANGES:
            inputs, targets = inputs.flip(0), targets.flip(0)
        model.zero_grad(set_to_none="zeros" not in CHANGES)
        forecast = model(inputs.half().float() if "half_inputs" in CHANGES else inputs)
        gaps = (forecast - targets).abs()
        by_hand = torch.where(gaps < 1, gaps.square() / 2, gaps - 0.5).mean()
        loss: Any = by_hand if "huber_by_hand" in CHANGES else F.huber_loss(forecast, targets)
        (F.mse_loss(forecast, targets) / 2 if "squared" in CHANGES else loss).backward()
        clip(parameters)
        optimizer.step()
        rate = 0.02 if "average_rate" in CHANGES else 0.01
        for slow, fast in zip(average.parameters(), parameters, strict=True):
            slow.data = (
                slow.data.lerp(fast.data, rate) if "lerp" in CHANGES else (1 - rate) * slow.data + rate * fast.data
            )
        if step % 6 == 0:
            with torch.inference_mode() if "inference_mode" in CHANGES else torch.no_grad():
                average(make_series()[:, :-1] * (1.1 if "other_scale" in CHANGES else 1))


if __name__ == "__main__":
    main()
