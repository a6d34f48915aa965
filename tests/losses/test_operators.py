"""The optimized parts are torch operators, and compile into one graph at any length."""

import copy
from functools import partial

import pytest
import torch
from sentences import random_batch

from fastexp import InputError
from fastexp.kernels.operators import Operator
from fastexp.losses import ADPITLoss, AXELoss, CTCLoss, OaXELoss, TripletLoss, axe_loss
from fastexp.models import DLRM, NATransformer, SeldCRNN
from fastexp.parity.arithmetic import Widened


def sentences(size):
    logits, targets, lengths, _ = random_batch(size, size, size + 1, size + 1, dtype=torch.float32)
    return [logits], [targets, lengths, lengths]


def hidden_states(size):
    (hidden,), labels = sentences(size)
    return [hidden, torch.randn(7, 6, requires_grad=True), torch.randn(7, requires_grad=True)], labels


def embeddings(size):
    return [torch.randn(4 * size + 1, 5, requires_grad=True)], [torch.arange(4 * size + 1) % 3]


def tracks(size):
    target = torch.randn(size, size + 1, 6, 4, 2)
    target[:, :, :, 0] = torch.tensor([0, 1, 1, 0, 0, 0])[:, None]
    return [torch.randn(size, size + 1, 18, requires_grad=True)], [target]


def clicks(size):
    return [torch.randn(size + 4, 2, requires_grad=True)], [torch.randint(3, (size + 4, 2))]


class Fused(torch.nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.loss = loss

    def forward(self, hidden, weight, bias, *labels):
        return self.loss(hidden, *labels, projection=(weight, bias))


class Aligned(Fused):
    def forward(self, logits, *labels):
        return logits.sum(2) * self.loss.align(logits, *labels).tokens


SEQUENCE_LOSSES = {
    "axe": partial(AXELoss, delta=2.0, label_smoothing=0.1),
    "ctc": partial(CTCLoss, skip_unalignable=True),
    "oaxe": OaXELoss,
}
CASES = {
    "axe in torch": (AXELoss(backend="torch", reduction="none"), sentences),
    "ctc in torch": (CTCLoss(backend="torch", skip_unalignable=True), sentences),
    "hard triplets": (TripletLoss(), embeddings),
    "all triplets": (TripletLoss(mining="all", margin=None, distance="cosine"), embeddings),
    "triplets in torch": (TripletLoss(mining="semihard", backend="torch"), embeddings),
    "adpit": (ADPITLoss(), tracks),
    "dlrm": (DLRM([3, 5], 2, embedding_dim=4), clicks),
}
for name, make in SEQUENCE_LOSSES.items():
    CASES[name] = make(), sentences
    CASES[f"fused {name}"] = Fused(make()), hidden_states
    CASES[f"fused {name}, unreduced"] = Fused(make(reduction="none")), hidden_states
    CASES[f"alignment of {name}"] = Aligned(make()), sentences


def with_gradients(module, leaves, labels):
    output = module(*leaves, *labels)
    gradients = torch.autograd.grad(output.sin().sum(), [*leaves, *module.parameters()])
    return output.detach(), [gradient.to_dense() for gradient in gradients], [gradient.layout for gradient in gradients]


def assert_compiles(module, make_batch, backend):
    torch.compiler.reset()
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend=backend)
    for size in (10, 8, 13):
        torch.manual_seed(size)
        batch = make_batch(size)
        with torch.compiler.set_stance("default" if size == 10 else "fail_on_recompile"):
            *found, layouts = with_gradients(compiled, *batch)
        *expected, eager_layouts = with_gradients(module, *batch)
        torch.testing.assert_close(found, expected)
        assert layouts == eager_layouts


@pytest.mark.parametrize(("module", "make_batch"), CASES.values(), ids=CASES)
@pytest.mark.slow
def test_one_graph_gives_the_eager_gradients_at_any_length(module, make_batch):
    assert_compiles(module, make_batch, "aot_eager")


@pytest.mark.parametrize("name", ["axe", "dlrm"])
@pytest.mark.slow
def test_under_inductor(name):
    assert_compiles(*CASES[name], "inductor")


def test_a_bad_target_is_named_under_compile():
    compiled = torch.compile(axe_loss, fullgraph=True, backend="aot_eager")
    with pytest.raises(InputError, match=r"targets\[0, 0\] is 7"):
        compiled(torch.zeros(1, 2, 3), torch.tensor([[7]]), [2], [1])


def test_every_operator_passes_opcheck(monkeypatch):
    def record(operator, *arguments):
        calls[operator.registered] = arguments
        return operator.registered(*arguments)

    calls = {}
    with monkeypatch.context() as patch:
        patch.setattr(Operator, "__call__", record)
        for module, make_batch in CASES.values():
            with_gradients(module, *make_batch(3))
        SeldCRNN(2, 32, 2, 1, filters=2, width=8)(torch.randn(2, 2, 6, 33)).sum().backward()
        lengths = torch.tensor([3, 2])
        NATransformer(5, 4, width=32, n_heads=2)(torch.randint(5, (2, 3)), lengths, lengths)[0].sum().backward()
    assert {operator.name() for operator in calls} == {
        name for name in torch._C._dispatch_get_all_op_names() if name.startswith("fastexp::")
    }
    for operator, arguments in calls.items():
        is_forward = not operator.name().endswith("_backward")
        leaves = [
            x.detach().requires_grad_(x.requires_grad and is_forward) if torch.is_tensor(x) else x for x in arguments
        ]
        torch.library.opcheck(operator, tuple(leaves))


@pytest.mark.parametrize("name", ["axe", "fused axe", "hard triplets", "dlrm"])
def test_a_second_derivative_is_refused(name):
    module, make_batch = CASES[name]
    leaves, labels = make_batch(3)
    (gradient,) = torch.autograd.grad(module(*leaves, *labels).sin().sum(), leaves[0], create_graph=True)
    with pytest.raises(RuntimeError, match="twice"):
        gradient.square().sum().backward()


@pytest.mark.parametrize("name", ["axe", "ctc", "fused axe", "hard triplets", "adpit", "dlrm"])
def test_a_check_can_repeat_them_in_float64(name):
    module, make_batch = copy.deepcopy(CASES[name])
    leaves, labels = make_batch(4)
    expected, *_ = with_gradients(module, leaves, labels)
    module, leaves = module.double(), [leaf.detach().double().requires_grad_() for leaf in leaves]
    with Widened().applied():
        found, *_ = with_gradients(module, leaves, labels)
    assert found.dtype == torch.float64
    torch.testing.assert_close(found.float(), expected)
