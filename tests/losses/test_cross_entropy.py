import pytest
import torch
import torch.nn.functional as F

from fastexp import InputError
from fastexp.losses import CrossEntropyLoss


def test_equals_torch_over_the_real_tokens():
    torch.manual_seed(0)
    logits, targets, lengths = torch.randn(3, 5, 7), torch.randint(7, (3, 4)), torch.tensor([4, 1, 2])
    real = torch.arange(4) < lengths[:, None]
    expected = F.cross_entropy(logits[:, :4][real], targets[real], label_smoothing=0.1)
    loss = CrossEntropyLoss(label_smoothing=0.1)(logits, targets.where(real, -100), lengths, lengths)
    torch.testing.assert_close(loss, expected)


def test_observed_targets_cost_nothing():
    logits, targets = torch.randn(1, 3, 4, generator=torch.Generator().manual_seed(0)), torch.tensor([[1, 2, 3]])
    loss = CrossEntropyLoss(reduction="sum")(logits, targets, [3], [3], observed=targets == 2)
    torch.testing.assert_close(loss, F.cross_entropy(logits[0, ::2], targets[0, ::2], reduction="sum"))


def test_unequal_lengths_are_refused():
    with pytest.raises(InputError, match="input_lengths must equal target_lengths"):
        CrossEntropyLoss()(torch.zeros(1, 3, 4), torch.ones(1, 3, dtype=torch.long), [3], [2])


@pytest.mark.parametrize("fill", [torch.nan, -torch.inf])
def test_padding_gets_a_zero_gradient_whatever_it_holds(fill):
    logits = torch.zeros(2, 4, 6)
    logits[1, 2:] = fill
    targets = torch.tensor([[1, 2, 3, 4], [1, 2, -100, -100]])
    CrossEntropyLoss()(logits.requires_grad_(), targets, [4, 2], [4, 2]).backward()
    assert logits.grad.isfinite().all()
    assert not logits.grad[1, 2:].any()
