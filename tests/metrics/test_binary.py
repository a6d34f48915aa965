import math

import numpy as np
import pytest

from fastexp import InputError
from fastexp.metrics import binary, log_loss, roc_auc


@pytest.mark.parametrize("seed", range(5))
def test_auc_counts_every_pair_and_halves_ties(monkeypatch, seed):
    monkeypatch.setattr(binary, "BLOCK", 7)
    generator = np.random.default_rng(seed)
    scores, labels = generator.integers(8, size=90).astype(np.float32), generator.random(90) < 0.3
    assert roc_auc(scores, labels) == pytest.approx((np.sign(scores[labels, None] - scores[~labels]).mean() + 1) / 2)


def test_auc_is_undefined_for_one_class_or_nan():
    assert math.isnan(roc_auc([0.1, 0.2], [1, 1]))
    assert math.isnan(roc_auc([0.1, math.nan], [0, 1]))
    with pytest.raises(InputError, match="0 or 1"):
        roc_auc([0.1, 0.2], [-1, 1])


def test_log_loss_does_not_saturate():
    assert log_loss([0, 500, 500], [1, 1, 0]) == pytest.approx((math.log(2) + 500) / 3)
