"""The three answers, weights that move, and references that refuse what the check adds."""

import copy
import json
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical
from torch.utils.checkpoint import checkpoint

from benchmarks.rewrites import Layers, scaled_gradient, twins, with_backward
from fastexp import InputError, check_pair
from fastexp.parity import rounding

check = partial(check_pair, time_s=0)
X = torch.randn(4, 8, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=["small", "large"])
def size(request, monkeypatch):
    """A large call leaves reruns out, and must get the same answers."""
    monkeypatch.setattr(rounding, "LARGE", 0 if request.param == "large" else rounding.LARGE)


def linears(*runs, **more):
    return twins(torch.float32, lambda: {"layer": nn.Linear(8, 8), **copy.deepcopy(more)}, *runs)


def product():
    first, second, joined = nn.Linear(8, 7, bias=False), nn.Linear(7, 3, bias=False), nn.Linear(8, 3, bias=False)
    joined.weight.data = second.weight.data @ first.weight.data
    return nn.Sequential(first, second), joined, X


def traced(*layers):
    model = nn.Sequential(nn.Linear(8, 8), *layers).eval()
    return model, torch.export.export(model, (X,)).module(), X


def dropping(m, x):
    return F.dropout(m.layer(x), 0.1, m.training)


def dropping_too_much(m, x):
    return m.layer(x) * (torch.rand(x.shape) < 0.1 if m.training else 1)


GAPS = {
    "no_output": lambda: (lambda x: None, lambda x: x.sum() and None, X),
    "outputs": lambda: (*[lambda x: (x + 1, lambda: x)] * 2, X),
    "gradients": lambda: (lambda x: x.sum(1), lambda x: x.numpy().sum(1), X),
    "gradients of labels": lambda: (torch.mul, lambda x, y: x * y.detach(), (X, X.sign())),
    "parameters": product,
    "training_mode that raises": lambda: (nn.BatchNorm1d(8).eval(), nn.BatchNorm1d(8).eval(), X[:1]),
    "training_mode with other draws": lambda: (*(m.eval() for m in linears(dropping, dropping_too_much)), X),
    "training_mode of an exported module": lambda: traced(nn.Dropout()),
}


@pytest.mark.parametrize("name", GAPS)
def test_a_gap_is_no_pass_until_it_is_allowed(name):
    arguments, gap = GAPS[name](), name.split()[0]
    result = check(*arguments)
    assert (bool(result), result.verdict, result.difference) == (False, "unsettled", None)
    assert f"allow=['{gap}']" in str(result)
    assert (
        json.loads(result.to_json())["gaps"]
        == [gap]
        == [x.name for x in pickle.loads(pickle.dumps(result)).not_compared]
    )
    assert not check(*arguments, allow=["time_limit"])
    assert check(*arguments, allow=[gap]).verdict == "equivalent"
    if "no_grad" in str(result):
        with torch.no_grad():
            assert check(*arguments)


def test_allowing_hides_no_difference_and_takes_only_known_names():
    assert check(lambda x: x.sum(1), lambda x: x.numpy().mean(1), X, allow=["gradients"]).verdict == "different"
    with pytest.raises(InputError, match="Did you mean gradients"):
        check(abs, abs, X, allow=["gradient"])


def test_what_has_nothing_to_compare_is_no_gap():
    assert check(lambda x: (x[:0], x.sum() * 0.3), lambda x: (x[:0], (x * 0.3).sum()), X).verdict == "equivalent"
    assert check(torch.sin, torch.sin, [X[:0], X]).verdict == "identical"
    assert check(*traced(nn.Tanh())).verdict == "identical"


def test_a_reference_is_not_blamed_for_gradients_that_it_cannot_give():
    def step(x, at_zero):
        return torch.where(x == 0, at_zero, (x > 0).to(x.dtype))

    assert check(torch.heaviside, step, (X, X.abs())).gradients_of == []
    assert check(*linears(*[lambda m, x: m.layer(x).heaviside(x)] * 2), X)
    assert check(torch.special.zeta, torch.special.zeta, (X.abs() + 2, X.abs())).gradients_of == ["input[1]"]


