from functools import partial

import pytest
import torch
import torch.nn.functional as F
from devices import DEVICE, forms, on_device
from sentences import random_batch, uneven
from torch.utils._python_dispatch import TorchDispatchMode

from fastexp import InputError
from fastexp.losses import axe_loss, ctc_loss, oaxe_loss, sequences

LOSSES = [partial(axe_loss, delta=2), partial(ctc_loss, skip_unalignable=True), oaxe_loss]


@pytest.fixture(autouse=True)
def _chunks_of_two_sentences(monkeypatch):
    for name in ("CPU_CHUNK_ELEMENTS", "DEVICE_CHUNK_ELEMENTS"):
        monkeypatch.setattr(sequences, name, 1)
    monkeypatch.setattr(sequences, "FEWEST_POSITIONS", 8)
    monkeypatch.setattr(sequences, "CPU_TOKENS_PER_PRODUCT", 4)


def problem(dtype=torch.float64):
    """The hidden states, weight and bias; and the labels."""
    hidden, targets, lengths, _ = random_batch(0, n_sentences=5, vocab_size=3, dtype=dtype)
    generator = torch.Generator().manual_seed(1)
    layer = [torch.randn(shape, generator=generator).to(dtype).requires_grad_() for shape in [(11, 3), (11,)]]
    return [hidden, *layer], (targets + 3, lengths, lengths)


def with_gradients(losses, inputs):
    upstream = uneven(losses.numel(), losses.dtype).view(losses.shape)
    return losses.detach(), torch.autograd.grad(losses, inputs, upstream, retain_graph=True)


@pytest.mark.parametrize("loss", LOSSES, ids=["axe", "ctc", "oaxe"])
@pytest.mark.parametrize("reduction", ["none", "mean", "sentence_mean"])
def test_it_equals_a_linear_layer_and_the_reference(loss, reduction):
    (hidden, *layer), labels = inputs, _ = problem()
    options = {"reduction": reduction, "label_smoothing": 0.1}
    expected = with_gradients(loss(F.linear(*inputs), *labels, impl="reference", **options), inputs)
    for impl in ("reference", "optimized"):
        losses = on_device(loss, {"impl": impl}, DEVICE)(hidden, *labels, projection=tuple(layer), **options)
        for _ in ("first", "second"):
            torch.testing.assert_close(with_gradients(losses, inputs), expected)


@pytest.mark.parametrize("form", forms("numba", "torch", "triton"))
def test_axe_with_observed_targets_rubbish_in_the_padding_and_frozen_weights(form):
    (hidden, weight, _), labels = problem()
    options, weight = {"observed": labels[0] % 2 == 0, "reduction": "none"}, weight.detach()
    expected = with_gradients(axe_loss(hidden @ weight.T, *labels, impl="reference", **options), hidden)
    padded = hidden.where((torch.arange(4) < labels[1][:, None])[..., None], torch.nan)
    axe = partial(on_device(axe_loss, *form), padded, *labels, **options)
    torch.testing.assert_close(with_gradients(axe(projection=weight), hidden), expected)
    assert with_gradients(axe(projection=weight.requires_grad_()), weight)[1][0].isfinite().all()
    with torch.inference_mode():
        torch.testing.assert_close(axe(projection=weight), expected[0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("casts", [False, True])
def test_half_precision(dtype, casts):
    inputs, labels = problem(torch.float32 if casts else dtype)
    results = []
    for impl in ("reference", "optimized"):
        with torch.autocast(DEVICE, dtype, enabled=casts):
            losses = on_device(axe_loss, {"impl": impl}, DEVICE)(inputs[0], *labels, projection=inputs[1])
        results.append(with_gradients(losses, inputs[:2]))
    torch.testing.assert_close(*results, rtol=torch.finfo(dtype).eps, atol=torch.finfo(dtype).eps)


@pytest.mark.parametrize(("reduction", "n_products"), [("mean", 3), ("none", 4)])
def test_the_logits_never_exist_whole_and_a_mean_projects_once(reduction, n_products, monkeypatch):
    monkeypatch.setattr(sequences, "CPU_TOKENS_PER_PRODUCT", 11)

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.append(result.numel() if isinstance(result, torch.Tensor) and 11 in result.shape else 0)
            names.append(function.__name__.partition(".")[0])
            return result

    ((hidden, weight, _), labels), sizes, names = problem(), [], []
    with Watch():
        axe_loss(hidden, *labels, projection=weight, reduction=reduction).sum().backward()
    assert max(sizes) == 2 * 4 * 11
    assert names.count("mm") + names.count("addmm_") == 3 * n_products


def test_a_projection_of_the_wrong_shape_is_named():
    (hidden, weight, bias), labels = problem()
    with pytest.raises(InputError, match=r"projection must have shape \(V, 3\)"):
        axe_loss(hidden, *labels, projection=weight.T)
    with pytest.raises(InputError, match=r"a bias of shape \(11,\)"):
        axe_loss(hidden, *labels, projection=(weight, bias[:3]))
    with pytest.raises(InputError, match="the vocabulary has the ids 0 to 3"):
        axe_loss(hidden, *labels, projection=weight[:4])
