"""Running a test on every form of a pair, and on a GPU where there is one."""

import sys
from importlib.util import find_spec

import pytest
import torch

from fastexp.support.memory import PROC_STATUS
from fastexp.support.trees import map_leaves

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
"""Where `trainer.device=auto` trains, and where Triton's kernels run: compiled on a GPU, otherwise interpreted."""
FASTEST = "triton" if HAS_GPU else "numba"

PEAKS_ARE_OWN = PROC_STATUS.exists() or sys.platform != "linux"
"""Without /proc, Linux gives a new process the peak memory of its parent, which here is pytest."""

needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="There is no GPU")
needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")


def forms(*backends, with_reference=True):
    """Parameters of (options, device): the reference, the given back ends, and on a GPU the torch forms again."""
    found = [pytest.param(({"impl": "reference"}, "cpu"), id="reference")]
    for backend in backends:
        device, marks = (DEVICE, [needs_triton]) if backend == "triton" else ("cpu", [])
        found.append(pytest.param(({"backend": backend}, device), id=backend, marks=marks))
    if HAS_GPU:
        found.append(pytest.param(({"impl": "reference"}, "cuda"), id="reference-cuda"))
        found.append(pytest.param(({"backend": "torch"}, "cuda"), id="torch-cuda"))
    return [form for form in found if with_reference or "reference" not in form.id]


def without_numba(monkeypatch):
    """DLRM then does on the CPU what it does on a GPU."""
    for module in ("dlrm", "tables"):
        monkeypatch.setattr(f"fastexp.models.{module}.choose_table_backend", lambda *_: "torch")


def on_device(function, options, device):
    """`function` with those options, taking and giving tensors on the CPU."""

    def call(*args, **kwargs):
        args, kwargs = map_leaves(torch.Tensor, lambda tensor: tensor.to(device), (args, options | kwargs))
        return map_leaves(torch.Tensor, torch.Tensor.cpu, function(*args, **kwargs))

    return call
