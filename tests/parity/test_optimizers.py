"""`check_optimizers` judges the update, which the weights would hide."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adagrad, Adam, AdamW, RMSprop

from fastexp import InputError, check_optimizers, check_pair

check = partial(check_optimizers, n_steps=30, time_s=0)


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(24, 16), nn.LayerNorm(16))


class Momentum:
    """No torch Optimizer, with another name and scale for its state."""

    def __init__(self, parameters, lr=0.1):
        self.parameters, self.lr = parameters, lr
        self.state = {p: {"velocity": torch.zeros_like(p)} for p in parameters}

    @torch.no_grad()
    def step(self):
        for p in (p for p in self.parameters if p.grad is not None):
            p -= self.state[p]["velocity"].mul_(0.9).add_(self.lr * p.grad)


class Hooked(AdamW):
    def __init__(self, parameters, hook):
        super().__init__(parameters)
        self.hook, self.n_steps = hook, 0

    def step(self):
        self.n_steps += 1
        self.hook(self, self.param_groups[0])
        super().step()


@pytest.mark.parametrize(
    ("reference", "candidate", "dtype"),
    [
        (partial(AdamW, foreach=False), partial(AdamW, fused=True), torch.float32),
        (partial(AdamW, lr=2e-5), partial(AdamW, lr=2e-5, foreach=True), torch.bfloat16),
        (
            partial(SGD, momentum=0.9, nesterov=True),
            partial(SGD, momentum=0.9, nesterov=True, fused=True),
            torch.float64,
        ),
        (partial(RMSprop, centered=True), partial(RMSprop, centered=True, foreach=True), torch.float32),
        (partial(SGD, lr=0.1, momentum=0.9), Momentum, torch.float32),
    ],
)
def test_right_rewrites_pass_and_leave_the_model_alone(model, reference, candidate, dtype):
    before = [weight.clone() for weight in model.to(dtype).parameters()]
    result = check(reference, candidate, model)
    assert "The same on 30 step(s)" in str(result)
    assert all(map(torch.equal, before, model.parameters()))


@pytest.mark.parametrize(
    ("reference", "candidate", "words"),
    [
        (AdamW, partial(AdamW, weight_decay=0), "step 1: the update"),
        (partial(AdamW, lr=2e-5), partial(AdamW, lr=2e-5, weight_decay=0), "the update"),
        (partial(AdamW, lr=2e-5), partial(AdamW, lr=2e-5, betas=(0.9, 0.99)), "exp_avg_sq"),
        (partial(AdamW, lr=5e-5), partial(AdamW, lr=0), "step 1: the update"),
        (partial(Adam, weight_decay=0.01), AdamW, "step 1"),
        (Adam, partial(Adam, eps=1e-7), "the update"),
        (Adam, partial(Adam, amsgrad=True), "the update"),
        (AdamW, partial(Hooked, hook=lambda _, group: group.update(lr=1e-3)), "learning rate in param_groups"),
        (AdamW, partial(Hooked, hook=lambda self, group: self.n_steps > 24 and group.update(eps=1e-3)), "step 25"),
        (AdamW, partial(Hooked, hook=lambda _, group: nn.utils.clip_grad_norm_(group["params"], 100)), "step 11"),
        (AdamW, partial(Hooked, hook=lambda *_: 1 / 0), "raised ZeroDivisionError"),
    ],
)
def test_wrong_rewrites_are_named(model, reference, candidate, words):
    result = check(reference, candidate, model)
    assert not result
    assert words in str(result)


def test_sparse_tables_get_sparse_gradients():
    assert check(torch.optim.SparseAdam, torch.optim.SparseAdam, nn.Embedding(20, 4, sparse=True))
    assert not check(Adagrad, partial(Adagrad, lr=0.0101), nn.Embedding(20, 4, sparse=True))


def test_notes_and_the_memory_of_the_state():
    result = check(partial(SGD, lr=0.1, momentum=0.9), Momentum, [torch.randn(256, 1024)], n_steps=2, time_s=1e-3)
    assert "momentum_buffer, velocity has no counterpart" in str(result)
    assert result.costs.peak_mb == pytest.approx((1, 2), abs=0.05)


def test_moving_a_frozen_weight_is_a_difference(model):
    def fill(optimizer, group):
        for parameter in (p for p in group["params"] if p.grad is None):
            parameter.grad = torch.zeros_like(parameter)

    assert "when a parameter has no gradient" in str(check(AdamW, partial(Hooked, hook=fill), model).difference)
    assert check(AdamW, AdamW, model).verdict == "identical"


def test_misuse_is_named(model):
    for maker, words in [
        (SGD(model.parameters()), "must take parameters"),
        (lambda _: SGD(model.parameters()), "not the model's own"),
        (list, "no step method"),
        (torch.optim.LBFGS, "closure"),
    ]:
        with pytest.raises(InputError, match=words):
            check(SGD, maker, model)
    with pytest.raises(InputError, match="check_optimizers"):
        check_pair(SGD(model.parameters()), SGD(model.parameters()), ())
