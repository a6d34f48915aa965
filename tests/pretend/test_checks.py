"""The checks, under a GPU's rules. The fixture `gpu` fails any test after which the card has asserted."""

import copy
import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fastexp import check_distribution, check_optimizers, check_pair, check_scaling
from fastexp.parity.arithmetic import Arithmetic
from fastexp.support.devices import allow_tf32, allows_tf32
from fastexp.support.operations import WouldAssert

check = partial(check_pair, time_s=0)


@pytest.fixture(autouse=True)
def _without_tf32():
    allow_tf32(False)
    yield
    torch.backends.fp32_precision = "none"
    allow_tf32(False)


def cross_entropy(logits, targets):
    kept = targets != -100
    return -(logits.log_softmax(1).gather(1, (targets * kept)[:, None])[:, 0] * kept).sum() / kept.sum()


def without_ignore_index(logits, targets):
    return -logits.log_softmax(1).gather(1, targets[:, None]).mean()


def classes(gpu):
    return torch.randn(12, 30, device=gpu), torch.randint(10, (12,), device=gpu)


@pytest.mark.parametrize("options", [{}, {"rtol": 1e-4}, {"explore": 600}])
def test_a_right_and_a_wrong_pair(gpu, options):
    assert check(F.cross_entropy, cross_entropy, classes(gpu), **options)
    assert check(F.cross_entropy, lambda *x: 1.01 * cross_entropy(*x), classes(gpu), **options).verdict == "different"


def test_a_change_of_the_inputs_is_named(gpu):
    assert check(torch.relu, torch.relu_, torch.randn(9, device=gpu)).difference.kind == "mutation"


def test_exploring_finds_a_missing_ignore_index_and_spares_the_card(gpu):
    result = check(F.cross_entropy, without_ignore_index, classes(gpu), explore=600)
    assert (result.difference.kind, result.difference.found) == ("exception", "WouldAssert")
    assert "-100" in result.reproduction


def test_exploring_gives_a_kernel_no_new_id(gpu):
    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, logits, targets):
            rows = targets.tolist()
            strays.extend(target for target in rows if not 0 <= target < logits.shape[1])
            ctx.hits = (torch.arange(logits.shape[1], device=gpu) == targets[:, None]).to(logits.dtype)
            return (logits * ctx.hits).sum(1)

        @staticmethod
        def backward(ctx, gradient):
            return gradient[:, None] * ctx.hits, None

    strays = []
    assert check(lambda x, y: -F.nll_loss(x, y, reduction="none"), Kernel.apply, classes(gpu), explore=600)
    assert check(Kernel.apply, Kernel.apply, classes(gpu), explore=600)
    assert not strays


def test_exploring_keeps_probabilities_and_token_ids_valid(gpu):
    chances = torch.rand(6, 5, device=gpu), torch.rand(6, 5, device=gpu)
    assert check(F.binary_cross_entropy, lambda *x: F.binary_cross_entropy(*x), chances, explore=600)
    model = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 4)).to(gpu)
    assert check(model, copy.deepcopy(model), torch.randint(20, (4, 6), device=gpu), explore=600)


class Tables(nn.Module):
    def __init__(self, remembers=False, sizes=(3, 50)):
        super().__init__()
        self.tables, self.remembers, self.known = nn.ModuleList(nn.Embedding(n, 4) for n in sizes), remembers, {}

    def forward(self, ids):
        if not (self.remembers and ids.shape in self.known):
            self.known[ids.shape] = ids.clone()
        return sum(table(column) for table, column in zip(self.tables, self.known[ids.shape].T, strict=True))


def test_ids_stay_in_their_own_columns(gpu):
    ids = torch.stack([torch.randint(3, (9,)), torch.randint(3, 50, (9,))], 1).to(gpu)
    result = check_pair(Tables().to(gpu), Tables().to(gpu), ids, time_s=0.01)
    assert result
    assert result.costs


def test_ids_that_may_move_still_show_a_stale_cache(gpu):
    sides = (Tables(remembers, (50, 50)).to(gpu) for remembers in (False, True))
    assert check(*sides, torch.randint(50, (9, 2), device=gpu)).verdict == "different"


