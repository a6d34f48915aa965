import numpy as np
import pytest
import torch
from devices import forms, on_device

from fastexp import InputError
from fastexp.losses import ACCDOALoss, SedDoaLoss, adpit_loss


@pytest.fixture(params=forms("numba", "torch"))
def adpit(request):
    return on_device(adpit_loss, *request.param)


@pytest.fixture
def saved(golden):
    return {key: torch.tensor(value) for key, value in np.load(golden("seld/losses.npz")).items()}


def assert_golden(found, expected):
    np.testing.assert_allclose(found.detach(), expected, rtol=0, atol=1e-6)


def test_golden_adpit(adpit, saved):
    loss = adpit(output := saved["adpit_pred"].requires_grad_(), saved["adpit_target"])
    assert_golden(loss, saved["adpit_loss"])
    np.testing.assert_allclose(
        torch.autograd.grad(-3 * loss, output)[0], -3 * saved["adpit_grad"], rtol=1e-5, atol=1e-9
    )


def test_adpit_passes_gradcheck_and_scores_half_precision_in_float32(adpit, saved):
    target = saved["adpit_target"][0, None, 3:8].double()
    output = torch.randn(1, 5, 117, dtype=torch.float64, generator=torch.manual_seed(0), requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: adpit(x, target), output, fast_mode=True)
    torch.testing.assert_close(adpit(output.bfloat16(), target), adpit(output.bfloat16().double(), target).float())


def test_every_source_needs_a_track_and_ties_go_the_same_way(adpit):
    target = torch.zeros(1, 1, 6, 4, 1)
    target[0, 0, 1:3, :, 0] = torch.tensor([[1.0, 1, 0, 0], [1, 0, 1, 0]])
    output = torch.tensor([[[1.0, 0, 0] * 3]], requires_grad=True)
    (loss := adpit(output, target)).backward()
    assert loss.item() == pytest.approx(2 / 9)
    assert (output.grad.view(3, 3).any(1)).tolist() == [False, False, True]
    assert adpit(output * torch.nan, target).isnan()


def test_adpit_names_a_wrong_shape():
    with pytest.raises(InputError, match=r"output must be floats of shape \(2, 5, 27\)"):
        adpit_loss(torch.zeros(2, 5, 9), torch.zeros(2, 5, 6, 4, 3))


def test_golden_sed_doa_and_accdoa(saved):
    output = torch.cat([saved["sed_logit"], saved["doa_pred"]], -1).requires_grad_()
    target = torch.cat([saved["sed_target"], saved["doa_target"]], -1)
    (loss := SedDoaLoss()(output, target)).backward()
    assert_golden(loss, saved["seddoa_loss"][0])
    assert_golden(output.grad, torch.cat([saved["sed_grad"], saved["doa_grad"]], -1))
    assert_golden(ACCDOALoss()(saved["doa_pred"], saved["doa_target"]), saved["accdoa_loss"])


def test_silence_is_finite_and_false_alarms_cost():
    assert SedDoaLoss()(torch.zeros(2, 5, 8), torch.zeros(2, 5, 8)).item() == pytest.approx(0.3 * np.log(2))
    assert ACCDOALoss()(torch.ones(2, 5, 6), torch.zeros(2, 5, 6)) == 1
