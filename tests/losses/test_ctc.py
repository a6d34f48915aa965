from itertools import groupby, product

import pytest
import torch
from devices import forms, on_device
from sentences import loss_and_gradient, random_batch

from fastexp import InputError
from fastexp.losses import ctc_alignment, ctc_can_align, ctc_loss


@pytest.fixture(params=forms("numba", "torch"))
def ctc(request):
    return on_device(ctc_loss, *request.param)


def small_batch(seed):
    return random_batch(seed, n_sentences=6, n_positions=5, n_targets=3, vocab_size=3)


def outputs_that_give(targets, n_positions, blank):
    everything = product(range(3), repeat=n_positions)
    return [output for output in everything if [t for t, _ in groupby(output) if t != blank] == targets.tolist()]


def by_enumeration(logits, targets, input_lengths, target_lengths, *, blank, label_smoothing, **_):
    losses = []
    for b, (m, n) in enumerate(zip(input_lengths.tolist(), target_lengths.tolist(), strict=True)):
        log_probs, outputs = logits[b, :m].log_softmax(-1), outputs_that_give(targets[b, :n], m, blank)
        loss = -log_probs[range(m), torch.tensor(outputs)].sum(1).logsumexp(0) if outputs else None
        smoothing = -label_smoothing * log_probs.mean(-1).sum()
        losses.append((1 - label_smoothing) * loss + smoothing if outputs else 0 * smoothing)
    return torch.stack(losses)


@pytest.mark.parametrize("seed", range(12))
def test_matches_enumeration_of_all_outputs(ctc, seed):
    logits, targets, *lengths = small_batch(seed)
    options = {"blank": 2 * (seed % 2), "label_smoothing": 0.1 * (seed % 3 == 0), "skip_unalignable": True}
    batch = logits, targets - seed % 2, *lengths
    torch.testing.assert_close(
        loss_and_gradient(ctc, *batch, **options), loss_and_gradient(by_enumeration, *batch, **options)
    )


@pytest.mark.parametrize("form", forms("numba", "torch")[1:3])
@pytest.mark.parametrize("seed", range(4))
def test_the_alignment_is_the_likeliest_output(form, seed):
    logits, targets, input_lengths, target_lengths = batch = small_batch(seed)
    tokens, positions = on_device(ctc_alignment, *form)(*batch)
    for b, (m, n) in enumerate(zip(input_lengths.tolist(), target_lengths.tolist(), strict=True)):
        outputs = outputs_that_give(targets[b, :n], m, 0)
        best = max(outputs, key=lambda output: logits[b, range(m), output].sum(), default=())
        starts = [j for j, token in enumerate(best) if token and (not j or best[j - 1] != token)]
        assert tokens[b].tolist() == [*best, *[-100] * (5 - len(best))]
        assert positions[b].tolist() == starts + [-100] * (3 - len(starts))
        assert ctc_can_align(targets, input_lengths, target_lengths)[b] == bool(outputs)


def test_a_pair_that_cannot_be_aligned_is_refused_or_left_out_of_the_means(ctc):
    logits, targets = random_batch(0, n_sentences=2)[0], torch.tensor([[1, 2, 2], [1, 2, 2]])
    with pytest.raises(InputError, match=r"input_lengths\[1\] is 3: CTC needs .* skip_unalignable"):
        ctc(logits, targets, [4, 3], [3, 3])
    for reduction in ("mean", "sentence_mean", "sum"):
        both = ctc(logits, targets, [4, 3], [3, 3], skip_unalignable=True, reduction=reduction)
        torch.testing.assert_close(both, ctc(logits[:1], targets[:1], [4], [3], reduction=reduction))


def test_long_and_very_unlikely_sentences(ctc):
    logits, targets, *_ = random_batch(1, n_sentences=2, n_positions=150, n_targets=70, vocab_size=30)
    batch = 100 * logits, targets, [150, 131], [70, 50]
    expected = loss_and_gradient(ctc_loss, *batch, impl="reference")
    assert expected[0].min() > 10_000
    torch.testing.assert_close(loss_and_gradient(ctc, *batch), expected)


def test_nan_and_impossible_targets_are_not_hidden_and_padding_is(ctc):
    logits = torch.zeros(3, 4, 4)
    logits[0, 1, 3] = logits[2, 3] = torch.nan
    logits[1, :, 2] = -torch.inf
    batch = logits.requires_grad_(), torch.tensor([[1, 2, -100]] * 3), [3] * 3, [2] * 3
    losses, gradient = loss_and_gradient(ctc, *batch, skip_unalignable=True)
    assert [losses[0].isnan(), losses[1].isposinf(), losses[2].isfinite()] == [True, True, True]
    assert gradient[2].isfinite().all()


def test_no_targets_at_all(ctc):
    logits = random_batch(5)[0]
    batch = (logits, torch.zeros(4, 0, dtype=torch.long), [4] * 4, [0] * 4)
    torch.testing.assert_close(ctc(*batch), -logits.log_softmax(-1)[..., 0].sum())
    assert ctc(logits[:0], torch.zeros(0, 3, dtype=torch.long), [], []) == 0


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_long_sentences_keep_their_digits_in_float32(backend):
    """torch's own, which is the reference, is off by 1e-3 here."""
    torch.manual_seed(0)
    logits, targets = torch.randn(1, 400, 500), torch.randint(1, 500, (1, 200))
    found, exact = (
        torch.autograd.grad(ctc_loss(x, targets, [400], [200], reduction="sum", **options), x)[0]
        for x, options in [
            (logits.requires_grad_(), {"backend": backend}),
            (logits.detach().double().requires_grad_(), {"impl": "reference"}),
        ]
    )
    torch.testing.assert_close(found, exact.float())
