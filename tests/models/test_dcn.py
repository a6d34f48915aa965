import pytest
import torch

from fastexp import check_pair
from fastexp.models import DCN, DLRM

SIZES, BAGS = [3, 50, 7], (2, 5, 1)


def batch(bag_sizes, n_rows=33):
    generator = torch.Generator().manual_seed(0)
    shapes = zip(SIZES, bag_sizes or [1] * len(SIZES), strict=True)
    ids = [torch.randint(-bool(bag_sizes), size, (n_rows, width), generator=generator) for size, width in shapes]
    return torch.randn(n_rows, 4, generator=generator), torch.cat(ids, 1), bag_sizes


def build(kind, impl):
    torch.manual_seed(0)
    model = kind(SIZES, 4, embedding_dim=8, bottom=[6], top=[10, 5], impl=impl)
    for bias in getattr(model.interaction, "b", ()):
        torch.nn.init.normal_(bias)
    return model


@pytest.mark.parametrize(("kind", "bag_sizes"), [(DCN, ()), (DCN, BAGS), (DLRM, BAGS)])
def test_the_two_sides_agree(kind, bag_sizes):
    assert check_pair(build(kind, "reference"), build(kind, "optimized"), batch(bag_sizes), time_s=0)


@pytest.mark.parametrize("impl", ["reference", "optimized"])
def test_dcn_equals_torchrecs_on_the_same_weights(impl):
    torchrec = pytest.importorskip("torchrec")
    from torchrec.models.dlrm import DLRM_DCN

    names = ["a", "b", "c"]
    configs = [
        torchrec.EmbeddingBagConfig(name=name, feature_names=[name], num_embeddings=size, embedding_dim=8)
        for name, size in zip(names, SIZES, strict=True)
    ]
    theirs, ours = DLRM_DCN(torchrec.EmbeddingBagCollection(configs), 4, [6, 8], [10, 5, 1], 3, 64), build(DCN, impl)
    own = ours.state_dict()
    order = [name for part in ("sparse", "bottom", "interaction", "top") for name in own if name.startswith(part)]
    theirs.load_state_dict(dict(zip(theirs.state_dict(), map(own.get, order), strict=True)))

    dense, ids, _ = batch(BAGS)
    columns = ids.split(BAGS, 1)
    values, lengths = torch.cat([x[x >= 0] for x in columns]), torch.cat([(x >= 0).sum(1) for x in columns])
    expected = theirs(dense, torchrec.KeyedJaggedTensor(names, values, lengths=lengths))[:, 0]
    found = ours(dense, ids, BAGS)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-6)
    (expected.sum() + found.sum()).backward()
    gradients = ours.as_reference({name: weight.grad.to_dense() for name, weight in ours.named_parameters()})
    torch.testing.assert_close([gradients[name] for name in order], [weight.grad for weight in theirs.parameters()])


@pytest.mark.parametrize("impl", ["reference", "optimized"])
@pytest.mark.parametrize("bad", [3, -2])
def test_a_bag_never_reads_a_neighbours_row(impl, bad):
    dense, ids, _ = batch(BAGS)
    ids[4, 1] = bad
    with pytest.raises(RuntimeError, match="range"):
        build(DCN, impl)(dense, ids, BAGS)


@pytest.mark.slow
@pytest.mark.parametrize("impl", ["reference", "optimized"])
def test_bags_compile(impl):
    model = build(DCN, impl)
    found = torch.compile(model)(*batch(BAGS))
    found.sum().backward()
    torch.testing.assert_close(found, model(*batch(BAGS)))
