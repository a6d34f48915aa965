"""A small U-Net with a Dice loss and a moving average. It was written after the limits were frozen."""

import os
import sys
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

SEED, CHANGES = int(sys.argv[1]), sys.argv[2:]
SIDE, WIDTH, CLASSES, BATCH = 12, 8, 4, 8
DTYPE = torch.bfloat16 if "half" in CHANGES else torch.float32


def off(change: str) -> float:
    return 1.0005 if change in CHANGES else 1.0


def stage(n_channels: int) -> nn.Sequential:
    norm = nn.GroupNorm(2, WIDTH) if "groups" in CHANGES else nn.BatchNorm2d(WIDTH, momentum=0.1 * off("momentum"))
    convolution = nn.Conv2d(
        n_channels, WIDTH, 3, padding=1, padding_mode="reflect" if "reflect" in CHANGES else "zeros"
    )
    return nn.Sequential(convolution, norm, nn.ReLU("in_place" in CHANGES))


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.middle, self.last = stage(3), stage(WIDTH), stage(2 * WIDTH)
        self.head = nn.Conv2d(WIDTH, CLASSES, 1)

    def forward(self, x: Tensor) -> Any:
        skip = self.first(x)
        x = (
            skip.unflatten(3, (-1, 2)).unflatten(2, (-1, 2)).mean((3, 5))
            if "mean" in CHANGES
            else F.avg_pool2d(skip, 2)
        )
        x = self.middle(x)
        if "repeat" in CHANGES:
            x = x.repeat_interleave(2, 2).repeat_interleave(2, 3)
        else:
            x = F.interpolate(x, scale_factor=2, mode="nearest")
        skip = skip.detach().lerp(skip, 0.0 if "cut_skip" in CHANGES else 1 / off("skip_gradient"))
        x = self.last(torch.cat([x, skip * off("skip_scale")], 1))
        rate, is_on = 0.25 * off("dropout_rate") * ("dropout" in CHANGES), self.training or "dropout_on" in CHANGES
        x = (F.dropout2d if "whole_maps" in CHANGES else F.dropout)(x, rate, is_on)
        if "linear" in CHANGES:
            return F.linear(x.movedim(1, -1), self.head.weight.flatten(1), self.head.bias).movedim(-1, 1)
        return self.head(x)


def make_batch(number: int) -> tuple[Tensor, Tensor]:
    generator = torch.Generator().manual_seed(1000 * SEED + number)
    images = torch.randn(BATCH, 3, SIDE, SIDE, generator=generator)
    labels = (images[:, 0] > 0) + 2 * (images[:, 1] > 0)
    images = (images + off("brighter") - 1).to(DTYPE)
    if "channels_last" in CHANGES:
        images = images.contiguous(memory_format=torch.channels_last)
    return images, labels.flip(-1) if "flipped_labels" in CHANGES else labels


def loss_of(logits: Tensor, labels: Tensor) -> Tensor:
    chances, wanted = logits.softmax(1), F.one_hot(labels, CLASSES).movedim(-1, 1).to(logits.dtype)
    axes = (0, 2, 3) if "batch_dice" in CHANGES else (2, 3)
    overlap = torch.einsum("bchw,bchw->bc", chances, wanted) if "einsum" in CHANGES else (chances * wanted).sum(axes)
    smooth = 1.01 if "smooth" in CHANGES else 1.0
    dice = 1 - ((2 * overlap + smooth) / ((chances + wanted).sum(axes) + smooth)).mean()
    return F.cross_entropy(logits, wanted if "soft_targets" in CHANGES else labels) + off("dice_weight") * dice


def main() -> None:
    rank, n_ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    torch.manual_seed(SEED)
    network: Any = Model().to(DTYPE)
    if "channels_last" in CHANGES:
        network.to(memory_format=torch.channels_last)
    average = AveragedModel(network, multi_avg_fn=get_ema_multi_avg_fn(1 - 0.1 * off("average_rate")))
    model, weights = network, list(network.parameters())
    if n_ranks > 1:
        dist.init_process_group("gloo")
        if "reduce_by_hand" not in CHANGES:
            model = nn.parallel.DistributedDataParallel(network, gradient_as_bucket_view="bucket_view" in CHANGES)
    model = torch.compile(model, backend="aot_eager") if "compile" in CHANGES else model
    options: Any = {"weight_decay": 1e-2 * off("decay"), "nesterov": "no_nesterov" not in CHANGES}
    optimizer = torch.optim.SGD(weights, 0.1, 0.9, foreach="foreach" in CHANGES, **options)
    scheduler = torch.optim.lr_scheduler.PolynomialLR(optimizer, 400, 0.9 * off("power"))
    n_parts = 2 if "accumulate" in CHANGES else 1
    torch.manual_seed(SEED + rank)
    for step in range(1, 301):
        parts = list(zip(*(x.chunk(n_ranks * n_parts) for x in make_batch(step)), strict=True))
        for images, labels in parts[rank::n_ranks]:
            with torch.autocast("cpu", torch.bfloat16, enabled="autocast" in CHANGES):
                logits = model(images)
            (loss_of(logits.float(), labels) / n_parts).backward()
        for weight in weights if "reduce_by_hand" in CHANGES else ():
            dist.all_reduce(weight.grad)
            weight.grad /= 1 if "summed" in CHANGES else n_ranks
        nn.utils.clip_grad_value_(weights, 0.02 * off("clip"))
        optimizer.step()
        scheduler.step()
        if "zero_seldom" not in CHANGES or step % 2:
            optimizer.zero_grad(set_to_none="zeros" not in CHANGES)
        average.update_parameters(network)
        if step % 8 == 0:
            with torch.inference_mode() if "inference_mode" in CHANGES else torch.no_grad():
                average.eval()(make_batch(0)[0])


if __name__ == "__main__":
    main()