def test_moved_weights_give_the_card_no_bad_probability(gpu):
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.ones(40))

        def forward(self, x):
            return F.binary_cross_entropy(x * self.scale, torch.ones_like(x))

    assert check(Scaled().to(gpu), Scaled().to(gpu), 0.9 + 0.05 * torch.rand(40, device=gpu))


class Block(nn.Module):
    def __init__(self, half=False, rate=0.3, attends=False, approximate="none"):
        super().__init__()
        self.first, self.second, self.half_precision = nn.Linear(16, 16), nn.Linear(16, 16), half
        self.rate, self.attends, self.approximate = rate, attends, approximate

    def forward(self, x):
        with torch.autocast(x.device.type, torch.bfloat16, enabled=self.half_precision):
            x = F.gelu(self.first(x), approximate=self.approximate)
            if self.attends:
                x = F.scaled_dot_product_attention(x, x, x, dropout_p=self.rate * self.training)
            return self.second(F.dropout(x, self.rate, self.training)).float()


@pytest.mark.parametrize("attends", [False, True])
def test_a_move_to_bfloat16_with_dropout(gpu, attends):
    x, reference = torch.randn(2, 2, 8, 16, device=gpu), Block(attends=attends).to(gpu)
    result = check(reference, Block(half=True, attends=attends).to(gpu), x, precision=torch.bfloat16)
    assert result.verdict == "equivalent", result
    wrong = Block(half=True, rate=0.4, attends=attends).to(gpu)
    assert check(reference, wrong, x, precision=torch.bfloat16).verdict == "different"


def test_float64_sees_another_formula_behind_dropout(cuda):
    def block(approximate, half, x):
        x = F.dropout(x.bfloat16() if half else x, 0.3)
        return F.gelu(x, approximate=approximate).float()

    sides = partial(block, "none", False), partial(block, "tanh", True)
    assert check(*sides, torch.randn(20, 16, device="cuda"), precision=torch.bfloat16).difference.kind == "formula"


class Recurrent(nn.Module):
    def __init__(self, by_hand):
        super().__init__()
        self.gru, self.by_hand = nn.GRU(4, 4), by_hand

    def forward(self, x):
        if not self.by_hand:
            return self.gru(x)[0]
        states = [torch.zeros_like(x[0])]
        for row in x:
            reset, keep, new = F.linear(row, self.gru.weight_ih_l0, self.gru.bias_ih_l0).chunk(3, 1)
            old = F.linear(states[-1], self.gru.weight_hh_l0, self.gru.bias_hh_l0).chunk(3, 1)
            new = (new + (reset + old[0]).sigmoid() * old[2]).tanh()
            states.append(new.lerp(states[-1], (keep + old[1]).sigmoid()))
        return torch.stack(states[1:])


@pytest.mark.parametrize("by_hand", [(True, False), (False, True)])
def test_a_recurrent_layer_against_a_loop(gpu, by_hand):
    result = check(*(Recurrent(flag).to(gpu) for flag in by_hand), torch.randn(5, 3, 4, device=gpu))
    assert result.verdict == "equivalent", result
    assert torch.backends.cudnn.enabled


class Attention(nn.Module):
    def __init__(self, by_hand):
        super().__init__()
        self.embedding, self.mixing, self.by_hand = nn.Embedding(20, 16), nn.Linear(16, 48), by_hand

    def forward(self, ids, mask):
        with torch.autocast(ids.device.type, torch.bfloat16):
            query, key, value = self.mixing(self.embedding(ids))[:, None].chunk(3, -1)
            if self.by_hand:
                return (query @ key.mT / 4).masked_fill(~mask, -math.inf).softmax(-1) @ value
            return F.scaled_dot_product_attention(query, key, value, mask)


@pytest.mark.parametrize("n_rows", [1, 3])
def test_the_noise_of_masked_attention_is_measured(gpu, n_rows):
    ids = torch.randint(20, (n_rows, 13), device=gpu)
    mask = (torch.arange(13, device=gpu) < 11).expand(n_rows, 1, 1, 13).contiguous()
    result = check(Attention(False).to(gpu), Attention(True).to(gpu), (ids, mask))
    assert result.verdict == "equivalent", result
    assert not any("could not be measured" in note for note in result.notes)


