"""The rewrites on which the rule's constants were set."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, dtype, nn
from torch.utils.checkpoint import checkpoint

from benchmarks.rewrites import Layers, Pair, randn, right, scaled_gradient, twins, with_backward, wrong
from fastexp.losses import axe_loss, ctc_loss, triplet_loss


def attention(q: Tensor, k: Tensor, v: Tensor, scale: float = 1.0, offset: int = 1) -> Tensor:
    future = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).triu(offset)
    scores = (q @ k.mT * (scale / math.sqrt(q.shape[-1]))).masked_fill(future, -torch.inf)
    return scores.float().softmax(-1).to(q.dtype) @ v


sdpa = partial(F.scaled_dot_product_attention, is_causal=True)


def qkv(kind: dtype) -> tuple[Tensor, ...]:
    return tuple(randn(kind, 2, 2, 48, 16) for _ in range(3))


def decoders(kind: dtype, depth: int, attend: Callable[..., Tensor], activate: Callable[..., Tensor] = F.gelu) -> Pair:
    def block(attend: Callable[..., Tensor], activate: Callable[..., Tensor]) -> nn.Module:
        def run(m: Any, x: Tensor) -> Any:
            heads = (part.unflatten(-1, (4, -1)).transpose(1, 2) for part in m.qkv(m.first(x)).chunk(3, -1))
            x = x + m.out(attend(*heads).transpose(1, 2).flatten(2))
            return x + m.down(activate(m.up(m.second(x))))

        norms = {"first": nn.LayerNorm(32), "second": nn.LayerNorm(32)}
        sizes = {"qkv": (32, 96), "out": (32, 32), "up": (32, 64), "down": (64, 32)}
        return Layers(run, **norms, **{name: nn.Linear(*size) for name, size in sizes.items()})

    reference = nn.Sequential(*(block(attention, F.gelu) for _ in range(depth))).to(kind)
    candidate = nn.Sequential(*(block(attend, activate) for _ in range(depth))).to(kind)
    candidate.load_state_dict(reference.state_dict())
    return reference, candidate, (randn(kind, 2, 24, 32),)


def layer_norm(x: Tensor, *, correction: int = 0, eps_inside: bool = True) -> Tensor:
    wide = x.float()
    variance = wide.var(-1, keepdim=True, correction=correction)
    spread = (variance + 1e-5).sqrt() if eps_inside else variance.sqrt() + 1e-5
    return ((wide - wide.mean(-1, keepdim=True)) / spread).to(x.dtype)


def fused_layer_norm(x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:])


def rotate(x: Tensor, angle_dtype: dtype = torch.float32) -> Tensor:
    angles = (
        (torch.arange(x.shape[-2])[:, None] * 1e4 ** -torch.linspace(0, 1, x.shape[-1] // 2)).to(angle_dtype).float()
    )
    a, b = x.float().chunk(2, -1)
    return torch.cat([a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], -1).to(x.dtype)


def classified(kind: dtype) -> tuple[Tensor, Tensor]:
    return randn(kind, 64, 300, scale=2), torch.randint(300, (64,))


def sentences(kind: dtype) -> tuple[Tensor, ...]:
    return (
        randn(kind, 4, 14, 40),
        torch.randint(1, 40, (4, 6)),
        torch.tensor([14, 12, 13, 12]),
        torch.randint(1, 7, (4,)),
    )


def adamw_step(weight: Tensor, gradient: Tensor, **options: Any) -> Tensor:
    parameter = nn.Parameter(weight.detach().clone())
    parameter.grad = gradient.detach()
    torch.optim.AdamW([parameter], lr=1e-3, eps=1e-3, **options).step()
    return parameter.detach()


def weights_and_gradients(kind: dtype) -> tuple[Tensor, Tensor]:
    """The gradients stay away from zero, since plain AdamW's second moments would underflow in float16."""
    gradients = torch.randn(2048)
    return randn(kind, 2048, scale=0.02), (gradients + gradients.sign()).to(kind)


def conv_net() -> dict[str, nn.Module]:
    return {"net": nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 3))}


@right
def fused_attention(kind: dtype) -> Pair:
    return attention, sdpa, qkv(kind)


@right
def fused_attention_in_four_layers(kind: dtype) -> Pair:
    return decoders(kind, 4, sdpa)


