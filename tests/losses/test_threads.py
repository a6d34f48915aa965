"""The kernels give the same on several threads as on one, which all other tests use."""

import threading

import pytest
import torch

from fastexp.kernels import threads
from fastexp.losses import TripletLoss, axe_loss, ctc_loss, oaxe_loss


@pytest.fixture(params=["torch's threads", "a pool"])
def on_threads(request, monkeypatch):
    monkeypatch.setattr(threads, "MIN_PART_ELEMENTS", 1)
    if request.param == "a pool":
        monkeypatch.setattr(threads, "_openmp", lambda name: None)
    yield torch.set_num_threads
    torch.set_num_threads(1)


def test_parts_run_side_by_side_and_cover_each_item_once(on_threads):
    on_threads(3)
    all_three, done = threading.Barrier(3, timeout=30), []

    def work(start, stop):
        all_three.wait()
        done.extend(range(start, stop))

    threads.in_parts(work, 11, 1)
    assert sorted(done) == list(range(11))


def test_an_error_on_any_thread_reaches_the_caller(on_threads):
    on_threads(3)
    with pytest.raises(ZeroDivisionError):
        threads.in_parts(lambda start, stop: 1 / (9 - stop), 9, 1)


def on_one_and_three(on_threads, loss, values):
    for n_threads in (1, 3):
        on_threads(n_threads)
        value = loss(values.requires_grad_())
        yield value, torch.autograd.grad(value, values)[0]


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("loss", [axe_loss, ctc_loss, oaxe_loss])
def test_sentences(on_threads, loss, fused):
    torch.manual_seed(0)
    targets, lengths = torch.randint(1, 37, (7, 4)), torch.tensor([4, 1, 3, 4, 2, 4, 3])
    positions = lengths if loss is oaxe_loss else 2 * lengths + 1
    options = {"label_smoothing": 0.1, "projection": torch.randn(37, 37) if fused else None}
    values = torch.randn(7, 9, 37)
    torch.testing.assert_close(
        *on_one_and_three(on_threads, lambda x: loss(x, targets, positions, lengths, **options), values)
    )


@pytest.mark.parametrize("margin", [0.2, None])
@pytest.mark.parametrize("mining", ["hard", "semihard", "all"])
def test_triplets(on_threads, mining, margin):
    torch.manual_seed(0)
    loss, labels = TripletLoss(mining=mining, margin=margin), torch.randint(9, (67,))
    torch.testing.assert_close(*on_one_and_three(on_threads, lambda x: loss(x, labels), torch.randn(67, 13)))
