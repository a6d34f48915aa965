"""Pairing B's parameters with A's."""

import pytest
import torch

from fastexp.ab.layout import Layout


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def paired(a, b):
    layout = Layout()
    layout.meet(0, a)
    layout.meet(1, b)
    return layout


def test_renamed_fused_split_and_transposed_weights_get_their_values():
    q, k, v, up, out = (torch.randn(4, 6) for _ in range(5))
    a = {"q.weight": q, "k.weight": k, "v.weight": v, "up.weight": up, "out.weight": out}
    b = {"last": out.T, "qkv": torch.cat([v, q, k]), "left": up[:, :2], "right": up[:, 2:]}
    layout = paired(a, b)
    doubled = layout.for_b({name: 2 * x for name, x in a.items()}, layout.links)
    torch.testing.assert_close(doubled, {name: 2 * x for name, x in b.items()})
    torch.testing.assert_close(layout.joined(1, b), layout.joined(0, a))
    assert not layout.guessed


def test_a_name_that_has_moved_to_another_layer_is_not_trusted():
    first, second, third = torch.randn(3, 4, 4)
    a = {"0.weight": first, "1.weight": second, "1.bias": torch.zeros(4), "2.weight": third, "2.bias": torch.zeros(4)}
    b = {"0.weight": first, "2.weight": second, "2.bias": torch.zeros(4), "3.weight": third, "3.bias": torch.zeros(4)}
    assert {link.names for link in paired(a, b).links} == {((x,), (y,)) for x, y in zip(a, b, strict=True)}


def test_other_values_are_paired_by_order_as_a_guess():
    a = {f"{name}.{kind}": torch.randn(shape) for name in "qk" for kind, shape in [("weight", (4, 6)), ("bias", (4,))]}
    layout = paired(a, {"qk.weight": torch.randn(8, 6), "qk.bias": torch.randn(8), "extra": torch.randn(3)})
    assert list(map(str, layout.guessed)) == ["q.weight + k.weight", "q.bias + k.bias"]
    assert [list(side) for side in layout.unpaired] == [[], ["extra"]]
