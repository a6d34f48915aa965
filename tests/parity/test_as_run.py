"""`check_pair` runs code as it will be run: with its strides, state, modes, weights and compiled form."""

import copy
import runpy
from contextlib import nullcontext
from functools import lru_cache, partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.rewrites import Layers, scaled_gradient, with_backward
from fastexp import InputError, check_pair

check = partial(check_pair, time_s=0)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def network():
    return nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.Tanh(), nn.Dropout(0.1), nn.Linear(32, 4))


def linear(run):
    return Layers(run, layer=nn.Linear(16, 16))


@pytest.mark.slow
def test_the_shared_rewrites_get_their_answers(shared):
    module = runpy.run_path(str(shared / "cases/rewrites.py"))
    beyond_the_given_inputs, needs_a_compiler = ("07b", "16"), ("22",)  # test_exploring.py has the first two.
    for name, build in module["CASES"].items():
        if name.partition("_")[0] in beyond_the_given_inputs + needs_a_compiler:
            continue
        reference, candidate, inputs, is_same, _ = build()
        with torch.no_grad() if name in module["UNDER_NO_GRAD"] else nullcontext():
            result = check(reference, candidate, inputs)
        assert result if is_same else result.verdict == "different", (name, result)


@pytest.mark.parametrize(
    "view", [torch.randn(6, 8).T, torch.randn(6, 8)[:, 4:], torch.randn(8).expand(6, 8), np.ones((6, 8))[::-2, 1:]]
)
def test_every_call_gets_the_inputs_strides_and_range(view):
    def layout(x):
        return x.strides if isinstance(x, np.ndarray) else (x.stride(), x.storage_offset())

    seen = []
    assert check_pair(
        lambda x: x + x, lambda x: seen.append(x * 1) or seen.append(layout(x)) or 2 * x, view, time_s=1e-6
    )
    assert set(seen[1::2]) == {layout(view)}
    assert all(view.min() <= x.min() and x.max() <= view.max() for x in seen[::2])


def test_a_tensor_that_is_passed_twice_still_is():
    x = torch.randn(4)
    assert check(lambda a, b: a + b, lambda a, b: 2 * a if a is b else None, (x, x))


@pytest.mark.parametrize(
    ("backward", "words"),
    [
        (lambda g, x: g.as_strided(x.shape, x.stride()) * x.cos(), "not contiguous"),
        (lambda g, x: (g.as_strided(x.shape, x.stride()) if 0 in g.stride() else g) * x.cos(), "expanded"),
        (lambda g, x: g.data.mul_(x.cos()), "overwrites a tensor that others may still need: upstream"),
        (lambda g, x: x.data.cos_() * g, "overwrites a tensor that others may still need: input[0]"),
    ],
)
def test_faults_of_the_backward_pass(backward, words):
    assert words in str(check(torch.sin, with_backward(torch.sin, backward), torch.randn(5, 7)).difference)


def test_a_second_backward_pass_that_gives_other_numbers():
    class Spent(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: setattr(ctx, "slope", x.cos()) or x.sin())
        backward = staticmethod(lambda ctx, upstream: ctx.slope.mul_(upstream).clone())

    assert "in a second backward pass" in str(check(torch.sin, Spent.apply, torch.randn(5, 7)).difference)


def test_memory_that_is_never_written_does_not_pass_for_zeros():
    def candidate(x):
        output = torch.empty_like(x) if torch.empty(1).isnan() else torch.zeros_like(x)  # As fresh pages are.
        output[:-1] = x[:-1]
        return output

    assert "uninitialised" in str(check(lambda x: F.pad(x[:-1], (0, 1)), candidate, torch.randn(9)).difference)


@pytest.mark.parametrize("key", [lambda x: x.shape, id, lambda x: x.flatten()[0].item()])
def test_a_remembered_result_does_not_pass(key):
    memory = {}
    with torch.no_grad():
        result = check(torch.exp, lambda x: memory.setdefault(key(x), (x, x.exp()))[1], torch.randn(8, 8))
    assert result.difference.kind == "stale"


def test_a_result_remembered_by_the_shape_of_ids_does_not_pass():
    table, memory = torch.randn(50, 4), {}
    result = check(table.__getitem__, lambda ids: memory.setdefault(ids.shape, table[ids]), torch.randint(50, (2, 9)))
    assert result.difference.kind == "stale"


