"""These tests need a GPU. `make test-pretend` gives them a pretended one, and `make gpu` a real one."""

import os

import pytest
import torch

KIND = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else None


@pytest.fixture(autouse=True)
def gpu():
    """The device. It must still work after each test."""
    if KIND is None:
        pytest.skip("There is no GPU. `make test-pretend` pretends one.")
    torch.manual_seed(0)
    yield KIND
    try:
        assert torch.ones(2, device=KIND).sum() == 2
    finally:
        if "PRETEND_GPU" in os.environ:
            pytest.importorskip("pretend_gpu").card.asserted = None


@pytest.fixture
def cuda(gpu):
    if gpu != "cuda":
        pytest.skip("Only CUDA has this rule.")


@pytest.fixture
def card(gpu):
    if "PRETEND_GPU" not in os.environ:
        pytest.skip("Only a pretended GPU can show this.")
    return pytest.importorskip("pretend_gpu").card