def test_a_mode_that_refuses_an_inputs_gradient_is_still_compared():
    def run(m, x, factor=1.0):
        x = x[:, None]
        if m.training:
            x.requires_grad = True
        return scaled_gradient(m.layer(x), factor if m.training else 1.0)

    assert check(*(m.eval() for m in linears(run, run)), X)
    assert "in training mode" in str(check(*(m.eval() for m in linears(run, partial(run, factor=0.5))), X).difference)


def test_an_output_that_cannot_be_iterated_is_compared_by_its_attributes():
    class Cache:
        __slots__ = ("state",)

        def __init__(self, state):
            self.state = state

        def __iter__(self):
            return self.keys

    assert check(Cache, Cache, X)
    assert check(Cache, lambda x: Cache(2 * x), X).difference.path == "output['state']"


@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad])
def test_a_fault_behind_a_new_norms_ones_and_zeros(context, size):
    class Wrong(nn.LayerNorm):
        def forward(self, x):
            return (F.layer_norm(x, [8]) + self.bias) * self.weight

    with context():
        assert "after an update of the weights" in str(check(nn.LayerNorm(8), Wrong(8), X).difference)
        assert check(nn.LayerNorm(8), nn.LayerNorm(8), X)


def test_a_fault_behind_an_adapters_zeros(size):
    up = nn.Linear(8, 8, bias=False)
    nn.init.zeros_(up.weight)
    sides = linears(lambda m, x: x + m.up(m.layer(x)), lambda m, x: x + m.up(scaled_gradient(m.layer(x), 2)), up=up)
    assert "after an update of the weights, the gradient" in str(check(*sides, X).difference)
    assert not sides[1].up.weight.any()


@pytest.mark.parametrize("key", [None, "version", "training"])
def test_a_cache_of_weights_must_notice_an_update(key, size):
    def cached(m, x):
        if torch.is_grad_enabled() or m.training:
            m.cache = {} if key == "training" else m.cache
            return x @ m.layer.weight.tanh()
        return x @ m.cache.setdefault(key == "version" and m.layer.weight._version, m.layer.weight.tanh())

    sides = [m.eval() for m in linears(lambda m, x: x @ m.layer.weight.tanh(), cached, cache={})]
    result = check(*sides, X)
    assert result if key else "after an update of the weights and without gradients" in str(result.difference)


def test_weights_that_were_folded_for_inference_are_not_moved():
    def folded(m, x):
        return F.linear(F.layer_norm(x, [8]), m.layer.weight, m.layer.bias)

    with torch.no_grad():
        assert check(*linears(lambda m, x: m.layer(m.norm(x)), folded, norm=nn.LayerNorm(8)), X)


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
@pytest.mark.parametrize("factor", [1.0, 0.5])
def test_split_weights_and_their_zero_biases_are_paired(order, factor):
    whole, parts = nn.Linear(8, 16), nn.ModuleList(nn.Linear(8, 8) for _ in order)
    nn.init.zeros_(whole.bias)
    for k, weight, bias in zip(order, whole.weight.chunk(2), whole.bias.chunk(2), strict=True):
        parts[k].load_state_dict({"weight": weight, "bias": bias})

    def split(m, x):
        q, k = (F.linear(x, scaled_gradient(m.parts[k].weight, factor), m.parts[k].bias) for k in order)
        return q * k.sin()

    result = check(Layers(lambda m, x: m.qk(x)[:, :8] * m.qk(x)[:, 8:].sin(), qk=whole), Layers(split, parts=parts), X)
    assert result if factor == 1 else result.difference.path == "qk.weight"


def test_a_wrong_guess_of_the_order_is_no_difference():
    def norms(*names):
        return Layers(
            lambda m, x: getattr(m, min(names))(x) * getattr(m, max(names))(x).sin(),
            **{name: nn.LayerNorm(8) for name in names},
        )

    assert check(norms("a", "b"), norms("c", "d"), X)
    assert [gap.name for gap in check(norms("a", "b"), norms("d", "c"), X).not_compared] == ["parameters"]


