import itertools

import numpy as np
import pytest
import torch
from devices import forms, on_device

from fastexp import InputError
from fastexp.losses import TripletLoss, mine_triplets, supcon_loss, triplet_loss

CASES = ["tiny", "pk", "ragged", "unit", "duplicates", "separated", "b256", "fsdd"]
RULES = [
    pytest.param({"mining": mining, "margin": margin, "distance": distance}, id=f"{mining}-{margin}-{distance}")
    for mining, margin, distance in itertools.product(["hard", "all", "semihard"], [0.3, None], ["euclidean", "cosine"])
]


@pytest.fixture(params=forms("numba", "torch"))
def form(request):
    return request.param


@pytest.fixture
def loss(form):
    return on_device(triplet_loss, *form)


@pytest.fixture
def mine(form):
    return lambda *args, **kwargs: torch.stack(on_device(mine_triplets, *form)(*args, **kwargs), 1).tolist()


def with_gradient(loss, embeddings, labels, **options):
    embeddings = torch.as_tensor(embeddings).clone().requires_grad_()
    value = loss(embeddings, torch.as_tensor(labels), **options)
    return value.detach(), torch.autograd.grad(-1.5 * value, embeddings)[0] / -1.5


def uneven_batch(n_rows=21, dim=5, seed=0):
    torch.manual_seed(seed)
    return torch.randn(n_rows, dim, dtype=torch.float64), torch.cat(
        [torch.randint(4, (n_rows - 1,)), torch.tensor([9])]
    )


def by_loops(embeddings, labels, *, mining, margin, distance):
    def d(i, j):
        a, b = embeddings[i], embeddings[j]
        return (a - b).norm() if distance == "euclidean" else 1 - a @ b / (a.norm() * b.norm())

    rows, costs = range(len(labels)), []
    for a in rows:
        nears = [d(a, p) for p in rows if labels[p] == labels[a] and p != a]
        fars = [d(a, n) for n in rows if labels[n] != labels[a]]
        pairs = [(max(nears), min(fars))] if mining == "hard" and nears else itertools.product(nears, fars)
        for near, far in pairs:
            if mining != "semihard" or 0 < far - near <= (margin or np.inf):
                costs.append((near - far).exp().log1p() if margin is None else (near - far + margin).relu())
    return torch.stack(costs).mean()


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("variant", ["hard_margin", "hard_soft", "all_margin", "all_soft"])
def test_golden_losses(loss, golden, case, variant):
    saved = np.load(golden(f"clips/loss_{case}_{variant}.npz"))
    options = {"mining": str(saved["mining"]), "margin": None if np.isnan(saved["margin"]) else float(saved["margin"])}
    for dtype, tolerance in [("float64", 1e-9), ("float32", 2e-5)][: 1 if case == "b256" else 2]:
        found = with_gradient(loss, saved["embeddings"].astype(dtype), saved["labels"], **options)
        for value, key in zip(found, ("loss", "grad"), strict=True):
            np.testing.assert_allclose(value, saved[key], rtol=0, atol=tolerance)


@pytest.mark.parametrize("case", CASES)
def test_golden_hard_triplets(mine, golden, case):
    saved = np.load(golden(f"clips/triplets_{case}.npz"))
    assert mine(torch.tensor(saved["embeddings"]), saved["labels"]) == saved["triplets"].tolist()


def test_golden_other_losses(loss, mine, golden):
    saved = np.load(golden("clips/other_losses.npz"))
    batch, margin = (saved["embeddings"], saved["labels"]), float(saved["margin"])
    found = {
        "supcon": with_gradient(supcon_loss, *batch),
        "all_nonzero": with_gradient(loss, *batch, mining="all", margin=margin, reduction="mean_active"),
        "semihard": with_gradient(loss, *batch, mining="semihard", margin=margin),
    }
    for name, (value, gradient) in found.items():
        np.testing.assert_allclose(value, saved[f"{name}_loss"], rtol=0, atol=1e-9)
        np.testing.assert_allclose(gradient, saved[f"{name}_grad"], rtol=0, atol=1e-9)
    mined = mine(torch.tensor(batch[0]), batch[1], mining="semihard", margin=margin)
    assert mined == sorted(saved["semihard_triplets"].tolist())