def test_an_input_that_is_only_redundant_is_a_note():
    weight = torch.randn(8, 8)
    inputs = torch.randn(4, 8, requires_grad=True), weight, weight.T.clone()
    result = check(lambda x, w, wt: x @ w.T, lambda x, w, wt: x @ wt, inputs)
    assert result
    assert "changes with input[1]" in str(result)


def test_a_right_cache_gains_nothing_in_the_timing():
    memory, computed = {}, []

    def candidate(x):
        if (key := x.numpy().tobytes()) not in memory:
            memory[key] = computed.append(1) or x.exp()
        return memory[key]

    x = torch.randn(8, 8)
    with torch.no_grad():
        assert check(torch.exp, candidate, x)
        computed.clear()
        costs = check_pair(torch.exp, candidate, x, time_s=1e-6).costs
    assert len(computed) > costs.n_rounds
    computed.clear()
    costs = check_pair(abs, lru_cache(lambda n: computed.append(1) or n), (3,), time_s=1e-6).costs
    assert len(computed) > costs.n_rounds


def test_each_mode_is_checked_unless_the_caller_only_infers():
    def sides(is_faulty):
        return linear(lambda m, x: m.layer(x)), linear(lambda m, x: m.layer(x) + is_faulty(m))

    x = torch.randn(4, 16)
    assert "in evaluation mode and without gradients" in (
        str(check(*sides(lambda m: not m.training and not torch.is_grad_enabled()), x).difference)
    )
    for_inference = [side.eval() for side in sides(lambda m: m.training or torch.is_grad_enabled())]
    assert not check(*for_inference, x)
    for context in (torch.no_grad, torch.inference_mode):
        with context():
            result = check_pair(*for_inference, x, time_s=1e-6)
        assert result
        assert (result.gradients_of, result.conditions[-1]) == ([], "for inference only")
    assert "in training mode" in str(check(*(side.eval() for side in sides(lambda m: m.training)), x).difference)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_modules_end_as_they_began_even_after_an_exception(dtype):
    sides, x = [network().to(dtype), network().to(dtype)], torch.randn(8, 16).to(dtype)
    sides[0][0].weight.grad = torch.ones(32, 16, dtype=dtype)
    for side in sides:
        side.log, side.total = [], torch.zeros(())
        side.register_forward_hook(lambda m, *_: m.log.append(m.total.add_(1)))
    before = copy.deepcopy([side.state_dict() for side in sides])
    assert check_pair(*sides, x, time_s=1e-6)
    with pytest.raises(RuntimeError):
        check(*sides, [x, x[:, :3]])
    torch.testing.assert_close([side.state_dict() for side in sides], before, rtol=0, atol=0)
    assert all(side.training and not side.log and not side.total for side in sides)
    assert (sides[0][0].weight.grad.sum(), sides[1][0].weight.grad) == (512, None)


def test_a_cache_passed_as_an_object_must_be_updated_alike():
    class Cache:
        def __init__(self):
            self.keys, self.length = torch.zeros(4), 0

    def writing(x, cache, step=1):
        cache.length += step
        cache.keys = cache.keys + x.detach()
        return x * 2

    assert check(writing, writing, (torch.randn(4), cache := Cache()))
    assert check(writing, lambda x, cache: x * 2, (torch.randn(4), cache)).difference.kind == "mutation"
    assert check(writing, partial(writing, step=0), (torch.randn(4), cache)).difference.path == "input[1]['length']"
    assert not cache.keys.any()