@pytest.mark.skipif(not hasattr(torch.jit, "freeze"), reason="This torch no longer freezes modules")
def test_a_frozen_torchscript_module():
    model = nn.Sequential(nn.Linear(8, 8)).eval()
    with torch.no_grad():
        assert check(model, torch.jit.freeze(torch.jit.script(model)), X)


def test_a_layer_that_only_the_candidate_trains():
    reference, candidate = linears(*[lambda m, x: m.layer(x)] * 2)
    reference.layer.weight.requires_grad_(False)
    assert "layer.weight requires a gradient only in the candidate" in str(check(reference, candidate, X).difference)


def test_an_auxiliary_loss_in_an_attribute():
    def run(m, x, factor=1, name="balance"):
        setattr(m, name, factor * m.layer(x).square().mean())
        return m.layer(x)

    assert check(*linears(run, partial(run, factor=2)), X).difference.path == "balance"
    assert check(*linears(run, partial(run, name="other")), X)


def test_masks_that_are_not_replayed_are_a_difference_and_no_gap():
    def run(m, x):
        return checkpoint(partial(dropping, m), x, use_reentrant=False, preserve_rng_state=False)

    assert "recomputed forward pass" in str(check(*(m.eval() for m in linears(dropping, run)), X).difference)


def test_distributions_are_compared_whichever_parameter_they_were_given():
    assert check(lambda x: Categorical(probs=x.softmax(1)), lambda x: Categorical(logits=x), X)


def test_a_pole_excuses_no_error_elsewhere():
    x = torch.linspace(-1, 1, 400).view(20, 20).bfloat16()
    assert check(torch.atanh, lambda x: scaled_gradient(x, 0.8).atanh(), x).verdict == "different"


def test_a_probability_of_one_does_not_keep_float64_away():
    inputs = torch.rand(4, 50).clamp(max=0.9).bfloat16(), (2 * torch.rand(4, 50)).clamp(max=1).bfloat16()
    assert check(F.binary_cross_entropy, lambda *x: F.binary_cross_entropy(*x) * 1.001, inputs).verdict == "different"


def test_random_code_has_its_formula_compared_too():
    sides = lambda x: x + torch.randn_like(x), lambda x: (x + torch.randn_like(x)) * 1.001
    assert check(*sides, X.bfloat16()).difference.kind == "formula"


def test_faults_of_a_backward_function_are_found_at_any_size(size):
    assert "not contiguous" in str(
        check(
            torch.sin, with_backward(torch.sin, lambda g, x: g.as_strided(x.shape, x.stride()) * x.cos()), X
        ).difference
    )
    assert check(partial(F.gelu), partial(F.gelu, approximate="tanh"), X.bfloat16()).difference.kind == "formula"
    assert check(lambda x: x * x.sigmoid(), F.silu, X).verdict == "equivalent"


@pytest.mark.parametrize("is_sparse", [True, False])
def test_sparse_gradients_are_compared_by_their_rows(is_sparse, monkeypatch):
    def tables(factor):
        reference = Layers(lambda m, ids: m.table(ids), table=nn.Embedding(1000, 4, sparse=True))
        scales = torch.tensor([[1], [factor], [1]])
        return reference, Layers(
            lambda m, ids: scaled_gradient(m.table(ids), scales), table=nn.Embedding(1000, 4, sparse=is_sparse)
        )

    def to_dense(tensor):
        assert not tensor.is_sparse
        return tensor

    monkeypatch.setattr(torch.Tensor, "to_dense", to_dense)
    assert check(*tables(1.0), torch.tensor([7, 900, 7]))
    difference = check(*tables(1.5), torch.tensor([7, 900, 7])).difference
    assert (difference.index[0], "table.weight[900, " in str(difference)) == (900, True)
