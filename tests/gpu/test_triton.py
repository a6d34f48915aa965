"""What only the Triton kernels could get wrong. The golden files run with the other forms' tests."""

import json
import os
import re
import subprocess
import sys
from functools import partial, partialmethod
from importlib import import_module
from pathlib import Path

import pytest
import torch
from devices import DEVICE, needs_gpu, needs_triton
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

import fastexp
from fastexp import InputError
from fastexp.kernels import backends
from fastexp.losses import AXELoss, axe_loss
from fastexp.optimizers import SGD, Adagrad, RowwiseAdagrad
from fastexp.support.terminal import log

pytestmark = needs_triton
AXE, TABLES = "fastexp.losses.axe_triton", "fastexp.optimizers.in_triton"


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
    monkeypatch.setattr("fastexp.losses.axe_triton.VOCABULARY_BLOCK", 8)
    monkeypatch.setattr("fastexp.losses.axe_triton.TARGET_BLOCK", 4)
    batch = sentences(2, n_positions, n_targets, vocab_size)
    torch.testing.assert_close(axe_and_gradient(*batch, backend="triton"), axe_and_gradient(*batch, impl="reference"))


def test_axe_with_a_whole_block_of_masked_tokens(monkeypatch):
    monkeypatch.setattr("fastexp.losses.axe_triton.VOCABULARY_BLOCK", 4)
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
    summed = partial(axe_loss, reduction="sum", backend="triton")
    (gradient,) = torch.autograd.grad(summed(many[0].requires_grad_(), *many[1:]), many[0])
    assert gradient.numel() > 2**31
    assert gradient[-1].equal(torch.autograd.grad(summed(logits, *labels), logits)[0][0])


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


@pytest.mark.parametrize(("capability", "dtype"), [(80, "float16"), (80, "float64"), (90, "bfloat16"), (90, "float32")])
@pytest.mark.slow
def test_every_kernel_compiles_as_it_is_launched_and_loads_vectors(capability, dtype, tmp_path):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), str(capability), dtype]
    done = subprocess.run(command, env=environment | {"TRITON_CACHE_DIR": tmp_path}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    vector_loads = json.loads(done.stdout)
    sources = "".join(path.read_text() for path in Path(fastexp.__file__).parent.rglob("*.py"))
    assert set(vector_loads) == set(re.findall(r"@triton\.jit.*\ndef ([a-z]\w+)", sources))
    assert all(vector_loads[name] for name in ("score_positions", "write_gradient", "update_rows"))


@pytest.mark.parametrize("validate", [True, False])
def test_axe_takes_five_launches_at_most_and_waits_only_after_the_forward_ones(monkeypatch, validate):
    class Queue(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            name = function.overloadpacket.__name__
            if not function.is_view and "empty" not in name and name != "promote_types":
                queued.append("wait" if name in ("is_nonzero", "item", "_local_scalar_dense") else name)
            return function(*args, **kwargs or {})

    def launch(kernel, *args, run, **kwargs):
        queued.append(kernel.fn.__name__)
        with _disable_current_modes():  # The interpreter copies its arguments.
            return run(kernel, *args, **kwargs)

    logits, *labels = (tensor.to(DEVICE) for tensor in sentences(3, 4, 5, 7, torch.float32))
    options = {"observed": labels[0] % 2 == 0, "label_smoothing": 0.1, "validate": validate, "backend": "triton"}
    one, queued, kind = axe_loss(logits, *labels, **options) ** 0, [], type(import_module(AXE).finish)
    monkeypatch.setattr(kind, "run", partialmethod(launch, run=kind.run))
    with Queue():
        torch.autograd.grad(axe_loss(logits, *labels, **options), logits, one)
    check = "wait" if validate else "_assert_async"
    assert queued == ["score_positions", "find_paths", "finish", check, "write_gradient"]


@pytest.fixture
def untested_card(monkeypatch, tmp_path):
    """The device passes for an NVIDIA GPU on which no kernel has run. Calling the fixture starts a new process."""

    def forget():
        backends.problem_of.cache_clear()
        backends._warn_once.cache_clear()

    monkeypatch.setattr(backends, "is_nvidia", lambda device: True)
    monkeypatch.setenv("FASTEXP_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(f"{AXE}.VOCABULARY_BLOCK", 32)
    monkeypatch.setattr(f"{AXE}.TARGET_BLOCK", 4)
    forget()
    yield forget
    forget()


def backend_of_axe(**options):
    loss = AXELoss(**options)
    with torch.inference_mode(), torch.autocast(DEVICE):
        loss(*sentences(2, 3, 2, 5))
    return loss.backend_used


def backend_of_adagrad(**options):
    table = torch.nn.Embedding(3, 2, sparse=True, device=DEVICE)
    table(torch.tensor([1], device=DEVICE)).sum().backward()
    (optimizer := Adagrad(table.parameters(), **options)).step()
    return optimizer.backend_used


class Miscompiled:
    """A kernel whose result, the argument at `place`, comes out 0.1% too large."""

    def __init__(self, kernel, place):
        self.kernel, self.place = kernel, place

    def __getitem__(self, grid):
        def launch(*args, **kwargs):
            self.kernel[grid](*args, **kwargs)
            args[self.place].mul_(1.001)

        return launch


@pytest.mark.parametrize(("module", "backend_of"), [(AXE, backend_of_axe), (TABLES, backend_of_adagrad)])
def test_auto_picks_kernels_that_pass_and_remembers_it(untested_card, monkeypatch, module, backend_of):
    assert backend_of() == "triton"
    untested_card()
    monkeypatch.setattr(f"{module}.self_test", lambda device: pytest.fail("It ran again."))
    assert backend_of() == "triton"

    untested_card()
    monkeypatch.setattr("triton.__version__", "another")
    with pytest.raises(pytest.fail.Exception, match="It ran again"):
        backend_of()


@pytest.mark.parametrize(
    ("module", "kernel", "place", "backend_of"),
    [
        (AXE, "finish", 5, backend_of_axe),
        (AXE, "write_gradient", 8, backend_of_axe),
        (TABLES, "update_rows", 0, backend_of_adagrad),
    ],
)
def test_a_broken_kernel_is_not_used(untested_card, monkeypatch, caplog, module, kernel, place, backend_of):
    monkeypatch.setattr(f"{module}.{kernel}", Miscompiled(getattr(import_module(module), kernel), place))
    monkeypatch.setattr(log, "propagate", True)
    assert backend_of() == "torch"
    assert "failed their self-test" in caplog.text
    with pytest.raises(InputError, match=r"backend 'triton' cannot be used.*failed their self-test"):
        backend_of(backend="triton")


def test_a_run_records_that_triton_is_missing(untested_card, monkeypatch, cli):
    monkeypatch.setitem(sys.modules, AXE, None)
    result = cli.nat("trainer.max_steps=1").succeeded().result()
    assert result["backends"]["loss"] == "torch"
    assert any("pip install triton" in warning for warning in result["warnings"])


def test_triton_on_the_cpu_is_refused_unless_it_is_interpreted(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(InputError, match="TRITON_INTERPRET=1"):
        axe_loss(torch.zeros(1, 2, 3), torch.tensor([[1]]), [2], [1], backend="triton")
