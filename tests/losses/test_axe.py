from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from devices import DEVICE, forms, on_device
from sentences import loss_and_gradient, random_batch, uneven

from fastexp import InputError
from fastexp.losses import AXELoss, axe_alignment, axe_loss, cross_entropy_loss, sequences

GOLDEN = sorted((Path(__file__).parents[1] / "golden" / "translation").glob("*.npz"))


@pytest.fixture(params=forms("numba", "torch", "triton"))
def axe(request):
    return on_device(axe_loss, *request.param)


def all_paths(n, m):
    """Every way to reach (n, m), as the list of (move, target, position) that it pays for."""
    if n == m == 0:
        yield []
    if n and m:
        yield from ([*path, ("align", n - 1, m - 1)] for path in all_paths(n - 1, m - 1))
    if m:
        yield from ([*path, ("blank", None, m - 1)] for path in all_paths(n, m - 1))
    if n:
        yield from ([*path, ("skip", n - 1, max(m, 1) - 1)] for path in all_paths(n - 1, m))


def by_enumeration(logits, targets, input_lengths, target_lengths, *, delta, label_smoothing, observed, reduction):
    losses = []
    for b, (m, n) in enumerate(zip(input_lengths.tolist(), target_lengths.tolist(), strict=True)):
        costs = -logits[b, :m].log_softmax(-1)

        def total(path, table, b=b):
            paid = [(move, i, j) for move, i, j in path if not (i == j and observed[b, i])]
            return sum(
                table[j][0] if move == "blank" else table[j][targets[b, i]] * (delta if move == "skip" else 1)
                for move, i, j in paid
            )

        best = min(all_paths(n, m), key=partial(total, table=costs.tolist()))
        losses.append((1 - label_smoothing) * total(best, costs) + label_smoothing * costs.mean(-1).sum())
    return torch.stack(losses)


def test_all_golden_files_are_present():
    assert len(GOLDEN) == 17


@pytest.mark.parametrize("path", GOLDEN, ids=lambda path: path.stem)
@pytest.mark.parametrize(("dtype", "rtol", "atol"), [(torch.float64, 1e-9, 1e-9), (torch.float32, 1e-5, 5e-5)])
def test_golden(axe, path, dtype, rtol, atol):
    case = np.load(path)
    logits = torch.tensor(case["logits"], dtype=dtype, requires_grad=True)
    labels = (torch.tensor(case[key]) for key in ("targets", "input_lengths", "target_lengths"))
    losses, gradient = loss_and_gradient(axe, logits, *labels, blank=int(case["blank"]), delta=float(case["delta"]))
    np.testing.assert_allclose(losses, case["loss"], rtol=rtol)
    if case["grad_unique"]:
        upstream = uneven(len(losses)).numpy()[:, None, None]
        np.testing.assert_allclose(gradient, upstream * case["grad"], rtol=0, atol=atol)


@pytest.mark.parametrize("seed", range(24))
def test_matches_enumeration_of_all_paths(axe, seed):
    n_positions, n_targets = [(4, 4), (2, 5), (5, 2), (1, 3)][seed % 4]
    batch = random_batch(seed, n_positions=n_positions, n_targets=n_targets)
    shown = torch.rand(batch[1].shape, generator=torch.Generator().manual_seed(seed)) < (seed >= 12) * 0.4
    options = {"delta": [0.5, 1.0, 3.0][seed % 3], "label_smoothing": 0.1 * (seed % 5 == 0), "observed": shown}
    torch.testing.assert_close(
        loss_and_gradient(axe, *batch, **options), loss_and_gradient(by_enumeration, *batch, **options)
    )


@pytest.mark.parametrize("label_smoothing", [0.0, 0.2])
def test_gradcheck(axe, label_smoothing, request):
    is_interpreted = "triton" in request.node.name and DEVICE == "cpu"  # A whole Jacobian would take minutes.
    logits, *labels = random_batch(1, n_sentences=3)
    options = {"delta": 1.7, "label_smoothing": label_smoothing, "observed": labels[0] % 2 == 0, "reduction": "none"}
    assert torch.autograd.gradcheck(lambda x: axe(x, *labels, **options), logits, fast_mode=is_interpreted)


