"""The kernels that the audio and translation models train with, against the plain layers."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

from fastexp import check_pair
from fastexp.kernels import products, threads
from fastexp.losses import axe_loss
from fastexp.models import ClipEncoder, NATransformer, SeldCRNN, SeldResNet
from fastexp.models.batch_norm import norm_relu
from fastexp.models.gru import BiGRU
from fastexp.models.transformer import Attention, linear


def results(function, module, *inputs):
    """The output, every gradient and the buffers afterwards."""
    torch.manual_seed(1)
    inputs = [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]
    output = function(module, *inputs)
    sources = [*(x for x in inputs if x.requires_grad), *module.parameters()]
    upstream = torch.arange(output.numel()).view(output.shape).to(output.dtype).sin()
    return output, torch.autograd.grad(output, sources, upstream, allow_unused=True), module.state_dict()


def assert_same(found, expected, tolerance=1e-9):
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def disturbed(module):
    """With weights of both signs, and none at its first value."""
    with torch.no_grad():
        for weight in module.parameters():
            weight.add_(torch.randn_like(weight) * (0.1 if weight.ndim > 1 else 1))
    return module


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def two_threads(monkeypatch):
    monkeypatch.setattr(threads, "MIN_PART_ELEMENTS", 1)
    monkeypatch.setattr(threads, "MIN_THREAD_ELEMENTS", 1)
    yield partial(torch.set_num_threads, 2)
    torch.set_num_threads(1)


def both_norms(maps, *shortcut, **options):
    norm = disturbed(nn.BatchNorm2d(maps.shape[1])).to(maps.dtype)
    norm.weight.data[0] = 0  # All of that channel's values are then tied.

    def side(fused):
        def call(norm, maps, shortcut=None):
            return norm_relu(maps, norm, fused=fused, shortcut=shortcut, **options)

        return results(call, copy.deepcopy(norm), maps, *shortcut)

    return side(True), side(False)


@pytest.mark.parametrize("shape", [(2, 3, 7, 9), (1, 1, 4, 4), (3, 70, 21, 33), (2, 1100, 4, 5)])
@pytest.mark.parametrize("options", [{}, {"pool": (4, 4)}, {"pool": (1, 2)}, {"pool": (3, 1)}, {"dropout": 0.3}])
def test_batch_norm_with_what_follows_it(shape, options):
    maps = torch.randn(shape, dtype=torch.float64).mul(2).round()  # With many ties.
    found, expected = both_norms(maps, **options)
    assert_same(found, expected)
    assert "norm_relu" in str(found[0].grad_fn.next_functions)


def test_batch_norm_with_a_shortcut():
    assert_same(*both_norms(*torch.randn(2, 3, 5, 40, 60, dtype=torch.float64)))


def test_a_large_mean_costs_the_variance_no_digits():
    maps = 1000 + torch.randn(4, 3, 100, 100)
    maps[:, :, 0] = 990
    variance = both_norms(maps)[0][2]["running_var"]
    assert_same(variance.double(), 0.9 + 0.1 * maps.double().var((0, 2, 3)), 1e-6)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_is_not_pooled_away(value):
    maps = torch.randn(2, 3, 4, 4)
    maps[1, 2, 1, 1] = value
    found, expected = both_norms(maps, pool=(2, 2))
    assert found[0].isfinite().equal(expected[0].isfinite())


def test_dropout_drops_its_share_and_keeps_the_mean():
    kept = norm_relu(torch.ones(4, 5, 100, 100), nn.Identity(), fused=False, dropout=0.1)
    assert (kept == 0).float().mean() == pytest.approx(0.1, abs=0.003)
    assert kept.max() == pytest.approx(1 / 0.9)


@pytest.mark.parametrize("shape", [(3, 7, 5), (1, 1, 5)])
def test_the_gru(shape):
    plain, fused = (BiGRU(5, 6, 2, 0.2, fused=fused).double() for fused in (False, True))
    fused.load_state_dict(plain.state_dict())
    inputs = torch.randn(shape, dtype=torch.float64)
    assert_same(*(results(nn.Module.__call__, side, inputs) for side in (fused, plain)))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 2e-5)])
@pytest.mark.parametrize(("n_queries", "n_keys", "dim"), [(1, 1, 16), (5, 17, 48), (18, 16, 32), (3, 128, 16)])
def test_attention(dtype, tolerance, n_queries, n_keys, dim):
    plain = Attention(2 * dim, 2, fused=False).to(dtype)
    fused = copy.deepcopy(plain)
    fused.is_fused = True
    inputs = [torch.randn(3, n, 2 * dim, dtype=dtype) for n in (n_queries, n_keys)]
    seen = (torch.arange(n_keys) < torch.tensor([[n_keys], [n_keys // 2 + 1], [0]]))[:, None, None]
    for mask in (seen, torch.randn(2, n_queries, n_keys, dtype=dtype).where(seen, -torch.inf)):
        found, expected = (results(lambda m, *x, mask=mask: m(*x, mask), side, *inputs) for side in (fused, plain))
        assert_same(found, expected, tolerance)


@pytest.mark.parametrize("widths", [[4], [4, 3], [4, 3, 5], [2, 3, 2, 3, 2]])
@pytest.mark.parametrize("n_frames", [1, 2, 7, 16, 37])
def test_clips_without_their_padding(widths, n_frames):
    plain, fused = (ClipEncoder(3, widths=widths, impl=impl).double() for impl in ("reference", "optimized"))
    fused.load_state_dict(disturbed(plain).state_dict())
    inputs = torch.randn(n_frames + 2, n_frames, 3, dtype=torch.float64), torch.arange(n_frames + 2) % n_frames + 1
    assert_same(*(results(nn.Module.__call__, side, *inputs) for side in (fused, plain)))


def test_clips_of_silence_whose_frames_tie_and_have_a_large_mean():
    plain, fused = ClipEncoder(3, widths=[4, 3], impl="reference").double(), ClipEncoder(3, widths=[4, 3]).double()
    fused.load_state_dict(disturbed(plain).state_dict())
    features = torch.full((5, 30, 3), -64.0, dtype=torch.float64)
    features[:, 20:] += torch.randn(5, 10, 3)
    inputs = features, torch.tensor([30, 17, 25, 1, 12], dtype=torch.int32)
    assert_same(*(results(nn.Module.__call__, side, *inputs) for side in (fused, plain)))


@pytest.mark.parametrize("n_lengths", [2, 4])
def test_clips_need_a_length_each(n_lengths):
    with pytest.raises(RuntimeError, match="must match"):
        ClipEncoder(3)(torch.randn(3, 9, 3), torch.full((n_lengths,), 5))


@pytest.mark.parametrize("impl", ["reference", "optimized"])
@pytest.mark.parametrize("length", [-1, 0, 10])
def test_a_clips_length_must_lie_within_its_frames(impl, length):
    with pytest.raises(RuntimeError, match="lengths must be from 1 to the 9 frames"):
        ClipEncoder(3, impl=impl)(torch.randn(2, 9, 3), torch.tensor([9, length]))


MODELS = {
    "crnn": (partial(SeldCRNN, 3, 40, 2, 2, filters=4, width=8), lambda: [torch.randn(2, 3, 12, 40)]),
    "resnet": (partial(SeldResNet, 3, 8, 2, filters=2, width=4), lambda: [torch.randn(2, 3, 40, 35)]),
    "clips": (partial(ClipEncoder, 5, widths=[6, 4]), lambda: [torch.randn(3, 21, 5), torch.tensor([21, 4, 9])]),
    "nat": (
        partial(NATransformer, 30, 9, width=32, n_heads=2, encoder_layers=1, decoder_layers=1, dropout=0.1),
        lambda: [torch.randint(30, (3, 7)), torch.tensor([7, 2, 5]), torch.tensor([4, 6, 1])],
    ),
}


def pair_of(name):
    make, inputs = MODELS[name]
    reference, optimized = make(impl="reference"), make()
    optimized.load_state_dict(disturbed(reference).state_dict())
    return reference, optimized, tuple(inputs())


@pytest.mark.parametrize("name", MODELS)
def test_the_sides_agree_on_any_number_of_threads(name, two_threads):
    reference, optimized, inputs = pair_of(name)

    def call(model, *inputs):
        output = model(*inputs)
        return output[0] if name == "nat" else output

    inputs = [x.double() if x.is_floating_point() else x for x in inputs]
    two_threads()
    assert_same(*(results(call, side.double(), *inputs) for side in (optimized, reference)))
    assert (reference.backend_used, optimized.backend_used) == ("torch", "numba")


@pytest.mark.parametrize("name", MODELS)
def test_no_kernel_is_recorded_where_none_ran(name):
    _, optimized, inputs = pair_of(name)
    with torch.autocast("cpu"):
        optimized(*inputs)
    optimized.eval()(*inputs)
    assert optimized.backend_used == "torch"


@pytest.mark.parametrize("name", ["crnn", "resnet", "clips"])
def test_a_hook_on_any_layer_is_called(name):
    _, optimized, inputs = pair_of(name)
    for layer in optimized.modules():
        if isinstance(layer, nn.Dropout | nn.Dropout2d | nn.MultiheadAttention):
            layer.p = layer.dropout = 0.0
    expected = optimized(*inputs)
    for path, layer in optimized.named_modules():
        if not isinstance(layer, nn.ModuleList) and "attentions" not in path:  # torch's reads its layers' weights.
            calls = []
            with layer.register_forward_hook(lambda *_, calls=calls: calls.append(1)):
                assert_same(optimized(*inputs), expected, 1e-3)
            assert calls, path


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_the_pairs_pass_exploring(name):
    check_pair(*pair_of(name), explore=True, time_s=0).require()


@pytest.mark.parametrize("name", ["clips", "nat"])
def test_they_compile_whole(name):
    reference, optimized, inputs = pair_of(name)
    inputs = (*inputs, 6) if name == "nat" else inputs
    compiled = torch.compile(optimized, backend="aot_eager", fullgraph=True)
    torch.manual_seed(0)
    expected = reference(*inputs)
    torch.manual_seed(0)
    assert_same(compiled(*inputs), expected, 1e-4)


def test_a_residual_block_compiles_whole_with_the_same_dropout():
    reference, optimized, _ = pair_of("resnet")
    maps = torch.randn(2, 2, 6, 5)
    compiled = torch.compile(optimized.encoder[7], backend="aot_eager", fullgraph=True)
    found, expected = (results(nn.Module.__call__, side, maps)[:2] for side in (compiled, reference.encoder[7]))
    assert_same(found, expected, 1e-4)


@pytest.mark.parametrize("is_slow", [False, True])
def test_the_fused_output_layer_by_either_library(monkeypatch, is_slow):
    monkeypatch.setattr(products, "_mkl_is_slow", lambda: is_slow and torch.backends.mkldnn.is_available())
    monkeypatch.setattr("fastexp.losses.sequences.CPU_CHUNK_ELEMENTS", 2000)
    lengths = torch.randint(1, 14, (43,))
    targets = torch.randint(1, 90, (43, 13))

    def loss(layer, hidden, impl):
        return 100 * axe_loss(hidden, targets, lengths, lengths, projection=(layer.weight, layer.bias), impl=impl)

    layer, hidden = nn.Linear(24, 90), torch.randn(43, 13, 24)
    assert_same(*(results(partial(loss, impl=impl), layer, hidden) for impl in ("optimized", "reference")), 1e-4)


@pytest.fixture
def onednn_products(monkeypatch):
    """Sends linear layers of any size to oneDNN, and lists the rows of its products."""
    if not torch.backends.mkldnn.is_available():
        pytest.skip("This build of torch has no oneDNN.")
    n_rows, product = [], products.product
    monkeypatch.setattr(products, "_mkl_is_slow", lambda: True)
    monkeypatch.setattr(products, "CHUNK_ROWS", 128)
    monkeypatch.setattr("fastexp.models.transformer.MIN_LINEAR_PRODUCTS", 1)
    monkeypatch.setattr(products, "product", lambda left, *rest: n_rows.append(len(left)) or product(left, *rest))
    return n_rows


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(
    ("shape", "n_outputs"), [((5,), 3), ((64, 7), 9), ((5, 13, 9), 7), ((3, 1), 1), ((9, 31, 4), 6), ((256, 3), 2)]
)
def test_a_linear_layer_by_onednn(onednn_products, shape, n_outputs, bias):
    def activated(layer, x, fused):
        return linear(layer, x, fused=fused).relu_()

    layer, strided = nn.Linear(shape[-1], n_outputs, bias), torch.randn(shape[::-1]).permute(*range(len(shape))[::-1])
    assert_same(*(results(partial(activated, fused=fused), layer, strided) for fused in (True, False)), 1e-5)
    assert set(onednn_products) - {shape[-1], n_outputs} in ({64}, {128}, {64, 128})


def test_onednn_is_left_out_under_autocast_hooks_and_compiling_and_in_evaluation_and_float64(onednn_products):
    layer, values = nn.Linear(4, 3), torch.randn(5, 4)
    apply = partial(linear, layer, fused=True)
    with torch.autocast("cpu"):
        assert apply(values).dtype == torch.bfloat16
    with layer.register_forward_hook(lambda *_: values):
        assert apply(values) is values
    torch.compile(apply, backend="aot_eager", fullgraph=True)(values)
    layer.eval()
    apply(values)
    layer.train().double()
    apply(values.double())
    assert not onednn_products


@pytest.mark.slow
def test_nat_passes_exploring_with_onednn(onednn_products):
    check_pair(*pair_of("nat"), explore=True, time_s=0).require()
    assert onednn_products


@pytest.mark.parametrize("name", MODELS)
def test_gradients_by_torch_func(onednn_products, name):
    def gradients(model):
        def loss(weights):
            buffers = {path: buffer.clone() for path, buffer in model.named_buffers()}
            output = torch.func.functional_call(model, weights | buffers, inputs)
            return (output[0] if name == "nat" else output).sin().sum()

        torch.manual_seed(0)
        return torch.func.grad(loss)(dict(model.named_parameters()))

    reference, optimized, inputs = pair_of(name)
    assert_same(gradients(optimized), gradients(reference))


def test_both_sides_of_nat_have_the_same_types_of_layer():
    reference, optimized, _ = pair_of("nat")
    assert list(map(type, optimized.modules())) == list(map(type, reference.modules()))