@pytest.mark.parametrize("rule", RULES)
def test_uneven_classes_match_plain_loops_and_gradcheck(loss, rule):
    embeddings, labels = uneven_batch(13, 3)
    expected = with_gradient(by_loops, embeddings, labels, **rule)
    torch.testing.assert_close(with_gradient(loss, embeddings, labels, **rule), expected, rtol=0, atol=1e-10)
    assert torch.autograd.gradcheck(lambda x: loss(x, labels, **rule), embeddings.requires_grad_(), nondet_tol=1e-12)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("shape", ["far from the origin", "tight clusters", "bfloat16", "float16"])
@pytest.mark.parametrize("form", forms("numba", "torch", with_reference=False))
def test_narrow_floats_lose_no_digits(loss, rule, shape):
    embeddings, labels = uneven_batch(40, 17)
    if shape == "tight clusters":  # Two labels share each cluster, so near pairs are of both kinds.
        embeddings = embeddings * 1e-3 + embeddings[labels // 2]
    embeddings = (embeddings + 1000 * (shape == "far from the origin")).to(getattr(torch, shape, torch.float32))
    with torch.autocast("cpu"):
        value, gradient = with_gradient(loss, embeddings, labels, **rule)
    exact = with_gradient(triplet_loss, embeddings.double(), labels, **rule, impl="reference")
    assert value.dtype == torch.float32
    assert value.item() == pytest.approx(exact[0].item(), rel=1e-5)
    assert (gradient - exact[1]).norm() <= max(2e-5, 2 * torch.finfo(gradient.dtype).eps) * exact[1].norm()


@pytest.mark.parametrize("mining", ["hard", "all", "semihard"])
def test_exact_ties_and_the_edges_of_the_hinge(loss, mine, mining):
    torch.manual_seed(0)
    embeddings, labels = torch.randint(5, (32, 1)).float(), torch.randint(3, (32,))
    options = {"mining": mining, "margin": 2.0}
    expected = mine_triplets(embeddings, labels, **options, impl="reference")
    assert mine(embeddings, labels, **options) == torch.stack(expected, 1).tolist()
    options["reduction"] = "mean_active"
    torch.testing.assert_close(
        with_gradient(loss, embeddings, labels, **options),
        with_gradient(triplet_loss, embeddings, labels, **options, impl="reference"),
    )


def test_an_anchor_is_never_its_own_positive(mine):
    assert mine(torch.ones(4, 2), [0, 0, 1, 1]) == [[0, 1, 2], [1, 0, 2], [2, 3, 0], [3, 2, 0]]


@pytest.mark.parametrize("mining", ["hard", "all"])
def test_a_row_of_zeros_is_at_cosine_distance_one(loss, mining):
    embeddings = torch.tensor([[0.0, 0], [0, 0], [1, 0], [1, 0]])
    assert loss(embeddings, [0, 0, 1, 1], mining=mining, margin=0.5, distance="cosine").item() == pytest.approx(0.25)


def test_the_soft_form_does_not_overflow(loss):
    embeddings = torch.tensor([[0.0], [500], [1]])
    value, gradient = with_gradient(loss, embeddings, [0, 0, 1], margin=None, mining="all", reduction="sum")
    assert value.item() == pytest.approx(499 + 1.3133, abs=1e-3)
    assert gradient.isfinite().all()


@pytest.mark.parametrize("rule", RULES[::2])
@pytest.mark.parametrize("labels", [[], [4], [1, 2, 3], [7, 7, 7]])
def test_no_triplet_costs_nothing(loss, mine, rule, labels):
    batch = torch.randn(len(labels), 3), torch.tensor(labels, dtype=torch.long)
    value, gradient = with_gradient(loss, *batch, **rule)
    assert (value, gradient.any(), mine(*batch, **rule)) == (0, False, [])


@pytest.mark.parametrize("rule", RULES[::2])
@pytest.mark.parametrize("rubbish", [torch.nan, torch.inf])
def test_a_row_that_is_not_finite_is_not_hidden(loss, mine, rule, rubbish):
    embeddings, labels = uneven_batch()
    embeddings[-1, 0] = rubbish
    assert loss(embeddings, labels, **rule).isnan()
    with pytest.raises(InputError, match=r"embeddings\[20\] is not finite"):
        mine(embeddings, labels, **rule)


@pytest.mark.parametrize("rule", RULES)
def test_the_module_reports_its_mined_triplets(form, rule):
    (embeddings, labels), module = uneven_batch(), TripletLoss(**rule, **form[0])
    module(embeddings.to(form[1]), labels)
    a, p, n = (embeddings[rows] for rows in mine_triplets(embeddings, labels, **rule))
    measure = (
        (lambda x, y: (x - y).norm(dim=1))
        if rule["distance"] == "euclidean"
        else lambda x, y: 1 - torch.cosine_similarity(x, y)
    )
    near, far = measure(a, p), measure(a, n)
    active = (near - far + (rule["margin"] or torch.inf) > 0).double()
    assert [float(value) for value in module.stats.values()] == pytest.approx(
        [len(a), *(values.mean().item() for values in (active, near, far))]
    )


@pytest.mark.parametrize(
    ("embeddings", "labels", "words"),
    [(torch.ones(4, 2), "aabb", ["collapsed"]), (torch.eye(3), "abc", ["no triplet"]), (torch.eye(4), "aabb", [])],
)
def test_the_module_warns_once(form, caplog, embeddings, labels, words):
    module = TripletLoss(**form[0])
    for _ in range(3):
        module(embeddings.to(form[1]), list(labels)).item()
    assert len(caplog.messages) == len(words)
    assert all(word in caplog.text for word in words)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": [0.0, float("nan"), 1.0]}, r"labels\[1\] is NaN"),
        ({"labels": [0, 1]}, r"labels must have shape \(3,\)"),
        ({"embeddings": torch.ones(3)}, r"shape \(B, D\)"),
        ({"margin": -1}, "margin must be at least 0"),
        ({"mining": "semi-hard"}, "Did you mean semihard"),
        ({"reduction": "none"}, "reduction must be one of"),
        ({"backend": "triton"}, "backend must be one of"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(InputError, match=message):
        triplet_loss(**{"embeddings": torch.eye(3), "labels": [0, 0, 1]} | change)


def test_supcon_leaves_out_rows_without_a_positive():
    assert supcon_loss(torch.eye(3), [0, 0, 1]).item() == pytest.approx(np.log(2))
    for labels in ([5], [0, 1, 2]):
        value, gradient = with_gradient(supcon_loss, torch.randn(len(labels), 3), labels)
        assert (value, gradient.any()) == (0, False)


@pytest.mark.parametrize("n_rows", [7, 8, 9, 64, 131, 400])
@pytest.mark.parametrize("n_classes", [2, 40])
def test_the_hardest_triplets_across_the_edges_of_strips(mine, n_rows, n_classes):
    torch.manual_seed(n_rows)
    embeddings, labels = torch.randint(4, (n_rows, 5)) + 1000.0, torch.randint(n_classes, (n_rows,))
    assert mine(embeddings, labels) == torch.stack(mine_triplets(embeddings, labels, impl="reference"), 1).tolist()


@pytest.mark.parametrize(("mining", "theirs"), [("hard", "BatchHardMiner"), ("semihard", "TripletMarginMiner")])
def test_the_miner_serves_pytorch_metric_learnings_cross_batch_memory(mining, theirs):
    from pytorch_metric_learning import losses, miners

    from fastexp.losses import TripletLoss, TripletMiner

    torch.manual_seed(0)
    options = {"margin": 0.2, "type_of_triplets": mining} if mining == "semihard" else {}
    both = TripletMiner(mining=mining), getattr(miners, theirs)(**options)
    memories = [losses.CrossBatchMemory(losses.TripletMarginLoss(0.2), 8, 40, miner) for miner in both]
    for _ in range(5):
        points, labels = torch.nn.functional.normalize(torch.randn(12, 8)), torch.arange(12) % 4
        found, expected = (memory(points, labels) for memory in memories)
        torch.testing.assert_close(found, expected)
    anchors, positives, negatives = both[0].sample(points, labels.tolist())
    by_hand = torch.nn.functional.triplet_margin_loss(anchors, positives, negatives, 0.2, eps=0)
    torch.testing.assert_close(losses.MultipleLosses([TripletLoss(mining=mining)])(points, labels), by_hand)
