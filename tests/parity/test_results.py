"""Growth over sizes, and a result in CI. The costs are given, so that nothing depends on the clock."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from fastexp import InputError, PairResult, check_distribution, check_pair, check_scaling
from fastexp.parity.costs import Costs


def costs(before, after, peak_mb=(4.0, 1.0)):
    ratio = before / after
    return Costs((before, after), peak_mb, ratio, (0.9 * ratio, 1.1 * ratio), 9)


def test_exponents_the_crossover_and_the_plot(tmp_path):
    def check(reference, candidate, inputs):
        (n,) = inputs
        return PairResult(n_cases=1, costs=costs(1e-6 * n**2, 3e-4 * n, (n / 8, math.nan)))

    result = check_scaling(None, None, lambda n: (n,), np.array([1000, 10, 100, 10_000]), check=check)
    assert result.growth.time_exponents == pytest.approx((2, 1))
    assert result.growth.memory_exponents == pytest.approx((1, math.nan), nan_ok=True)
    assert result.growth.crossover == pytest.approx(300)
    assert "The candidate is faster from a size of about 300." in str(result)
    assert json.loads(result.to_json())["growth"]["memory_exponents"][1] is None
    assert "| 10,000 | yes |" in result.to_markdown()
    assert result.plot(tmp_path / "growth.png").axes[0].lines[0].get_ydata()[-1] == 100
    assert (tmp_path / "growth.png").read_bytes().startswith(b"\x89PNG")


def test_a_difference_at_one_size_and_the_memory_at_all():
    def pairwise(x):
        return (x[:, None] * x).sum(1)

    sizes = [128, 256, 512]
    result = check_scaling(pairwise, lambda x: x * x[:300].sum(), lambda n: (torch.rand(n),), sizes, time_s=1e-3)
    assert str(result.difference).startswith("at size 512, output")
    assert result.growth.same == [True, True, False]
    assert result.growth.memory_exponents[0] == pytest.approx(2, abs=0.15)


def test_random_code_is_checked_in_distribution():
    options = {"check": check_distribution, "n_draws": 100, "time_s": 0, "allow": ["small_bias"]}
    result = check_scaling(np.random.permutation, torch.randperm, lambda n: (n,), [4, 8], **options)
    assert "The same in distribution on 2 size(s)" in str(result)
    with pytest.raises(InputError, match="two different numbers"):
        check_scaling(abs, abs, lambda n: (n,), [4, 4])


def test_a_requirement_is_judged_by_the_interval():
    result = PairResult(n_cases=1, costs=costs(2.0, 1.0))
    assert result.require(speedup=1.8, memory_ratio=0.25) is result
    for unmet, targets, words in [
        (result, {"speedup": 1.9}, "1.80x to 2.20x"),
        (result, {"memory_ratio": 0.2}, "not 1 MiB"),
        (replace(result, costs=costs(2.0, 1.0, (4.0, math.nan))), {"memory_ratio": 9}, "not measured"),
        (replace(result, costs=None), {"speedup": 0.1}, "not measured"),
        (check_pair(abs, float, (-1.5,), time_s=1e-3), {"speedup": 1e-9}, "DIFFERENT"),
    ]:
        with pytest.raises(AssertionError, match=words):
            unmet.require(**targets)


def test_json_markdown_and_the_timed_cases():
    result = check_pair(torch.abs, torch.abs, [(torch.rand(3),)] * 9, time_s=1e-3)
    assert "rounds of cases 1 to 8 of 9" in str(result)
    assert json.loads(result.to_json())["costs"]["speedup_interval"] == list(result.costs.speedup_interval)
    wrong = check_pair(lambda: {"<b>|": torch.ones(2)}, lambda: {"<b>|": torch.full([2], math.nan)}, (), time_s=0)
    record = json.loads(wrong.to_json())
    assert (record["same"], record["difference"]["index"], record["difference"]["found"]) == (False, [0], None)
    assert wrong.to_markdown().startswith("### Not the same.\n\n    DIFFERENT, on case 1: output['<b>|']")