@right
def fused_attention_in_twelve_layers(kind: dtype) -> Pair:
    return decoders(kind, 12, sdpa)


@right
def attention_token_by_token(kind: dtype) -> Pair:
    def cached(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        rows = [attention(q[..., t : t + 1, :], k[..., : t + 1, :], v[..., : t + 1, :], offset=99) for t in range(16)]
        return torch.cat(rows, -2)

    return attention, cached, tuple(x[..., :16, :] for x in qkv(kind))


@right
def fused_layer_normalisation(kind: dtype) -> Pair:
    return layer_norm, fused_layer_norm, (randn(kind, 64, 96),)


@right
def fused_rms_norm(kind: dtype) -> Pair:
    def plain(x: Tensor, weight: Tensor) -> Tensor:
        return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight

    return plain, lambda x, w: F.rms_norm(x, w.shape, w, 1e-6), (randn(kind, 64, 96), randn(kind, 96))


@right
def batch_norm_after_a_bias(kind: dtype) -> Pair:
    def plain(m: Any, x: Tensor) -> Any:
        hidden = m.linear(x)
        return (hidden - hidden.mean(0)) / (hidden.var(0, correction=0) + 1e-5).sqrt()

    def fused(m: Any, x: Tensor) -> Tensor:
        return F.batch_norm(m.linear(x), None, None, training=True)

    return *twins(kind, lambda: {"linear": nn.Linear(32, 32)}, plain, fused), (randn(kind, 256, 32),)


@right
def channels_last(kind: dtype) -> Pair:
    runs = lambda m, x: m.net(x), lambda m, x: m.net(x.contiguous(memory_format=torch.channels_last))
    return *twins(kind, conv_net, *runs), (randn(kind, 4, 3, 16, 16),)


@right
def fused_cross_entropy(kind: dtype) -> Pair:
    return lambda x, y: (x.logsumexp(1) - x.gather(1, y[:, None])[:, 0]).mean(), F.cross_entropy, classified(kind)


@right
def softmax_by_hand(kind: dtype) -> Pair:
    def by_hand(x: Tensor) -> Tensor:
        weights = (x - x.amax(1, keepdim=True).detach()).exp()
        return weights / weights.sum(1, keepdim=True)

    return by_hand, partial(torch.softmax, dim=1), (randn(kind, 32, 200, scale=3),)


@right
def gelu_by_erf(kind: dtype) -> Pair:
    return F.gelu, lambda x: x / 2 * (1 + (x / math.sqrt(2)).erf()), (randn(kind, 64, 64, scale=3),)


@right
def sum_in_chunks(kind: dtype) -> Pair:
    values = torch.randn(20_000)
    return torch.sum, lambda x: x.view(100, -1).sum(1).sum(), ((values - values.mean()).to(kind),)


@right
def sum_in_float64(kind: dtype) -> Pair:
    return lambda x: x.sum(0), lambda x: x.double().sum(0).to(x.dtype), (randn(kind, 5000, 8),)


@right
def divergence_of_near_distributions(kind: dtype) -> Pair:
    def plain(a: Tensor, b: Tensor) -> Tensor:
        return (a.softmax(1) * (a.softmax(1) / b.softmax(1)).log()).sum()

    def fused(a: Tensor, b: Tensor) -> Tensor:
        return F.kl_div(b.log_softmax(1), a.log_softmax(1), log_target=True, reduction="sum")

    logits = randn(kind, 32, 100)
    return plain, fused, (logits, logits + randn(kind, 32, 100, scale=0.02))


@right
def distances_by_a_product(kind: dtype) -> Pair:
    def by_product(x: Tensor) -> Tensor:
        lengths = x.square().sum(1)
        return lengths[:, None] + lengths - 2 * x @ x.T

    return lambda x: (x[:, None] - x).square().sum(-1), by_product, (randn(kind, 64, 32),)


@right
def recurrence_as_a_product(kind: dtype) -> Pair:
    def loop(x: Tensor) -> Tensor:
        states = [x[0]]
        for row in x[1:]:
            states.append(0.9 * states[-1] + row)
        return torch.stack(states)

    def product(x: Tensor) -> Tensor:
        steps = torch.arange(len(x))
        return (0.9 ** (steps[:, None] - steps).clamp(min=0)).tril().to(x.dtype) @ x

    return loop, product, (randn(kind, 48, 16),)


@right
def relu_network_with_split_products(kind: dtype) -> Pair:
    def split(m: Any, x: Tensor) -> Any:
        halves = [a @ w.T for a, w in zip(x.chunk(2, 1), m.first.weight.chunk(2, 1), strict=True)]
        return m.second((halves[0] + halves[1] + m.first.bias).relu())

    def layers() -> dict[str, nn.Module]:
        return {"first": nn.Linear(64, 256), "second": nn.Linear(256, 8)}

    return *twins(kind, layers, lambda m, x: m.second(m.first(x).relu()), split), (randn(kind, 256, 64),)


@right
def maximum_among_equal_values(kind: dtype) -> Pair:
    return lambda x: x.max(1).values, lambda x: x.amax(1), ((torch.randn(32, 24) * 4).round().div(4).to(kind),)


@right
def activation_checkpointing(kind: dtype) -> Pair:
    runs = lambda m, x: m.net(x), lambda m, x: checkpoint(m.net, x, use_reentrant=True)
    net = lambda: {"net": nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))}  # noqa: E731
    return *twins(kind, net, *runs), (randn(kind, 8, 16).requires_grad_(),)


