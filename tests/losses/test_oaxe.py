import math
from itertools import permutations

import pytest
import torch
from devices import DEVICE, on_device
from sentences import loss_and_gradient, random_batch

from fastexp import InputError
from fastexp.losses import OaXELoss, oaxe_alignment, oaxe_loss


@pytest.fixture(params=["reference", "optimized"])
def oaxe(request):
    return on_device(oaxe_loss, {"impl": request.param}, DEVICE)


def square_batch(seed, **options):
    logits, targets, lengths, _ = random_batch(seed, n_positions=5, n_targets=5, **options)
    return logits, targets, lengths, lengths


def best_order(costs, targets):
    return list(min(permutations(targets.tolist()), key=lambda order: sum(costs[j][t] for j, t in enumerate(order))))


def by_enumeration(logits, targets, lengths, _, *, truncation, label_smoothing, reduction):
    losses = []
    for b, n in enumerate(lengths.tolist()):
        costs = -logits[b, :n].log_softmax(-1)
        matched = costs[range(n), best_order(costs.tolist(), targets[b, :n])]
        kept = matched[(-matched).exp() >= truncation].sum()
        losses.append((1 - label_smoothing) * kept + label_smoothing * costs.mean(-1).sum())
    return torch.stack(losses)


@pytest.mark.parametrize("seed", range(12))
def test_matches_enumeration_of_all_orders(oaxe, seed):
    batch, options = square_batch(seed), {"truncation": 0.15 * (seed % 2), "label_smoothing": 0.1 * (seed % 3 == 0)}
    torch.testing.assert_close(
        loss_and_gradient(oaxe, *batch, **options), loss_and_gradient(by_enumeration, *batch, **options)
    )


def test_truncation_is_a_probability(oaxe):
    logits = torch.tensor([[[0.16, 0.01, 0.83], [0.01, 0.14, 0.85]]]).log()
    loss = oaxe(logits, torch.tensor([[1, 0]]), [2], [2], truncation=0.15, reduction="sum")
    assert loss.item() == pytest.approx(-math.log(0.16))


def test_the_alignment_is_the_best_order():
    logits, targets, lengths, _ = batch = square_batch(0, n_sentences=8)
    tokens, positions = oaxe_alignment(*batch)
    for b, n in enumerate(lengths.tolist()):
        assert tokens[b].tolist() == best_order((-logits[b].log_softmax(-1)).tolist(), targets[b, :n]) + [-100] * (
            5 - n
        )
        assert tokens[b, positions[b, :n]].equal(targets[b, :n])
        assert sorted(positions[b].tolist()) == [*[-100] * (5 - n), *range(n)]


def test_nan_and_impossible_targets_are_not_hidden_and_padding_is(oaxe):
    logits = torch.zeros(3, 3, 4)
    logits[0, 1, 3] = logits[2, 2] = torch.nan
    logits[1, :, 2] = -torch.inf
    losses = oaxe(logits, torch.tensor([[1, 2, -100]] * 3), [2] * 3, [2] * 3, reduction="none")
    assert [losses[0].isnan(), losses[1].isposinf(), losses[2].isfinite()] == [True, True, True]


def test_truncation_waits_for_a_trained_model():
    assert [OaXELoss(truncation=None, pretrained=trained).truncation for trained in (False, True)] == [0, 0.15]
    with pytest.raises(InputError, match="init_from"):
        OaXELoss(truncation=0.15, pretrained=False)


def test_unequal_lengths_are_refused(oaxe):
    with pytest.raises(InputError, match="input_lengths must equal target_lengths"):
        oaxe(torch.zeros(1, 3, 4), torch.ones(1, 3, dtype=torch.long), [3], [2])
