"""What only the Triton kernels could get wrong. The golden files run with the other forms' tests."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from devices import DEVICE, needs_gpu, needs_triton

import fastexp
from fastexp import InputError
from fastexp.losses import axe_loss
from fastexp.optimizers import SGD, Adagrad, RowwiseAdagrad

pytestmark = needs_triton


def sentences(n_sentences, n_positions, n_targets, vocab_size, dtype=torch.float64):
    torch.manual_seed(0)
    logits = (2 * torch.randn(n_sentences, n_positions, vocab_size)).to(DEVICE, dtype).requires_grad_()
    lengths = torch.randint(1, n_positions + 1, (n_sentences,)), torch.randint(n_targets + 1, (n_sentences,))
    lengths[0][0], lengths[1][0] = n_positions, n_targets
    return logits, torch.randint(1, vocab_size, (n_sentences, n_targets)), *lengths


def axe_and_gradient(logits, *labels, **options):
    losses = axe_loss(logits, *labels, reduction="none", delta=1.3, label_smoothing=0.1, **options)
    return losses, torch.autograd.grad(losses, logits, torch.linspace(-1.5, 2.5, len(losses)).to(losses))[0]


@pytest.mark.parametrize(("n_positions", "n_targets"), [(5, 3), (3, 4), (9, 7), (2, 8), (6, 13)])
@pytest.mark.parametrize("vocab_size", [8, 19])
def test_axe_across_the_edges_of_blocks(monkeypatch, n_positions, n_targets, vocab_size):
    monkeypatch.setattr("fastexp.losses.axe.in_triton.VOCABULARY_BLOCK", 8)
    monkeypatch.setattr("fastexp.losses.axe.in_triton.TARGET_BLOCK", 4)
    batch = sentences(2, n_positions, n_targets, vocab_size)
    torch.testing.assert_close(axe_and_gradient(*batch, backend="triton"), axe_and_gradient(*batch, impl="reference"))


def test_axe_with_a_whole_block_of_masked_tokens(monkeypatch):
    monkeypatch.setattr("fastexp.losses.axe.in_triton.VOCABULARY_BLOCK", 4)
    logits = torch.randn(1, 3, 9, device=DEVICE).masked_fill(torch.arange(9, device=DEVICE) < 4, -torch.inf)
    batch = (logits, torch.tensor([[5, 6]]), [3], [2])
    torch.testing.assert_close(axe_loss(*batch, blank=8, backend="triton"), axe_loss(*batch, blank=8, impl="reference"))


def test_axe_on_strided_inputs():
    logits, *labels = sentences(3, 4, 5, 7)
    reversed_layout = logits.permute(2, 1, 0).contiguous().permute(2, 1, 0)
    strided = [label.int().repeat_interleave(2, 0)[::2] for label in labels]
    torch.testing.assert_close(
        axe_and_gradient(reversed_layout, *strided, backend="triton"),
        axe_and_gradient(logits, *labels, impl="reference"),
    )


@pytest.mark.parametrize("far", [0, 1, 2], ids=["sentences", "positions", "tokens"])
def test_axe_at_offsets_past_32_bits(far):
    """Only the few elements in use are touched, so the 4 GiB cost nothing."""
    logits, *labels = sentences(3, 3, 2, 3, torch.float16)
    strides = [(2**30 + 16, 3, 1), (3, 2**30 + 16, 1), (3, 1, 2**30 + 16)][far]
    spread = torch.empty_strided(logits.shape, strides, dtype=logits.dtype, device=DEVICE).copy_(logits.detach())
    torch.testing.assert_close(
        axe_and_gradient(spread.requires_grad_(), *labels, backend="triton"),
        axe_and_gradient(logits, *labels, impl="reference"),
    )


@needs_gpu
@pytest.mark.parametrize("shape", [(5, 127, 128, 4097), (3, 300, 517, 50), (64, 63, 65, 12_345), (2, 1, 1, 2)])
def test_axe_at_real_sizes_and_bit_for_bit_again(shape):
    batch = sentences(*shape)
    found = axe_and_gradient(*batch, backend="triton")
    torch.testing.assert_close(found, axe_and_gradient(*batch, backend="torch"))
    for _ in range(5):
        torch.testing.assert_close(axe_and_gradient(*batch, backend="triton"), found, rtol=0, atol=0)


@needs_gpu
def test_axe_writes_a_gradient_of_more_than_32_bits_of_elements():
    if torch.cuda.mem_get_info()[0] < 10 << 30:
        pytest.skip("This needs 10 GiB of the GPU's memory")
    logits, *labels = sentences(1, 64, 60, 32_000, torch.bfloat16)
    many = [values.detach().expand(1100, *values.shape[1:]) for values in (logits, *labels)]
    (gradient,) = torch.autograd.grad(axe_loss(many[0].requires_grad_(), *many[1:], reduction="sum"), many[0])
    assert gradient.numel() > 2**31
    assert gradient[-1].equal(torch.autograd.grad(axe_loss(logits, *labels, reduction="sum"), logits)[0][0])


def updated(make, rows, dim, dtype=torch.float64, **options):
    torch.manual_seed(0)
    table = torch.nn.Parameter(torch.randn(dim, int(rows.max()) + 2).to(DEVICE, dtype).T)
    optimizer = make([table], 0.1, **options)
    for _ in range(2):
        values = torch.randn(len(rows), 2 * dim).to(table)[:, ::2]
        table.grad = torch.sparse_coo_tensor(rows[None].to(DEVICE), values, table.shape, check_invariants=True)
        optimizer.step()
    return table.detach(), optimizer.state[table]


@pytest.mark.parametrize("make", [SGD, Adagrad, RowwiseAdagrad])
@pytest.mark.parametrize("dim", [1, 65, 600])
def test_updates_with_runs_across_the_edges_of_tiles(make, dim):
    rows = torch.tensor([3] * 9 + [0] * 4 + [5, 1] + [7] * 5)[torch.randperm(20, generator=torch.manual_seed(0))]
    torch.testing.assert_close(updated(make, rows, dim, backend="triton"), updated(make, rows, dim, impl="reference"))


@needs_gpu
@pytest.mark.parametrize("make", [SGD, Adagrad, RowwiseAdagrad])
@pytest.mark.parametrize("dim", [16, 100, 3000])
def test_updates_at_real_sizes_and_bit_for_bit_again(make, dim):
    rows = (torch.rand(5001, generator=torch.manual_seed(0)) ** -1.5).long() % 2000
    torch.testing.assert_close(updated(make, rows, dim, backend="triton"), updated(make, rows, dim, impl="reference"))
    first, *others = (updated(make, rows, dim, torch.float32, backend="triton") for _ in range(4))
    torch.testing.assert_close(others, [first] * 3, rtol=0, atol=0)


@pytest.mark.parametrize(("capability", "dtype"), [(80, "fp32"), (80, "fp16"), (90, "bf16"), (90, "fp64")])
def test_every_kernel_compiles(capability, dtype, tmp_path):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), str(capability), dtype]
    done = subprocess.run(command, env=environment | {"TRITON_CACHE_DIR": tmp_path}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    sources = "".join(path.read_text() for path in Path(fastexp.__file__).parent.rglob("*.py"))
    assert set(done.stdout.split()) == set(re.findall(r"@triton\.jit.*\ndef (\w+)", sources))


def test_triton_on_the_cpu_is_refused_unless_it_is_interpreted(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(InputError, match="TRITON_INTERPRET=1"):
        axe_loss(torch.zeros(1, 2, 3), torch.tensor([[1]]), [2], [1], backend="triton")