@pytest.mark.parametrize("form", forms("numba", "torch", "triton")[1:4])
def test_the_alignment_is_the_best_path(form):
    logits, targets, input_lengths, target_lengths = batch = random_batch(10, n_sentences=12, n_positions=5)
    tokens, positions = on_device(axe_alignment, *form)(*batch, delta=1.5)
    for b, (m, n) in enumerate(zip(input_lengths.tolist(), target_lengths.tolist(), strict=True)):
        costs, ids = (-logits[b].log_softmax(-1)).tolist(), dict(enumerate(targets[b].tolist())) | {None: 0}
        paths = (
            (sum(costs[j][ids[i]] * (1.5 if move == "skip" else 1) for move, i, j in p), p) for p in all_paths(n, m)
        )
        best = min(paths, key=lambda path: path[0])[1]
        assert positions[b].tolist() == [j for _, i, j in best if i is not None] + [-100] * (4 - n)
        said = [min((i for _, i, at in best if at == j), key=lambda i: -1 if i is None else i) for j in range(m)]
        assert tokens[b].tolist() == [ids[i] for i in said] + [-100] * (5 - m)


def test_leading_blank_is_not_weighted_by_delta(axe):
    logits = torch.tensor([[[0.5, 0.1, 0.4], [0.1, 0.8, 0.1]]]).log()
    assert axe(logits, torch.tensor([[1]]), [2], [1], delta=2).item() == pytest.approx(0.9163, abs=1e-4)


def test_ties_go_to_the_diagonal(axe):
    logits = torch.zeros(1, 3, 4, dtype=torch.float64, requires_grad=True)
    targets = torch.tensor([[1, 2, 3]])
    axe(logits, targets, [3], [3], reduction="sum").backward()
    torch.testing.assert_close(logits.grad, 0.25 - F.one_hot(targets).double())


def test_large_delta_gives_smoothed_cross_entropy(axe):
    logits, targets, lengths, _ = random_batch(2)
    batch = (logits, targets, lengths, lengths)
    torch.testing.assert_close(
        loss_and_gradient(axe, *batch, delta=1e6, label_smoothing=0.1),
        loss_and_gradient(cross_entropy_loss, *batch, label_smoothing=0.1),
    )


def test_reductions(axe):
    batch = random_batch(3)
    losses = axe(*batch, reduction="none")
    assert losses.shape == (4,)
    torch.testing.assert_close(axe(*batch, reduction="sum"), losses.sum())
    torch.testing.assert_close(axe(*batch, reduction="sentence_mean"), losses.mean())
    torch.testing.assert_close(axe(*batch), losses.sum() / batch[3].sum())


@pytest.mark.parametrize("rubbish", [float("nan"), float("inf"), -float("inf")])
def test_padding_changes_nothing(axe, rubbish):
    logits, targets, input_lengths, target_lengths = random_batch(4)
    wider = F.pad(logits.detach(), (0, 0, 0, 2))
    wider[torch.arange(6) >= input_lengths[:, None]] = rubbish
    longer = F.pad(targets, (0, 3))
    longer[torch.arange(7) >= target_lengths[:, None]] = -100
    losses, gradient = loss_and_gradient(axe, logits, targets, input_lengths, target_lengths, label_smoothing=0.1)
    padded = loss_and_gradient(axe, wider.requires_grad_(), longer, input_lengths, target_lengths, label_smoothing=0.1)
    torch.testing.assert_close(padded, (losses, F.pad(gradient, (0, 0, 0, 2))))


def test_no_targets_at_all(axe):
    logits = random_batch(5)[0]
    batch = (logits, torch.zeros(4, 0, dtype=torch.long), [4] * 4, [0] * 4)
    torch.testing.assert_close(axe(*batch), -logits.log_softmax(-1)[..., 0].sum())
    assert axe(logits[:0], torch.zeros(0, 3, dtype=torch.long), [], []) == 0


