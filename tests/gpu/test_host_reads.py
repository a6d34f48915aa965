"""The torch forms never read a tensor's values on the host. That shows on the CPU, in the operations that they call."""

from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import torch
from devices import without_numba
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from fastexp.datasets import TranslationTask
from fastexp.datasets.translation.batches import TranslationBatch
from fastexp.datasets.translation.vocabulary import ListedPieces
from fastexp.kernels.tensors import totals_among_zeros
from fastexp.losses import (
    ACCDOALoss,
    ADPITLoss,
    AXELoss,
    CrossEntropyLoss,
    SedDoaLoss,
    ctc_alignment,
    supcon_loss,
    triplet_loss,
)
from fastexp.models import DLRM, ClipEncoder, NATransformer, SeldCRNN, SeldResNet
from fastexp.optimizers import SGD, Adagrad, RowwiseAdagrad

aten = torch.ops.aten
BY_INDEX = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


class HostRead(AssertionError):
    pass


class NoReadingOperations(TorchDispatchMode):
    """By torch's own tags: an operation that returns a Python value, or whose output's shape follows from values."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket in BY_INDEX:
            reads = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            tagged = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(function.tags)
            reads = tagged or function.overloadpacket in (aten._coalesce, aten.coalesce)
        if reads:
            raise HostRead(function)
        return function(*args, **kwargs or {})


class NoExports(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") in ("numpy", "tolist", "cpu", "__array__"):
            raise HostRead(function)
        return function(*args, **kwargs or {})


@contextmanager
def no_host_reads():
    with NoExports(), NoReadingOperations():
        yield


@pytest.mark.parametrize(
    "read",
    [float, bool, torch.nonzero, torch.unique, torch.Tensor.tolist, torch.Tensor.numpy, lambda x: x[x > 0]],
)
def test_the_guard_sees_a_read(read):
    with pytest.raises(HostRead), no_host_reads():
        read(torch.ones(1))


@pytest.mark.parametrize(
    "loss",
    [
        AXELoss(backend="torch", label_smoothing=0.1, validate=False),
        CrossEntropyLoss(validate=False),
    ],
    ids=["axe", "cross_entropy"],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_translation(loss, dtype):
    model, tokens, lengths = NATransformer(9, 8, width=8), torch.randint(1, 9, (3, 5)), torch.tensor([5, 2, 4])
    with no_host_reads():
        loss(model(tokens, lengths, lengths, 5)[0].to(dtype), tokens, lengths, lengths).backward()
    assert model.embedding.weight.grad.any()


def test_a_fused_step_with_glancing():
    loss, tokens, lengths = (
        AXELoss(backend="torch", validate=False, fused=True),
        torch.randint(4, 9, (3, 5)),
        torch.tensor([5, 2, 4]),
    )
    facts = {"head": loss.head, "max_length": 8}
    vocabulary = np.frombuffer(ListedPieces.of("abcde", "subword_nmt").content, np.uint8)
    task = TranslationTask(NATransformer(9, width=8, **facts), loss, vocabulary=vocabulary, inputs="glancing", **facts)
    with no_host_reads():
        task(TranslationBatch(tokens, lengths, tokens, lengths, torch.arange(3), []), 1).sums["tokens"].backward()
    assert task.model.embedding.weight.grad.any()


def test_the_alignment_of_ctc():
    """Its loss does read the lengths, as torch's own does."""
    tokens, lengths = torch.tensor([[1, 2]]), torch.tensor([2])
    with no_host_reads():
        alignment = ctc_alignment(torch.zeros(1, 2, 3), tokens, lengths, lengths, backend="torch", validate=False)
    assert alignment.tokens.equal(tokens)


def test_the_guard_sees_into_an_operator():
    with pytest.raises(HostRead), no_host_reads():
        AXELoss(backend="torch")(torch.zeros(1, 2, 3), torch.tensor([[1]]), [2], [1])


def test_without_validation_a_bad_target_still_stops_the_loss():
    with pytest.raises(RuntimeError, match="validate=True names it"):
        AXELoss(validate=False)(torch.zeros(1, 2, 3), torch.tensor([[3]]), [2], [1])


@pytest.mark.parametrize("make", [SGD, Adagrad, RowwiseAdagrad])
def test_dlrm_and_its_update(make, monkeypatch):
    without_numba(monkeypatch)
    model = DLRM([3, 5], 2, embedding_dim=4)
    optimizer, before = make(model.parameters(), backend="torch"), model.sparse.weight.detach().clone()
    with no_host_reads():
        model(torch.randn(6, 2), torch.randint(3, (6, 2))).sum().backward()
        totals_among_zeros(model.sparse.weight.grad)
        optimizer.step()
    assert not model.sparse.weight.equal(before)


@pytest.mark.parametrize(
    "loss",
    [
        supcon_loss,
        *(
            partial(
                triplet_loss, mining=mining, margin=margin, distance=distance, reduction="mean_active", backend="torch"
            )
            for mining in ("hard", "all", "semihard")
            for margin, distance in [(0.5, "euclidean"), (None, "cosine")]
        ),
    ],
)
def test_clips(loss):
    torch.manual_seed(0)
    model, lengths, labels = (
        ClipEncoder(4, widths=[4, 4], impl="reference"),
        torch.tensor([9, 2, 5, 9, 1]),
        torch.tensor([0, 0, 1, 1, 2]),
    )
    with no_host_reads():
        loss(model(torch.randn(5, 9, 4), lengths), labels).backward()
    assert model.output.weight.grad.any()


@pytest.mark.parametrize(
    ("loss", "shape"), [(ADPITLoss(backend="torch"), (6, 4, 3)), (ACCDOALoss(), (9,)), (SedDoaLoss(), (12,))]
)
def test_seld(loss, shape):
    small = {"head": loss.head, "filters": 2, "width": 8}
    for model in (SeldCRNN(7, 64, 5, 3, **small, impl="reference"), SeldResNet(7, 5, 3, **small, impl="reference")):
        with no_host_reads():
            loss(model(torch.randn(2, 7, 20, 64)), torch.zeros(2, 4, *shape)).backward()
        assert next(model.gru.parameters()).grad.any()
