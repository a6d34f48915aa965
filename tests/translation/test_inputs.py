"""What the model is shown in training, and what is then scored."""

import numpy as np
import pytest
import torch

from fastexp.datasets import TranslationTask
from fastexp.datasets.translation import objective
from fastexp.datasets.translation.batches import TranslationBatch
from fastexp.datasets.translation.objective import glance, n_masked, shown_at_random
from fastexp.datasets.translation.vocabulary import MASK, ListedPieces
from fastexp.losses import AXELoss, CrossEntropyLoss, CTCLoss, OaXELoss
from fastexp.models import NATransformer

SEEDS = torch.from_numpy(np.random.PCG64(0).random_raw(6000).astype(np.int64))


def test_masks_are_uniform_in_number_and_in_place():
    lengths, real = torch.full((6000,), 4), torch.arange(6).expand(6000, 6) < 4
    counts = n_masked(SEEDS, lengths)
    assert counts.bincount().tolist() == pytest.approx([0, *[1500] * 4], rel=0.07)
    shown = shown_at_random(SEEDS, real, lengths - counts)
    assert shown.sum(1).equal(lengths - counts)
    assert shown.sum(0).tolist() == pytest.approx([*[2250] * 4, 0, 0], rel=0.05)
    assert shown_at_random(SEEDS[7:9], real[:2, :4], (lengths - counts)[7:9]).equal(shown[7:9, :4])


def test_glancing_shows_a_share_of_the_number_of_mistakes():
    wanted = torch.tensor([[4] * 10 + [-100] * 2] * 3)
    predicted = torch.tensor([[4] * 12, [5] * 5 + [4] * 7, [5] * 12])
    shown = glance(SEEDS[:3], predicted, wanted, 0.3)
    assert shown.sum(1).tolist() == [0, 1, 3]
    assert not shown[:, 10:].any()


def step(loss, inputs, number=1, rows=slice(None)):
    """The counts and sums of a step, and the keywords that the model and the loss got."""
    torch.manual_seed(0)
    facts, vocabulary = {"head": loss.head, "max_length": 12}, ListedPieces.of("abcdefghijklmnop", "subword_nmt")
    model, tokens, lengths = NATransformer(20, width=8, **facts), torch.randint(4, 20, (2, 8, 10)), torch.arange(3, 11)
    content = np.frombuffer(vocabulary.content, np.uint8)
    task, given = TranslationTask(model, loss, vocabulary=content, inputs=inputs, total_steps=9, **facts), {}
    for module in (model, loss):
        module.register_forward_pre_hook(lambda _, args, kwargs: given.update(kwargs), with_kwargs=True)
    batch = TranslationBatch(*(part[rows] for part in (tokens[0], lengths, tokens[1], lengths, SEEDS[:8])), [])
    return task.counts(batch), task(batch, number).sums, given | {"batch": batch}


@pytest.mark.parametrize(
    ("make", "inputs", "spares_shown"),
    [
        (CrossEntropyLoss, "cmlm", True),
        (CrossEntropyLoss, "glancing", True),
        (AXELoss, "cmlm", False),
        (AXELoss, "observed", True),
        (AXELoss, "glancing", False),
        (OaXELoss, "glancing", False),
        (CTCLoss, "glancing", False),
    ],
)
def test_who_is_told_what_was_shown(make, inputs, spares_shown):
    counts, sums, given = step(make(), inputs)
    is_shown = given["shown"] != MASK
    assert is_shown.any()
    assert ("observed" in given) == spares_shown
    if spares_shown:
        assert given["observed"].equal(is_shown)
        assert given["shown"][is_shown].equal(given["batch"].targets[is_shown])
    assert counts["tokens"] == 52 - (int(is_shown.sum()) if (make, inputs) == (CrossEntropyLoss, "cmlm") else 0)
    halves = [step(make(), inputs, rows=rows)[1]["tokens"] for rows in (slice(3), slice(3, 8))]
    torch.testing.assert_close(sum(halves), sums["tokens"])


def test_glancing_falls_over_the_run(monkeypatch):
    ratios = []
    monkeypatch.setattr(objective, "glance", lambda *arguments: ratios.append(arguments[-1]) or glance(*arguments))
    for number in (1, 5, 9, 12):
        step(CTCLoss(), "glancing", number)
    assert ratios == pytest.approx([0.5, 0.4, 0.3, 0.3])


@pytest.mark.parametrize("make", [AXELoss, OaXELoss, CTCLoss])
def test_fusing_changes_nothing(make):
    (_, plain, not_given), (_, fused, given) = (step(make(fused=fused), "masked") for fused in (False, "auto"))
    assert "projection" in given.keys() - not_given.keys()
    torch.testing.assert_close(fused, plain)