def test_nan_and_impossible_targets_are_not_hidden(axe):
    logits = torch.zeros(3, 3, 4)
    logits[0, 1, 3] = torch.nan
    logits[1, :, 2] = -torch.inf
    losses = axe(logits, torch.tensor([[1, 2]] * 3), [3] * 3, [2] * 3, reduction="none")
    assert [losses[0].isnan(), losses[1].isposinf(), losses[2].isfinite()] == [True, True, True]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_scored_in_float32(axe, dtype):
    logits, *labels = random_batch(6, n_positions=40, n_targets=37, vocab_size=50, dtype=dtype)
    with torch.autocast("cpu", dtype):
        losses, gradient = loss_and_gradient(axe, logits, *labels, delta=2.5, label_smoothing=0.1)
    exact = loss_and_gradient(axe, logits.double(), *labels, delta=2.5, label_smoothing=0.1)
    torch.testing.assert_close((losses, gradient), (exact[0].float(), exact[1].to(dtype)))


@pytest.mark.parametrize("elements", [1, 20, 70])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_blocks_and_strides_change_nothing(monkeypatch, elements, dtype):
    logits, *labels = random_batch(7, n_sentences=7, n_positions=5, dtype=dtype)
    expected = loss_and_gradient(axe_loss, logits, *labels, label_smoothing=0.1, impl="reference")
    monkeypatch.setattr(sequences, "CPU_BLOCK_ELEMENTS", elements)
    time_major = logits.transpose(0, 1).contiguous().transpose(0, 1)
    strided = [label.int().repeat_interleave(2, 0)[::2] for label in labels]
    torch.testing.assert_close(loss_and_gradient(axe_loss, time_major, *strided, label_smoothing=0.1), expected)


def test_backward_twice_gives_the_same_gradient(axe):
    logits, *labels = random_batch(8)
    before = logits.detach().clone()
    loss = axe(logits, *labels)
    first, second = (torch.autograd.grad(loss, logits, retain_graph=True)[0] for _ in range(2))
    assert first.data_ptr() != second.data_ptr()
    assert first.equal(second)
    assert logits.equal(before)


def test_module_passes_its_options_and_records_the_backend():
    batch = random_batch(9)
    options = {"delta": 2.0, "label_smoothing": 0.1, "reduction": "sum"}
    module = AXELoss(**options)
    assert module(*batch) == axe_loss(*batch, **options)
    assert module.backend_used == "numba"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input_lengths": [3, 0]}, r"input_lengths\[1\] is 0"),
        ({"input_lengths": [4, 3]}, r"input_lengths\[0\] is 4"),
        ({"input_lengths": [3]}, r"input_lengths must have shape \(2,\)"),
        ({"input_lengths": [3.0, 3.0]}, "input_lengths must be integers"),
        ({"target_lengths": [2, 3]}, r"target_lengths\[1\] is 3"),
        ({"target_lengths": [-1, 2]}, r"target_lengths\[0\] is -1"),
        ({"targets": torch.tensor([[1, 2], [0, 1]])}, r"targets\[1, 0\] is 0: that is the blank"),
        ({"targets": torch.tensor([[1, 5], [1, 1]])}, r"targets\[0, 1\] is 5: the vocabulary"),
        ({"targets": torch.tensor([[1, -100], [1, 1]])}, r"targets\[0, 1\] is -100"),
        ({"logits": torch.zeros(2, 3)}, r"shape \(B, M, V\)"),
        ({"observed": torch.zeros(2, 3, dtype=torch.bool)}, "observed must be booleans"),
        ({"blank": 5}, "blank must be"),
        ({"delta": 0}, "delta must be above 0"),
        ({"delta": float("inf")}, "delta must be finite"),
        ({"label_smoothing": 1.5}, "label_smoothing must be"),
        ({"reduction": "avg"}, "reduction must be one of"),
        ({"impl": "refrence"}, "Did you mean reference"),
        ({"backend": "cuda"}, "backend must be one of"),
    ],
)
def test_bad_arguments_are_named(axe, change, message):
    good = {"logits": torch.zeros(2, 3, 5), "targets": torch.ones(2, 2, dtype=torch.long)}
    with pytest.raises(InputError, match=message):
        axe(**good | {"input_lengths": [3, 3], "target_lengths": [2, 2]} | change)
