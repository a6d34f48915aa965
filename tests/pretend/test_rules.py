"""The pretended GPU enforces its rules. Without them, the tests beside this file could not fail."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F


def test_devices_do_not_mix(gpu, card):
    with pytest.raises(RuntimeError, match="two devices"):
        torch.ones(2, device=gpu) + torch.ones(2)


def test_only_mps_lacks_float64(gpu, card):
    if gpu == "cuda":
        assert torch.ones(2, device=gpu).double().is_cuda
    else:
        with pytest.raises(TypeError):
            torch.ones(2, device=gpu).double()


def test_a_bad_index_ends_the_use_of_the_card(cuda, card):
    table = torch.ones(2, 2, device="cuda")
    with pytest.raises(IndexError):
        F.embedding(torch.tensor([-1], device="cuda"), table)
    with pytest.raises(RuntimeError, match="device-side assert"):
        table.sum()
    card.asserted = None


def test_masks_depend_on_the_dtype(cuda, card):
    masks = []
    for dtype in (torch.float32, torch.float32, torch.bfloat16, torch.float64):
        torch.manual_seed(0)
        masks.append(tuple(F.dropout(torch.ones(64, dtype=dtype, device="cuda")).bool().tolist()))
    assert (masks[0] == masks[1], len(set(masks))) == (True, 3)


def test_cudnn_has_no_backward_pass_in_evaluation_mode(cuda, card):
    output, _ = nn.GRU(2, 2).cuda().eval()(torch.ones(3, 2, device="cuda"))
    with pytest.raises(RuntimeError, match="training mode"):
        output.sum().backward()


def test_attention_needs_aligned_rows(cuda, card):
    with pytest.raises(RuntimeError, match="aligned"):
        torch.ops.pretend.read_bias(torch.ones(2, 13, device="cuda"))
