"""A user's Triton kernel as the candidate, right and wrong. Without a GPU it runs in Triton's interpreter."""

import runpy
from pathlib import Path

import pytest
import torch
from devices import DEVICE, needs_triton

from fastexp import check_pair

pytestmark = needs_triton
EXAMPLE = Path(__file__).parents[2] / "examples/triton_kernel.py"
WITHOUT_FLOAT64 = (
    "        x, weight = x.contiguous()",
    "        assert x.itemsize < 8\n        x, weight = x.contiguous()",
)


@pytest.fixture(params=[(), (WITHOUT_FLOAT64,)], ids=["casts", "refuses_float64"])
def check(request, tmp_path):
    def check(*edits, dtype=torch.float32, **options):
        source = EXAMPLE.read_text()
        for old, new in (*request.param, *edits):
            assert source.count(old) == 1
            source = source.replace(old, new)
        (tmp_path / "kernel.py").write_text(source)  # Triton reads a kernel's source.
        module = runpy.run_path(tmp_path / "kernel.py")
        torch.manual_seed(0)
        inputs = torch.randn(3, 50).to(DEVICE, dtype), torch.randn(50).to(DEVICE, dtype)
        return check_pair(module["reference"], module["RMSNorm"].apply, inputs, time_s=0, **options)

    return check


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_right_kernel_passes(check, dtype):
    result = check(dtype=dtype)
    assert result.verdict in ("identical", "equivalent"), result
    assert result.gradients_of == ["input[0]", "input[1]"]


@pytest.mark.parametrize(
    ("old", "new", "role"),
    [
        ("values * values) / width", "values * values) / block", "output"),
        ("values * values) / width", "values * values) / (width - 1)", "output"),
        ("width + eps)", "width + 1000 * eps)", "output"),
        ("    scale = tl.rsqrt", "    values = values.to(tl.float16).to(tl.float32)\n    scale = tl.rsqrt", "output"),
        ("upstream * normed) / width", "upstream * normed) / block", "gradient"),
        ("dy.contiguous()", "dy", "gradient"),
        ("/ width), inside)", "/ width), columns < width - 1)", "gradient"),
    ],
)
def test_a_wrong_kernel_is_different(check, old, new, role):
    result = check((old, new))
    assert (result.verdict, result.difference and result.difference.role) == ("different", role), result


def test_a_wrong_kernel_in_half_precision_is_different(check):
    assert check(("* values) / width", "* values) / (width - 1)"), dtype=torch.float16).verdict == "different"


@pytest.mark.slow
def test_exploring_finds_a_kernel_that_ignores_strides(check):
    result = check(("x.contiguous(), weight", "x, weight"), explore=600)
    assert (result.verdict, bool(result.reproduction)) == ("different", True)


@pytest.mark.slow
def test_the_example_runs(capsys):
    runpy.run_path(EXAMPLE, run_name="__main__")
    assert "The same on 2 case(s)" in capsys.readouterr().out