@right
def fused_adamw(kind: dtype) -> Pair:
    sides = partial(adamw_step, foreach=False), partial(adamw_step, fused=True)
    return *sides, weights_and_gradients(kind)


@right
def aligned_cross_entropy(kind: dtype) -> Pair:
    return partial(axe_loss, impl="reference"), axe_loss, sentences(kind)


@right
def ctc(kind: dtype) -> Pair:
    return partial(ctc_loss, impl="reference"), ctc_loss, sentences(kind)


@right
def hardest_triplets(kind: dtype) -> Pair:
    return partial(triplet_loss, impl="reference"), triplet_loss, (randn(kind, 48, 16), torch.arange(48) // 4)


@wrong
def last_row_unwritten(kind: dtype) -> Pair:
    return fused_layer_norm, lambda x: F.pad(fused_layer_norm(x[:-1]), (0, 0, 0, 1)), (randn(kind, 4097, 32),)


@wrong
def one_element_in_a_million(kind: dtype) -> Pair:
    def flawed(x: Tensor) -> Tensor:
        return x.sigmoid().index_fill(0, torch.tensor([len(x) - 1]), 0)

    return torch.sigmoid, flawed, (randn(kind, 1_000_000, scale=0.5),)


@wrong
def small_column_beside_a_large_one(kind: dtype) -> Pair:
    def features(x: Tensor, factor: float) -> Tensor:
        return torch.stack([x * 900, x.sigmoid() * factor], 1)

    return partial(features, factor=1e-3), partial(features, factor=2e-3), (randn(kind, 500),)


@wrong
def bias_dropped_beside_a_mask(kind: dtype) -> Pair:
    def scores(q: Tensor, k: Tensor, slope: float) -> Tensor:
        distance = (torch.arange(48)[:, None] - torch.arange(48)).to(q.dtype)
        return (q @ k.mT / 4 - slope * distance).masked_fill(distance < 0, -1e4)

    return partial(scores, slope=0.01), partial(scores, slope=0), qkv(kind)[:2]


@wrong
def tiny_output_with_the_wrong_sign(kind: dtype) -> Pair:
    return lambda w: 0.01 * w.square().mean(), lambda w: -0.01 * w.square().mean(), (randn(kind, 64, 64, scale=0.02),)


@wrong
def small_gate_without_a_gradient(kind: dtype) -> Pair:
    def layers() -> dict[str, Any]:
        return {"linear": nn.Linear(64, 64), "gate": nn.Parameter(torch.ones(()))}

    runs = lambda m, x: m.linear(x) + 1e-3 * m.gate * x, lambda m, x: m.linear(x) + 1e-3 * m.gate.detach() * x
    return *twins(kind, layers, *runs), (randn(kind, 64, 64),)


@wrong
def gradient_one_percent_too_large(kind: dtype) -> Pair:
    return F.cross_entropy, lambda x, y: F.cross_entropy(scaled_gradient(x, 1.01), y), classified(kind)


@wrong
def epsilon_outside_the_root(kind: dtype) -> Pair:
    return fused_layer_norm, partial(layer_norm, eps_inside=False), (randn(kind, 64, 96),)


@wrong
def unbiased_variance(kind: dtype) -> Pair:
    return fused_layer_norm, partial(layer_norm, correction=1), (randn(kind, 16, 1024),)


@wrong
def tanh_gelu_in_four_layers(kind: dtype) -> Pair:
    return decoders(kind, 4, sdpa, partial(F.gelu, approximate="tanh"))


@wrong
def attention_scale_off_in_four_layers(kind: dtype) -> Pair:
    return decoders(kind, 4, partial(attention, scale=1.015))


@wrong
def causal_mask_off_by_one(kind: dtype) -> Pair:
    return attention, partial(attention, offset=2), qkv(kind)


@wrong
def rotary_angles_in_bfloat16(kind: dtype) -> Pair:
    return rotate, partial(rotate, angle_dtype=torch.bfloat16), (randn(kind, 1, 300, 16),)


@wrong
def variance_that_cancels(kind: dtype) -> Pair:
    shift = 300 if kind == torch.float32 else 30
    sides = lambda x: x.var(1, correction=0), lambda x: x.square().mean(1) - x.mean(1).square()
    return *sides, (randn(kind, 64, 64) + shift,)


@wrong
def silently_lower_precision(kind: dtype) -> Pair:
    lower = torch.float16 if kind == torch.float32 else torch.float8_e4m3fn
    return (
        torch.matmul,
        lambda a, b: (a + (a.to(lower).to(a.dtype) - a).detach()) @ b,
        (qkv(kind)[0], randn(kind, 16, 16)),
    )


@wrong
def optimizer_without_weight_decay(kind: dtype) -> Pair:
    return adamw_step, partial(adamw_step, weight_decay=0), weights_and_gradients(kind)


@wrong
def class_weight_lost_in_the_backward_pass(kind: dtype) -> Pair:
    def weighted(z: Tensor, y: Tensor) -> Tensor:
        return ((1 + 4 * (y == 1)) * F.binary_cross_entropy_with_logits(z, y, reduction="none")).mean()

    fused = with_backward(weighted, lambda upstream, z, y: (upstream * (z.sigmoid() - y) / len(z), None))
    return weighted, fused, (randn(kind, 256).requires_grad_(), (torch.rand(256) < 0.3).to(kind))


@wrong
def mean_of_means_over_padding(kind: dtype) -> Pair:
    def in_parts(x: Tensor, y: Tensor) -> Tensor:
        return torch.stack(list(map(F.cross_entropy, x.chunk(4), y.chunk(4)))).mean()

    logits, labels = classified(kind)
    return F.cross_entropy, in_parts, (logits, labels.where(torch.arange(64) % 16 <= torch.arange(64) // 5, -100))


@wrong
def backward_pass_that_overwrites_its_input(kind: dtype) -> Pair:
    fused = with_backward(torch.sin, lambda upstream, x: x.data.copy_(upstream * x.cos()))
    return torch.sin, fused, (randn(kind, 16, 32),)


@wrong
def backward_pass_that_ignores_strides(kind: dtype) -> Pair:
    fused = with_backward(torch.sin, lambda upstream, x: upstream.as_strided(x.shape, x.stride()) * x.cos())
    return torch.sin, fused, (randn(kind, 16, 32),)


@wrong
def dropout_left_on_in_evaluation(kind: dtype) -> Pair:
    runs = lambda m, x: F.dropout(x, 0.1, m.training), lambda m, x: F.dropout(x, 0.1)
    return *twins(kind, dict, *runs), (randn(kind, 16, 32),)


@wrong
def table_cached_for_the_first_offset(kind: dtype) -> Pair:
    def cached(m: Any, x: Tensor, offset: int) -> Any:
        if m.table is None:
            m.table = (torch.arange(16) + offset).sin().to(x.dtype)
        return x + m.table

    def plain(m: Any, x: Tensor, offset: int) -> Tensor:
        return x + (torch.arange(16) + offset).sin().to(x.dtype)

    return *twins(kind, lambda: {"table": None}, plain, cached), [(randn(kind, 4, 16), offset) for offset in (0, 16)]


@wrong
def other_momentum_in_batch_norm(kind: dtype) -> Pair:
    return nn.BatchNorm1d(16).to(kind), nn.BatchNorm1d(16, momentum=0.11).to(kind), (randn(kind, 32, 16) + 1,)