WRAPPERS = {
    "partial": lambda module: partial(module),
    "closure": lambda module: lambda x: module(x),
    "in a dict": lambda module: partial(lambda models, x: models["used"](x), {"unused": network(), "used": module}),
    "wrapped": lambda module: nn.Sequential(nn.Sequential(module)),
    "compiled": lambda module: torch.compile(module, backend="eager"),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_parameters_are_found_behind_wrappers(wrap):
    def run(m, x):
        return F.linear(x, scaled_gradient(m.layer.weight, -1.0), m.layer.bias)

    reference, x = linear(lambda m, x: m.layer(x)), torch.randn(4, 16)
    assert check(reference, wrap(linear(reference.run)), x).not_compared == []
    difference = check(reference, wrap(linear(run)), x).difference
    assert (difference.role, difference.path) == ("gradient", "layer.weight")


def test_a_tensor_in_a_closure_gets_its_gradient_compared():
    weight = torch.randn(4, 4, requires_grad=True)
    assert not check(lambda x: x @ weight, lambda x: x @ scaled_gradient(weight, 2.0), torch.randn(3, 4))
    assert weight.grad is None


def test_stacked_parameters_are_matched_by_value_and_others_are_named():
    reference = Layers(lambda m, x: m.q(x) * m.k(x), q=nn.Linear(8, 8, bias=False), k=nn.Linear(8, 8, bias=False))
    stacked, x = torch.cat([reference.q.weight, reference.k.weight]).detach(), torch.randn(4, 8)

    def fused(weight, run):
        return Layers(lambda m, x: torch.mul(*run(m.both, x).chunk(2, 1)), both=nn.Parameter(weight))

    assert check(reference, fused(stacked, lambda w, x: x @ w.T), x).not_compared == []
    assert check(reference, fused(stacked, lambda w, x: x @ scaled_gradient(w, 2.0).T), x).difference.path == "q.weight"
    verdict = str(check(reference, fused(2 * stacked, lambda w, x: x @ w.T / 2), x)).splitlines()[0]
    assert "Not compared: the gradients of q.weight, k.weight, both" in verdict
    assert "paired by their order" in str(
        check(reference, fused(torch.randn(16, 8), lambda w, x: x @ w.T), x).require()
    )
    with pytest.raises(InputError, match="as_reference"):
        check(reference, fused(stacked.flatten(), lambda w, x: x @ w.view(16, 8).T), x, weights="shared")


@pytest.mark.parametrize(
    "edit",
    [lambda w: w * (w.abs() > w.abs().quantile(0.9)), lambda w: (w / w.abs().max()).round(), lambda w: w.flip(0)],
)
def test_an_edited_copy_runs_on_its_own_weights(edit):
    reference, x = network(), torch.randn(8, 16)
    candidate = copy.deepcopy(reference)
    candidate[0].weight.data = edit(candidate[0].weight.data)
    result = check(reference, candidate, x)
    assert (bool(result), result.first_divergence) == (False, "0")
    assert "edited copy" in str(result).splitlines()[0]
    assert check(reference, candidate, x, weights="shared")


def test_modules_initialised_apart_share_weights_and_the_verdict_says_so():
    arguments = network(), network(), torch.randn(8, 16)
    assert "The same on 1 case(s), with both sides on the candidate's weights" in str(check(*arguments))
    assert not check(*arguments, weights="own")


def test_compiled_code_is_checked_and_measured_as_compiled_and_stays_so():
    runs = []

    def backend(graph, _, factor=1):
        return lambda *inputs: runs.append(1) or [factor * output for output in graph(*inputs)]

    torch.compiler.reset()
    reference, x = Layers(lambda m, x: m.net(x), net=network()).bfloat16(), torch.randn(8, 16).bfloat16()
    compiled, miscompiled = copy.deepcopy(reference), copy.deepcopy(reference)
    compiled.compile(backend=backend)
    miscompiled.compile(backend=partial(backend, factor=2))
    assert check(reference, compiled, [x, x[:5], x[:3].T.contiguous().T])
    runs.clear()
    assert check(reference, compiled, x)
    n_checking = len(runs)
    costs = check_pair(reference, compiled, x, time_s=1e-6).costs
    assert len(runs) - 2 * n_checking == costs.n_rounds + 4  # Two to warm up, and two for the memory.
    runs.clear()
    compiled(x)
    assert runs
    assert not check(reference, miscompiled, x)


def test_the_first_divergence_is_the_deepest_submodule_that_differs_on_equal_inputs():
    reference, x = (
        nn.Sequential(network(), nn.Linear(4, 16), network(), nn.Linear(4, 16), network()),
        torch.randn(8, 16),
    )
    forward, backward, outside = (copy.deepcopy(reference) for _ in range(3))
    forward[2][2], forward[4][2] = nn.Softsign(), nn.Softsign()
    backward[2][2].register_forward_hook(lambda m, args, output: scaled_gradient(output, 1.01))
    outside.register_forward_hook(lambda m, args, output: output + 1)
    results = [check(reference, candidate, x) for candidate in (forward, backward, outside)]
    assert not any(results)
    assert [result.first_divergence for result in results] == ["2.2", "2.2", None]


class Window(nn.Module):
    """A cache of fixed size, which the given cases fill exactly."""

    def __init__(self):
        super().__init__()
        self.keys, self.length = torch.zeros(3, 4), 0

    def forward(self, x):
        self.keys[self.length] = x
        self.length += 1
        return self.keys.sum(0)


def test_extra_calls_do_not_fill_a_cache():
    def growing(m, x):
        m.seen.append(x.sin().asin())
        return sum(m.seen)

    tokens = [torch.rand(4) for _ in range(3)]
    with torch.no_grad():
        assert check_pair(Layers(growing, seen=[]), Window(), tokens, time_s=1e-6).costs
    trained = (Layers(lambda m, x: growing(m, m.layer(x)), layer=nn.Linear(4, 4), seen=[]) for _ in range(2))
    with_graphs = check(*trained, tokens)
    assert with_graphs.verdict == "unsettled"
    assert "state that lasts from one case to the next" in with_graphs.not_compared[0]


def test_a_cache_that_one_mode_fills_for_another_is_found():
    def cached(m, x):
        if m.table is None:
            m.table = m.layer.bias.sin()
        return x * m.table

    def run(m, x):
        return x * m.layer.bias.sin() if torch.is_grad_enabled() and m.table is None else cached(m, x)

    sides = (Layers(f, layer=nn.Linear(4, 4), table=None) for f in (lambda m, x: x * m.layer.bias.sin(), run))
    assert "on a repeated call, the gradient of layer.bias" in str(check(*sides, torch.randn(4)).difference)


def test_a_mask_that_is_cached_by_its_shape_is_found():
    def cached(m, x, mask):
        return x * m.masks.setdefault(mask.shape, mask.float())

    inputs = torch.randn(4, 6), torch.arange(6) < torch.tensor([[6], [2], [4], [1]])
    assert check(torch.mul, Layers(cached, masks={}), inputs).difference.kind == "stale"


def test_a_side_that_calls_backward_has_those_gradients_compared_and_leaves_none():
    def step(m, x, factor=1):
        (factor * m.layer(x).square().mean()).backward()
        return x.sum().detach()

    reference, x = linear(step), torch.randn(4, 16)
    reference.layer.bias.grad = kept = torch.ones(16)
    assert check_pair(reference, linear(step), x, time_s=1e-6, rtol=1e-4)
    assert check(reference, linear(partial(step, factor=2)), x).difference.role == "gradient"
    assert (reference.layer.weight.grad, reference.layer.bias.grad is kept, kept.sum()) == (None, True, 16)


def test_weights_that_were_transposed_or_swapped_run_as_they_are():
    reference, x = linear(lambda m, x: m.layer(x)), torch.randn(4, 16)
    transposed = copy.deepcopy(reference)
    transposed.layer.weight.data = reference.layer.weight.data.T.clone()
    assert not check(reference, transposed, x)
    transposed.run = lambda m, x: torch.addmm(m.layer.bias, x, m.layer.weight)
    assert check(reference, transposed, x).not_compared == []
    assert check(reference, transposed, x)
    two = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))
    assert not check(two, nn.Sequential(*copy.deepcopy(two)[::-1]), x)


def test_a_forgotten_detach_is_noted():
    result = check(lambda s, t: F.mse_loss(s, t.detach()), F.mse_loss, (torch.randn(9), torch.randn(9)))
    assert "Only the candidate gives input[1] a gradient." in result.notes


def test_masks_of_arrays_and_kinds_of_distribution_count():
    assert not check(partial(np.ma.masked_less, value=0.5), partial(np.ma.masked_less, value=0.2), np.linspace(0, 1, 9))
    kinds = torch.distributions.Normal, torch.distributions.Laplace
    assert not check(*(partial(kind, scale=1) for kind in kinds), torch.randn(3))


def test_a_module_whose_train_method_leaves_dropout_on():
    class Stubborn(nn.Sequential):
        def train(self, mode=True):
            self.training = mode
            return self

    assert "in evaluation mode" in str(
        check(nn.Sequential(nn.Dropout()), Stubborn(nn.Dropout()), torch.ones(99)).difference
    )
