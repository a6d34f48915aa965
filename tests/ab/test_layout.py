"""Pairing B's parameters with A's, and fingerprints that do not depend on how a tensor is cut."""

import pytest
import torch

from fastexp.ab.layout import Layout, outlines_of
from fastexp.ab.recorder.settings import WeightPiece
from fastexp.ab.recorder.weights import Weight
from fastexp.ab.steps import Fingerprint, Step
from fastexp.support.fingerprints import added, of_block, of_rows


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def weights(tensors, pieces=None):
    whole = {name: [WeightPiece(name, x.shape, (0, 0), (*x.shape, 1)[:2], (0, 0))] for name, x in tensors.items()}
    return [Weight(name, x.clone(), (pieces or whole)[name]) for name, x in tensors.items()]


def paired(a, b):
    records = ([outline | {"replica": None} for w in weights(side) for outline in w.outlines()] for side in (a, b))
    return Layout(*(outlines_of([Step([{"loss": 0, "outlines": outlines}])]) for outlines in records))


def test_renamed_fused_split_and_transposed_weights_are_read_and_pinned_alike():
    def rewritten(q, k, v, up, out):
        return {"last": out.T, "qkv": torch.cat([v, q, k]), "left": up[:, :2], "right": up[:, 2:]}

    a = {f"{name}.weight": torch.randn(4, 6) for name in ("q", "k", "v", "up", "out")}
    layout = paired(a, rewritten(*a.values()))
    assert not layout.guessed
    ours, theirs, totals = weights(a), weights(rewritten(*a.values()), layout.pieces), {}
    for weight in (*ours, *theirs):
        weight.keep_first()
        weight.pin(21)
    assert not any(torch.equal(weight.tensor, a[weight.name]) for weight in ours)
    assert all(map(torch.equal, (w.tensor for w in theirs), rewritten(*(w.tensor for w in ours)).values()))
    for name, fingerprint in (item for weight in theirs for item in weight.fingerprints().items()):
        totals[name] = added(totals.get(name), fingerprint)
    assert totals == {weight.name: pytest.approx(weight.fingerprints()[weight.name]) for weight in ours}


def test_a_name_that_has_moved_to_another_layer_is_not_trusted():
    first, second, third = torch.randn(3, 4, 4)
    a = {"0.weight": first, "1.weight": second, "1.bias": torch.zeros(4), "2.weight": third, "2.bias": torch.zeros(4)}
    b = {"0.weight": first, "2.weight": second, "2.bias": torch.zeros(4), "3.weight": third, "3.bias": torch.zeros(4)}
    assert {link.names for link in paired(a, b).links} == {((x,), (y,)) for x, y in zip(a, b, strict=True)}


def test_other_values_are_paired_by_order_as_a_guess():
    a = {f"{name}.{kind}": torch.randn(shape) for name in "qk" for kind, shape in [("weight", (4, 6)), ("bias", (4,))]}
    layout = paired(a, {"qk.weight": torch.randn(8, 6), "qk.bias": torch.randn(8), "extra": torch.randn(3)})
    assert [link.names[0] for link in layout.guessed] == [("q.weight", "k.weight"), ("q.bias", "k.bias")]
    assert [list(side) for side in layout.unpaired] == [[], ["extra"]]


@pytest.mark.parametrize("shape", [(1, 1), (300, 1), (40, 50), (20_000, 30)])
def test_fingerprints_estimate_the_distance_even_if_one_element_differs(shape):
    x = torch.randn(shape, dtype=torch.float64)
    one = torch.zeros(shape).index_put_(tuple(torch.randint(n, ()) for n in shape), torch.tensor(1e-6))
    for change in (one, 1e-6 * torch.randn(shape)):
        a, b = (Fingerprint.of(of_block(own, 0, 0)) for own in (x, x + change))
        assert 0.3 < a.distance(b) / change.norm() < 3


def test_a_batch_has_one_fingerprint_in_any_order_and_split_but_not_once_rows_mix():
    x = torch.randn(12, 5, 7)
    assert added(*map(of_rows, x[torch.randperm(12)].split([5, 7]))) == pytest.approx(of_rows(x))
    mixed = torch.cat([x[:, :2].roll(1, 0), x[:, 2:]], 1)
    assert of_rows(mixed) != pytest.approx(of_rows(x), rel=1e-2)