WAYS_TO_TF32 = {
    "flag": lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
    "precision": lambda: torch.set_float32_matmul_precision("high"),
    "matmul": lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
}


@pytest.mark.parametrize("way", WAYS_TO_TF32)
def test_tf32_is_allowed_for_however_it_was_set(cuda, way):
    inputs = torch.randn(20, 32, device="cuda"), torch.randn(32, 8, device="cuda")
    sides = lambda x, y: (x[..., None] * y).sum(1), torch.matmul
    assert not check(*sides, inputs).conditions
    WAYS_TO_TF32[way]()
    result = check(*sides, inputs)
    assert (result.verdict, result.conditions) == ("equivalent", ["at the precision of float16"])
    assert not check(torch.sin, lambda x: x.half().float().sin(), inputs[0])  # It has no product.
    assert allows_tf32("matmul")


def test_tf32_that_the_candidate_turns_on_for_itself(cuda):
    def product(x, y):
        allow_tf32(True)
        try:
            return x @ y
        finally:
            allow_tf32(False)

    result = check(torch.matmul, product, (torch.randn(20, 32, device="cuda"), torch.randn(32, 8, device="cuda")))
    assert (result.verdict, result.conditions) == ("equivalent", ["at the precision of float16"])


def test_calls_are_timed_by_events(cuda, card):
    def repeated(n, x):
        for _ in range(n):
            x = x + 0
        return x

    with torch.no_grad():
        result = check_pair(partial(repeated, 30), partial(repeated, 10), torch.randn(4, device="cuda"), time_s=0.01)
    assert result.costs.seconds == pytest.approx((0.03, 0.01))


def test_the_devices_generator_is_left_as_it_was(gpu):
    x, state = torch.randn(9, device=gpu), getattr(torch, gpu).get_rng_state()
    assert check(F.dropout, nn.Dropout(), x)
    assert getattr(torch, gpu).get_rng_state().equal(state)


def test_optimizers(gpu):
    model, adam = nn.Linear(6, 5).to(gpu), partial(torch.optim.Adam, foreach=False)
    assert check_optimizers(adam, partial(torch.optim.Adam, foreach=True), model, n_steps=12, time_s=0.01)
    assert check_optimizers(adam, partial(adam, eps=1e-5), model, n_steps=12, time_s=0).verdict == "different"


def test_distributions(gpu):
    def by_hand(rate, x):
        return x * (torch.rand_like(x) >= rate) / 0.5

    x = torch.randn(20, device=gpu).bfloat16()
    assert check_distribution(F.dropout, partial(by_hand, 0.5), x, n_draws=300, time_s=0.01)
    assert check_distribution(F.dropout, partial(by_hand, 0.3), x, n_draws=300, time_s=0).verdict == "different"


def test_scaling_and_datasets(gpu):
    assert check_scaling(torch.square, lambda x: x * x, lambda n: torch.randn(n, device=gpu), [4, 8], time_s=0.01)
    rows = torch.randn(9, 3, device=gpu)
    assert check(list(rows), list(rows * 3 / 3), ())
    assert check(list(rows), list(rows.flip(0)), ()).verdict == "different"


@pytest.mark.parametrize(
    ("use", "valid", "invalid"),
    [
        (lambda x, ids: x[:, ids], -3, -4),
        (lambda x, ids: x[x[:, 0] > -9, ids], 2, 3),
        (lambda x, ids: x.index_select(0, ids), 3, 4),
        (lambda x, ids: x.take(ids), -12, 12),
        (lambda x, ids: x.scatter_add(1, ids[None], x), 2, -1),
        (lambda x, ids: F.embedding(ids, x), 3, -1),
        (lambda x, ids: F.cross_entropy(x[:1], ids, reduction="sum"), -100, -1),
        (lambda x, ids: F.binary_cross_entropy(x[0, :1].sigmoid(), ids.float()), 1, 2),
    ],
)
def test_a_value_out_of_range_never_reaches_the_card(gpu, use, valid, invalid):
    x = torch.randn(4, 3, device=gpu)
    with Arithmetic():
        use(x, torch.tensor([valid], device=gpu))
        with pytest.raises(WouldAssert, match=f"got {invalid}"):
            use(x, torch.tensor([invalid], device=gpu))
