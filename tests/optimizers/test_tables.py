import pytest
import torch
from devices import forms

from fastexp.optimizers import SGD, Adagrad, RowwiseAdagrad


class DenseRowwiseAdagrad(torch.optim.Adagrad):
    @torch.no_grad()
    def step(self):
        table, _ = self.param_groups[0]["params"]
        self.sums = getattr(self, "sums", 0) + table.grad.square().mean(1, keepdim=True)
        table -= 0.1 * table.grad / (self.sums.sqrt() + 1e-8)
        table.grad = None
        super().step()


def train(make, sparse, device="cpu"):
    torch.manual_seed(0)
    table, weight = torch.nn.Embedding(20, 9, sparse=sparse).to(device), torch.nn.Parameter(torch.randn(9).to(device))
    optimizer = make([table.weight, weight])
    for n_rows in (30, 1, 0, 30):
        for _ in range(2):  # Accumulated, with repeated rows.
            (table(torch.randint(15, (n_rows,)).to(device)) * weight).sin().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return table.weight.cpu(), weight.cpu()


@pytest.mark.parametrize("form", forms("numba", "torch", "triton"))
@pytest.mark.parametrize(
    ("ours", "dense", "options"),
    [
        (SGD, torch.optim.SGD, {}),
        (Adagrad, torch.optim.Adagrad, {"eps": 1e-8}),
        (RowwiseAdagrad, DenseRowwiseAdagrad, {"eps": 1e-8}),
    ],
)
def test_a_sparse_update_equals_the_dense_one(ours, dense, options, form):
    expected = train(lambda parameters: dense(parameters, 0.1, **options), sparse=False)
    torch.testing.assert_close(train(lambda parameters: ours(parameters, 0.1, **form[0]), True, form[1]), expected)


def test_rowwise_state_is_one_number_a_row():
    table = torch.nn.Embedding(20, 9, sparse=True)
    table(torch.tensor([4, 4])).sum().backward()
    optimizer = RowwiseAdagrad(table.parameters())
    optimizer.step()
    assert optimizer.state[table.weight]["sum"].tolist() == [0] * 4 + [4] + [0] * 15
