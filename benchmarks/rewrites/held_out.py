"""The rewrites that were written after the rule's constants were frozen. Nothing is to be tuned on these."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, dtype, nn

from benchmarks.rewrites import Pair, randn, right, twins, with_backward, wrong


def online_attention(q: Tensor, k: Tensor, v: Tensor, *, rescales: bool = True) -> Tensor:
    """Block by block, with a running maximum, as flash attention does."""
    peak, total, mixed = q.new_full((len(q), 1), -1e4), q.new_zeros(len(q), 1), torch.zeros_like(q)
    for keys, values in zip(k.split(16), v.split(16), strict=True):
        scores = q @ keys.T / 4
        higher = torch.maximum(peak, scores.amax(1, keepdim=True)).detach()
        weights, decay = (scores - higher).exp(), (peak - higher).exp()
        total = total * decay + weights.sum(1, keepdim=True)
        mixed, peak = (mixed * decay if rescales else mixed) + weights @ values, higher
    return mixed / total


def whole_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return (q @ k.T / 4).softmax(1) @ v


def grouped_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1))


def grouped_heads(kind: dtype) -> tuple[Tensor, ...]:
    return randn(kind, 2, 4, 20, 16), randn(kind, 2, 2, 20, 16), randn(kind, 2, 2, 20, 16)


def experts() -> dict[str, nn.Module]:
    return {"router": nn.Linear(16, 4), "experts": nn.ModuleList(nn.Linear(16, 16) for _ in range(4))}


def all_experts(m: Any, x: Tensor) -> Any:
    gates, chosen = m.router(x).softmax(1).topk(2)
    outputs = torch.stack([expert(x) for expert in m.experts], 1)
    return (outputs * x.new_zeros(len(x), 4).scatter(1, chosen, gates)[..., None]).sum(1)


def routed_experts(m: Any, x: Tensor, capacity: int | None = None) -> Tensor:
    gates, chosen = m.router(x).softmax(1).topk(2)
    total = torch.zeros_like(x)
    for number, expert in enumerate(m.experts):
        rows, slots = (chosen == number).nonzero()[:capacity].T
        total = total.index_add(0, rows, expert(x[rows]) * gates[rows, slots, None])
    return total


def smoothed_loss(logits: Tensor, labels: Tensor, others: int = 0) -> Tensor:
    costs = -logits.log_softmax(1)
    return (0.9 * costs.gather(1, labels[:, None])[:, 0] + 0.1 * costs.sum(1) / (logits.shape[1] - others)).mean()


def swiglu(gate: Tensor, value: Tensor) -> Tensor:
    return F.silu(gate) * value


def swiglu_backward(upstream: Tensor, gate: Tensor, value: Tensor, term: float = 1.0) -> tuple[Tensor, Tensor]:
    s = gate.sigmoid()
    return upstream * value * s * (1 + term * gate * (1 - s)), upstream * gate * s


def padded_rows(kind: dtype) -> tuple[Tensor, Tensor]:
    return randn(kind, 12, 30, 8), torch.randint(5, 31, (12,))


def pooled_one_by_one(x: Tensor, lengths: Tensor) -> Tensor:
    return torch.stack([row[:n].mean(0) for row, n in zip(x, lengths, strict=True)])


def pooled_by_mask(x: Tensor, lengths: Tensor, eps: float = 0.0) -> Tensor:
    real: Tensor = torch.arange(30) < lengths[:, None]
    return torch.div((x * real[..., None]).sum(1), (lengths[:, None] + eps).to(x.dtype))


def adapter() -> dict[str, nn.Module]:
    return {"base": nn.Linear(32, 32), "down": nn.Linear(32, 4, bias=False), "up": nn.Linear(4, 32, bias=False)}


def with_adapter(m: Any, x: Tensor) -> Any:
    return m.base(x) + 2 * m.up(m.down(x))


def merged_adapter(m: Any, x: Tensor, scale: float = 2.0) -> Tensor:
    return F.linear(x, m.base.weight + scale * m.up.weight @ m.down.weight, m.base.bias)


def group_norm(x: Tensor, eps: float = 1e-5) -> Tensor:
    groups = x.view(len(x), 4, -1)
    centred = groups - groups.mean(-1, keepdim=True)
    return (centred * (centred.square().mean(-1, keepdim=True) + eps).rsqrt()).view_as(x)


@right
def online_softmax(kind: dtype) -> Pair:
    return whole_attention, online_attention, tuple(randn(kind, 64, 16) for _ in range(3))


@right
def grouped_query_attention(kind: dtype) -> Pair:
    return grouped_attention, partial(F.scaled_dot_product_attention, enable_gqa=True), grouped_heads(kind)


@right
def experts_on_their_own_rows(kind: dtype) -> Pair:
    return *twins(kind, experts, all_experts, routed_experts), (randn(kind, 64, 16),)


@right
def fused_label_smoothing(kind: dtype) -> Pair:
    inputs = randn(kind, 48, 500), torch.randint(500, (48,))
    return smoothed_loss, partial(F.cross_entropy, label_smoothing=0.1), inputs


@right
def fused_swiglu(kind: dtype) -> Pair:
    return swiglu, with_backward(swiglu, swiglu_backward), (randn(kind, 40, 64, scale=2), randn(kind, 40, 64))


@right
def pooling_by_a_mask(kind: dtype) -> Pair:
    return pooled_one_by_one, pooled_by_mask, padded_rows(kind)


@right
def merged_low_rank_adapter(kind: dtype) -> Pair:
    return *twins(kind, adapter, with_adapter, merged_adapter), (randn(kind, 24, 32),)


@right
def fused_group_norm(kind: dtype) -> Pair:
    return group_norm, partial(F.group_norm, num_groups=4), (randn(kind, 4, 8, 10, 10) + 1,)


@right
def convolution_as_a_product(kind: dtype) -> Pair:
    def unfolded(x: Tensor, weight: Tensor) -> Tensor:
        return (weight.flatten(1) @ F.unfold(x, 3)).view(2, 8, 10, 10)

    return unfolded, F.conv2d, (randn(kind, 2, 6, 12, 12), randn(kind, 8, 6, 3, 3, scale=0.2))


@right
def output_layer_and_loss_in_chunks(kind: dtype) -> Pair:
    def in_chunks(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        parts = zip(x.split(20), labels.split(20), strict=True)
        return torch.stack([F.cross_entropy(a @ weight.T, b, reduction="sum") for a, b in parts]).sum() / len(x)

    inputs = randn(kind, 70, 32), randn(kind, 400, 32, scale=0.2), torch.randint(400, (70,))
    return lambda x, weight, labels: F.cross_entropy(x @ weight.T, labels), in_chunks, inputs


@right
def linear_attention_reassociated(kind: dtype) -> Pair:
    inputs = tuple(randn(kind, 96, 16, scale=0.5) for _ in range(3))
    return lambda q, k, v: (q @ k.T) @ v, lambda q, k, v: q @ (k.T @ v), inputs


@right
def cosine_similarity_by_unit_rows(kind: dtype) -> Pair:
    sides = lambda a, b: F.cosine_similarity(a[:, None], b, dim=-1), lambda a, b: F.normalize(a) @ F.normalize(b).T
    return *sides, (randn(kind, 30, 48), randn(kind, 20, 48))


@right
def embedding_bag(kind: dtype) -> Pair:
    sides = lambda table, ids: table[ids].mean(1), lambda table, ids: F.embedding_bag(ids, table, mode="mean")
    return *sides, (randn(kind, 200, 16), torch.randint(200, (50, 7)))


@wrong
def online_softmax_without_rescaling(kind: dtype) -> Pair:
    return whole_attention, partial(online_attention, rescales=False), tuple(randn(kind, 64, 16) for _ in range(3))


@wrong
def groups_tiled_and_not_interleaved(kind: dtype) -> Pair:
    def tiled(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k.repeat(1, 2, 1, 1), v.repeat(1, 2, 1, 1))

    return grouped_attention, tiled, grouped_heads(kind)


@wrong
def tokens_dropped_at_an_experts_capacity(kind: dtype) -> Pair:
    return *twins(kind, experts, all_experts, partial(routed_experts, capacity=31)), (randn(kind, 64, 16),)


@wrong
def smoothing_over_one_class_fewer(kind: dtype) -> Pair:
    inputs = randn(kind, 48, 500), torch.randint(500, (48,))
    return partial(F.cross_entropy, label_smoothing=0.1), partial(smoothed_loss, others=1), inputs


@wrong
def term_missing_from_a_backward_pass(kind: dtype) -> Pair:
    fused = with_backward(swiglu, partial(swiglu_backward, term=0.0))
    return swiglu, fused, (randn(kind, 40, 64, scale=0.02), randn(kind, 40, 64))


@wrong
def epsilon_added_to_a_count(kind: dtype) -> Pair:
    return pooled_one_by_one, partial(pooled_by_mask, eps=1e-3), padded_rows(kind)


@wrong
def adapter_unscaled_without_gradients(kind: dtype) -> Pair:
    def merged(m: Any, x: Tensor) -> Tensor:
        return merged_adapter(m, x, 2.0 if torch.is_grad_enabled() else 1.0)

    return *twins(kind, adapter, with_adapter, merged), (randn(kind, 24, 32),)


@wrong
def other_epsilon_in_group_norm(kind: dtype) -> Pair:
    return partial(F.group_norm, num_groups=4), partial(group_norm, eps=1e-6), (randn(kind, 4, 8, 10, 10, scale=0.3),)


@wrong
def repeated_ids_lose_their_gradient(kind: dtype) -> Pair:
    fused = with_backward(
        lambda table, ids: table[ids],
        lambda upstream, table, ids: (torch.zeros_like(table).index_put((ids,), upstream), None),
    )
    ids = torch.randperm(500)[:100]
    return lambda table, ids: table[ids], fused, (randn(kind, 500, 16), torch.cat([ids, ids[:1]]))


@wrong
def soft_cap_left_out(kind: dtype) -> Pair:
    inputs = randn(kind, 48, 200, scale=2), torch.randint(200, (48,))
    return lambda x, y: F.cross_entropy(50 * (x / 50).tanh(), y), F.cross_entropy, inputs


@wrong
def running_sum_in_the_inputs_lowest_precision(kind: dtype) -> Pair:
    lower = torch.float16 if kind == torch.float32 else kind

    def one_by_one(x: Tensor) -> Tensor:
        return sum(x.to(lower), x.new_zeros(32, dtype=lower)).to(x.dtype)

    return lambda x: x.sum(0), one_by_one, (torch.rand(4000, 32).to(kind),)


@wrong
def workspace_shared_between_calls(kind: dtype) -> Pair:
    workspace = torch.empty(16, 32, dtype=kind)

    def forward(x: Tensor) -> Tensor:
        workspace.copy_(x.cos())
        return x.sin()

    return torch.sin, with_backward(forward, lambda upstream, x: upstream * workspace), (randn(kind, 16, 32),)


@wrong
def corners_aligned_in_resizing(kind: dtype) -> Pair:
    resize = partial(F.interpolate, scale_factor=2, mode="linear")
    wave = (torch.arange(600) * math.pi / 150 + torch.rand(2, 2, 1)).sin()
    return resize, partial(resize, align_corners=True), (wave.to(kind),)
