"""Right rewrites must pass, and planted bugs must not."""

import random
import time
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import nn

from fastexp import Call, InputError, check_pair
from fastexp.losses import mine_triplets, triplet_loss
from fastexp.samplers import BalancedSampler

check = partial(check_pair, time_s=0)


def classified(scale=1.0):
    generator = torch.Generator().manual_seed(0)
    return scale * torch.randn(32, 10, generator=generator), torch.randint(10, (32,), generator=generator)


def padded():
    return classified()[0], torch.arange(32) % 10 + 1


def mean_of_each(values, lengths):
    return torch.stack([row[:n].mean() for row, n in zip(values, lengths, strict=True)])


def batches(n_items, size):
    order = list(range(n_items))
    random.shuffle(order)
    for start in range(0, n_items, size):
        yield order[start : start + size]


def hardest_positives(points, labels, *, with_itself=False):
    same = (labels[:, None] == labels) & (with_itself | ~torch.eye(len(labels), dtype=torch.bool))
    return torch.cdist(points, points).where(same, -1).argmax(1)


class WrongSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return F.silu(x)

    @staticmethod
    def backward(ctx, upstream):
        return upstream * ctx.saved_tensors[0].sigmoid()


class FirstOnly(torch.autograd.Function):
    """Right, with no gradient for its targets."""

    @staticmethod
    def forward(ctx, x, targets):
        ctx.save_for_backward(x - targets)
        return (x - targets).square().sum()

    @staticmethod
    def backward(ctx, upstream):
        return 2 * upstream * ctx.saved_tensors[0], None


class ByHand(nn.Linear):
    def forward(self, x):
        return (x[:, None] * self.weight).sum(-1) + self.bias


class FrozenBias(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight, self.bias.detach())


class Checkpointed(nn.Linear):
    def forward(self, x):
        return torch.utils.checkpoint.checkpoint(
            lambda y: nn.Linear.forward(self, y).sin().sin(), x, use_reentrant=False
        )

    def plain(self, x):
        return super().forward(x).sin().sin()

    def detached(self, x):
        return F.linear(x, self.weight.detach(), self.bias).sin().sin()


