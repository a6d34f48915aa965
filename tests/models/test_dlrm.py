import pytest
import torch
from devices import without_numba

from fastexp.models import DLRM, dlrm_numba

SIZES = [3, 50, 1, 7]


def build(impl, seed=0, dim=5):
    torch.manual_seed(seed)
    return DLRM(SIZES, 2, embedding_dim=dim, bottom=[6], top=[6], impl=impl)


def batch(n_rows):
    torch.manual_seed(1)
    return torch.randn(n_rows, 2), torch.stack([torch.randint(size, (n_rows,)) for size in SIZES], 1)


@pytest.mark.parametrize("in_torch", [False, True])
@pytest.mark.parametrize(("n_rows", "dim"), [(1, 1), (23, 5), (64, 33)])
def test_both_sides_agree(monkeypatch, n_rows, dim, in_torch):
    monkeypatch.setattr(dlrm_numba, "TILE_ROWS", 10)
    reference, optimized = (build(impl, dim=dim).double() for impl in ("reference", "optimized"))
    if in_torch:
        without_numba(monkeypatch)
    (dense, ids), results = batch(n_rows), []
    for model in (reference, optimized):
        logits = model(dense.double(), ids)
        logits.backward(torch.linspace(-1, 2, n_rows, dtype=torch.float64))
        assert all(table.grad.is_sparse for table in model.sparse.parameters())
        results.append((logits, model.as_reference({name: p.grad.to_dense() for name, p in model.named_parameters()})))
    torch.testing.assert_close(results[1], results[0])


def test_a_second_backward_pass_gives_the_same_gradients():
    model = build("optimized")
    total = model(*batch(23)).sum()
    first, second = (torch.autograd.grad(total, [*model.parameters()], retain_graph=True) for _ in range(2))
    torch.testing.assert_close(second, first, rtol=0, atol=0)


def test_pairs_come_in_torchrecs_order():
    model = DLRM([1, 1], 1, embedding_dim=1)
    model.sparse.load_state_dict({"tables.0.weight": torch.tensor([[3.0]]), "tables.1.weight": torch.tensor([[5.0]])})
    vectors = model.sparse(torch.tensor([[2.0]]), torch.zeros(1, 2, dtype=torch.long))
    assert model.interaction(vectors).tolist() == [[2, 6, 10, 15]]


def test_the_sides_start_alike_and_load_each_others_weights():
    torch.testing.assert_close(build("optimized").state_dict(), build("reference").state_dict(), rtol=0, atol=0)
    for saver, loader in [("reference", "optimized"), ("optimized", "reference")]:
        saved, model = build(saver, seed=1).state_dict(), build(loader)
        model.load_state_dict(saved)
        torch.testing.assert_close(model.state_dict(), saved, rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="size mismatch for sparse"):
        build("optimized").load_state_dict(build("reference", dim=4).state_dict())


@pytest.mark.parametrize("bad", [3, -1])
def test_an_id_outside_its_table_never_reads_a_neighbours_row(monkeypatch, bad):
    (dense, ids), model = batch(4), build("optimized")
    ids[2, 0] = bad
    with pytest.raises(IndexError, match=rf"ids\[2, 0\] is {bad}"):
        model(dense, ids)
    without_numba(monkeypatch)
    with pytest.raises(IndexError):
        model.sparse(torch.zeros(4, 5), ids)