FROZEN_NORM = nn.Sequential(nn.Linear(10, 4), nn.BatchNorm1d(4).eval())
LAYER = Checkpointed(10, 3)
DUPLICATES = (torch.tensor([[0.0, 0], [0, 0], [3, 4], [3, 4]]), torch.tensor([0, 0, 1, 1]))
RIGHT = {
    "checkpointing": (Checkpointed(10, 3).forward, LAYER.plain, classified()[0]),
    "a part in evaluation mode": (FROZEN_NORM, FROZEN_NORM, classified()[0]),
    "a parametrized layer": (
        *(nn.utils.parametrizations.weight_norm(nn.Linear(10, 3)) for _ in range(2)),
        classified()[0],
    ),
    "another order of keys": (
        lambda x: {"a": 2 * x, "b": x.sin()},
        lambda x: {"b": x.sin(), "a": x + x},
        classified()[0],
    ),
    "a loop outside autograd": (lambda x: [row.sum().item() for row in x], lambda x: x.sum(1), classified()[0]),
    "a generator to consume": (sum, lambda items: sum(list(items)), ((k for k in range(4)),)),
    "a distribution": (*[lambda x: torch.distributions.Normal(x, 1)] * 2, classified()[0]),
    "a reordered sum": (
        lambda x: x.sum(),
        lambda x: x.flip(0).sum(0).sum(),
        torch.randn(4000, 50, generator=torch.manual_seed(0)) + 1,
    ),
    "a fused form": (
        lambda x, y: -x.softmax(1).log()[torch.arange(len(y)), y].mean(),
        F.cross_entropy,
        [classified(), classified(5)],
    ),
    "another algorithm": (
        lambda x, k: F.conv1d(x[:, None], k.flip(0)[None, None], padding=9)[:, 0],
        lambda x, k: torch.fft.irfft(torch.fft.rfft(x, 19) * torch.fft.rfft(k, 19), 19),
        (classified()[0], classified()[0][0]),
    ),
    "a mask": (mean_of_each, lambda x, n: (x * (torch.arange(10) < n[:, None])).sum(1) / n, padded()),
    "dropout": (lambda x: F.dropout(x, 0.5), lambda x: x * F.dropout(torch.ones_like(x), 0.5), classified()[0]),
    "numpy": (
        lambda x: [float(np.dot(a, a)) for a in x],
        lambda x: np.einsum("ij,ij->i", x, x),
        np.linspace(0, 1, 60).reshape(6, 10),
    ),
    "a generator and an array": (batches, lambda n, size: np.array(list(batches(n, size))), (12, 4)),
    "a generator as an argument": (
        lambda g: g.random(3),
        lambda g: [g.random() for _ in range(3)],
        (np.random.default_rng(0),),
    ),
    "samplers": (partial(BalancedSampler, impl="reference"), BalancedSampler, (list("mississippi"), 2, 2)),
    "nested outputs": (
        lambda x: {"max": x.max(1), "n": len(x)},
        lambda x: {"n": 32, "max": (x.amax(1), x.argmax(1))},
        classified()[0],
    ),
    "modules": (nn.Linear(10, 3), ByHand(10, 3), classified()[0]),
    "batch statistics": (nn.BatchNorm1d(10), nn.BatchNorm1d(10), [classified()[0], classified(3)[0]]),
    "no gradient for targets": (
        partial(F.mse_loss, reduction="sum"),
        FirstOnly.apply,
        (classified()[0].requires_grad_(), classified(2)[0]),
    ),
    "a tie": (lambda x: x.max(0).values, lambda x: x.amax(0), torch.ones(3, 2)),
    "in place on both sides": (lambda x: x.add_(1), lambda x: x.sub_(-1), torch.arange(3)),
    "bfloat16": (lambda x: x.float().logsumexp(1), lambda x: x.float().exp().sum(1).log(), classified()[0].bfloat16()),
    "triplets": (partial(triplet_loss, impl="reference"), triplet_loss, [classified(), DUPLICATES]),
    "a miner": (hardest_positives, lambda x, y: mine_triplets(x, y).positives, DUPLICATES),
}
WRONG = {
    "other class weights": (
        nn.CrossEntropyLoss(torch.ones(10)),
        nn.CrossEntropyLoss(torch.arange(10.0)),
        classified(),
        "output is",
    ),
    "a failing backward pass": (
        lambda x: x.exp() + 1,
        lambda x: x.exp().add_(1),
        classified()[0],
        "the candidate raised RuntimeError",
    ),
    "an error beside a mask": (
        lambda x: x.masked_fill(x > 1, -1e9),
        lambda x: (x + 5).masked_fill(x > 1, -1e9),
        classified()[0],
        "output[",
    ),
    "a method": (LAYER.plain, LAYER.detached, classified()[0], "the gradient of weight"),
    "a lost imaginary part": (np.fft.fft, lambda x: np.fft.fft(x).real, np.arange(8.0), "output["),
    "a complex output's gradient": (
        torch.fft.rfft,
        lambda x: torch.fft.rfft(2 * x - x.detach()),
        classified()[0],
        "the gradient",
    ),
    "a frozen layer": (
        nn.Linear(10, 3),
        nn.Linear(10, 3).requires_grad_(False),
        classified()[0],
        "only in the reference",
    ),
    "a clamp on confident predictions": (
        F.cross_entropy,
        lambda x, y: F.nll_loss(x.softmax(1).clamp(min=1e-7).log(), y),
        [classified(), classified(8)],
        "on case 2: output is",
    ),
    "a right value with a wrong gradient": (F.silu, WrongSlope.apply, classified()[0], "the gradient of input[0]"),
    "a detached output": (
        torch.sin,
        lambda x: x.detach().sin(),
        classified()[0].requires_grad_(),
        "the gradient of input[0]",
    ),
    "a detached loss": (torch.norm, lambda x: x.norm().detach(), classified()[0], "the gradient of input[0]"),
    "a detached weight": (torch.mul, lambda x, w: x * w.detach(), (*[classified(k)[0] for k in (1, 2)],), "input[1]"),
    "a reused output": (np.sin, partial(np.sin, out=np.empty(9)), np.linspace(0, 1, 9), "reuses its output's memory"),
    "a mask off by one": (
        mean_of_each,
        lambda x, n: (x * (torch.arange(10) <= n[:, None])).sum(1) / n,
        padded(),
        "output[",
    ),
    "a mean over padding": (
        mean_of_each,
        lambda x, n: (x * (torch.arange(10) < n[:, None])).mean(1),
        padded(),
        "output[",
    ),
    "an overflow in float32": (F.softplus, lambda x: x.exp().log1p(), torch.tensor([1.0, 100]), "output[1] is inf"),
    "a gradient lost in float32": (
        torch.sin,
        lambda x: x.sin().detach() + ((x - x.detach()) * ((x.detach().cos() + 1e5) - 1e5)),
        classified()[0],
        "the gradient",
    ),
    "a dropped last item": (
        batches,
        lambda n, size: [b[:-1] if len(b) < size else b for b in batches(n, size)],
        (11, 4),
        "output[2] has shape (2,)",
    ),
    "a dropped last batch": (batches, lambda n, size: list(batches(n, size))[:-1], (11, 4), "only in the reference"),
    "an anchor as its own positive": (
        hardest_positives,
        partial(hardest_positives, with_itself=True),
        DUPLICATES,
        "output[0] is 0, but 1",
    ),
    "ids through float32": (
        lambda ids: ids.flip(0),
        lambda ids: ids.float().flip(0).long(),
        torch.tensor([5, 2**24 + 1]),
        "16777216",
    ),
    "float ids": (lambda ids: ids, lambda ids: ids.astype("float32"), np.array([2**24 + 1]), "16777216"),
    "float64 through float32": (
        np.cumsum,
        lambda x: x.astype("float32").cumsum().astype(float),
        np.linspace(0, 1, 99),
        "output[",
    ),
    "a frozen parameter": (nn.Linear(10, 3), FrozenBias(10, 3), classified()[0], "the gradient of bias"),
    "other running statistics": (nn.BatchNorm1d(10), nn.BatchNorm1d(10, momentum=0.2), classified()[0], "running_mean"),
    "a changed tensor": (torch.relu, torch.relu_, classified()[0], "the candidate changes its inputs"),
    "a changed list": (lambda x: x.sort() or x[0], min, ([3, 1, 2],), "the reference changes its inputs"),
    "an unseeded generator": (
        lambda: 0.5,
        lambda: np.random.default_rng().random(),
        (),
        "the candidate disagrees with itself",
    ),
    "an exception": (torch.sum, lambda x: x[99], torch.ones(3), "the candidate raised IndexError"),
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_rewrite_passes(name):
    assert check_pair(*RIGHT[name], time_s=1e-6)


@pytest.mark.parametrize("name", WRONG)
def test_a_planted_bug_is_found(name):
    *arguments, words = WRONG[name]
    result = check(*arguments)
    assert result.verdict == "different"
    assert words in repr(result)


def test_it_leaves_inputs_modules_and_generators_as_they_were():
    sides, x = (nn.BatchNorm1d(10), nn.BatchNorm1d(10)), classified()[0]
    state = torch.get_rng_state()
    assert check_pair(*sides, x, time_s=1e-6).gradients_of == ["input[0]", "the parameters"]
    assert not any([sides[0].running_mean.any(), sides[1].running_mean.any(), x.requires_grad, sides[1].weight.grad])
    assert torch.get_rng_state().equal(state)


def test_the_result_shows_the_worst_elements_and_takes_a_tolerance():
    arguments = (torch.clone, lambda x: x + torch.tensor([0, 0.01, 0, 0.03]), torch.ones(4))
    assert [line.split()[0] for line in str(check(*arguments)).splitlines()[2:]] == ["output[3]", "output[1]"]
    assert check(*arguments, rtol=0.02)


def test_costs_are_measured_for_tensors_and_arrays(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def side(seconds, allocate):
        def call():
            clock[0] += seconds
            return float(allocate(2**20).sum())

        return call

    costs = check_pair(side(3, torch.ones), side(2, np.ones), (), time_s=1e-6).costs
    assert (costs.seconds, costs.speedup) == ((3, 2), 1.5)
    assert costs.peak_mb == pytest.approx((4, 8), abs=0.2)


@pytest.mark.parametrize("inputs", [[], {"x": 1}])
def test_inputs_that_hold_no_case_are_refused(inputs):
    with pytest.raises(InputError, match="inputs"):
        check(abs, abs, inputs)


@pytest.mark.parametrize(
    ("options", "words"),
    [({"weights": "both"}, "weights must be"), ({"precision": "bf16"}, "precision must be"), ({"select": 0}, "select")],
)
def test_a_bad_option_is_named(options, words):
    with pytest.raises(InputError, match=words):
        check(abs, abs, (1,), **options)


def test_a_difference_has_fields():
    difference = check(lambda x: {"y": x}, lambda x: {"y": x + (x == 5)}, torch.arange(6.0).view(2, 3)).difference
    assert (difference.kind, difference.role, difference.path) == ("value", "output", "output['y']")
    assert (difference.index, difference.expected, difference.found) == ((1, 2), 5, 6)
    shapes = check(torch.clone, torch.flatten, torch.ones(2, 3)).difference
    assert (shapes.kind, shapes.expected, shapes.found) == ("shape", (2, 3), (6,))


def scaled(x, *, scale, shift=0):
    return x * scale + shift


@pytest.mark.parametrize(
    "inputs", [Call(torch.ones(3), scale=2), {"x": torch.ones(3), "scale": 2}, [{"x": torch.ones(3), "scale": 2}]]
)
def test_keywords_reach_both_sides(inputs):
    assert check(scaled, lambda x, scale: x + x, inputs)
    assert not check(scaled, lambda x, scale: x, inputs)


def test_a_dict_or_a_list_stays_one_argument_for_a_function_of_one():
    assert check(lambda batch: batch["x"], lambda batch: +batch["x"], [{"x": torch.ones(2)}]).n_cases == 1
    assert check(lambda rows: torch.stack(rows), lambda rows: torch.vstack(rows), [[torch.ones(2), torch.ones(2)]])


def test_select_leaves_out_what_does_not_matter():
    sides = [partial(torch.masked_fill, mask=torch.arange(9) > 6, value=fill) for fill in (-1e9, -torch.inf)]
    assert not check(*sides, torch.randn(9))
    assert check(*sides, torch.randn(9), select=lambda scores: scores[:7])


def test_a_deliberate_move_to_bfloat16_needs_precision():
    def mixed(x, factor=1.0):
        with torch.autocast("cpu", torch.bfloat16):
            return (x @ x.T).float() * factor

    arguments = lambda x: x @ x.T, mixed, classified()[0]
    refused = check_pair(*arguments, time_s=1e-6)
    assert not refused
    assert refused.costs.seconds[1] > 0
    assert " ms " in str(refused)
    assert "as fast" not in str(refused)
    assert "at the precision of bfloat16" in str(check(*arguments, precision=torch.bfloat16)).splitlines()[0]
    assert not check(arguments[0], partial(mixed, factor=1.002), arguments[2], precision=torch.bfloat16)


@pytest.mark.parametrize(
    ("given", "cast", "words"),
    [
        (torch.float32, torch.float64, None),
        (torch.bfloat16, torch.float32, None),
        (torch.int64, torch.float32, None),
        (torch.bool, torch.int64, None),
        (torch.float64, torch.float32, "at the precision of float32"),
        (torch.int64, torch.int32, "has dtype int32"),
    ],
)
def test_dtypes(given, cast, words):
    result = check(torch.clone, lambda x: x.to(cast), (3 * classified()[0]).to(given))
    assert result.difference.kind == "dtype" if words is None else result and words in str(result)


def test_pythons_numbers_have_no_width():
    result = check(lambda x: x.sum(), lambda x: x.flip(0).sum().item(), classified()[0], allow=["gradients"])
    assert result
    assert check(lambda x: x.sum().item(), lambda x: x.flip(0).sum(), classified()[0]).conditions == []
