"""Every workload, and a user's own batches, under a GPU's rules."""

from pathlib import Path

import numpy as np
import pytest
import torch
from from_torch.conftest import own  # noqa: F401

from fastexp.support.devices import allow_tf32

TORCH_FORMS = {"nat": ["++loss.backend=torch"], "criteo": ["++optimizer.backend=torch"]}
"""Triton's interpreter would take minutes."""


@pytest.mark.parametrize(
    ("workload", "settings"),
    [
        ("nat", []),
        ("nat", ["loss=ctc", "task.inputs=glancing"]),
        ("nat", ["loss=oaxe"]),
        ("nat", ["trainer.precision=bfloat16"]),
        ("criteo", []),
        ("criteo", ["optimizer=adagrad"]),
        ("clips", []),
        ("clips", ["loss.distance=cosine"]),
        ("seld", []),
    ],
)
def test_a_checked_run(cli, gpu, workload, settings):
    forms = [] if "loss=oaxe" in settings else TORCH_FORMS.get(workload, [])
    steps = ["impl=checked", "trainer.max_steps=2", f"trainer.device={gpu}"]
    result = getattr(cli, workload)(*settings, *forms, *steps).succeeded().result()
    assert result["device"] != "cpu"
    assert all(pair["checks"] for pair in result["checks"]["pairs"].values())


@pytest.fixture
def train(own, gpu):  # noqa: F811
    return lambda *arguments, **sections: own(f"trainer.device={gpu}", *arguments, **sections)


def test_a_run_with_dropout_resumes_and_predicts(cli, train, gpu):
    model = {"_target_": "own.Net", "dropout": 0.5}
    whole, half = (train(f"trainer.max_steps={steps}", model=model).succeeded() for steps in (4, 2))
    cli.run("train", f"resume={half.folder}", "trainer.max_steps=4").succeeded()
    assert half.result()["weights_sha256"] == whole.result()["weights_sha256"]
    np.save("rows.npy", np.ones((3, 4)))
    cli.run("predict", whole.folder, "rows.npy", "--output", "out.npy", "--device", gpu).succeeded()
    assert np.load(Path("out.npy")).shape == (3, 3)


@pytest.mark.parametrize(("gap", "verdict"), [(0, "identical"), (0.01, "different")])
def test_a_sweep(train, gap, verdict):
    model = {"_target_": "own.Net", "impl": "${impl}", "gap": gap, "dropout": 0.2}
    assert train("-m", "impl=reference,optimized", model=model).pair["verdict"] == verdict


@pytest.mark.parametrize("form", ["graph", "packed", "expanded", "float64"])
def test_batches_of_any_form_reach_the_device(train, form):
    sections = {"dataset": {"collate_fn": {"_target_": "own.collate_as", "form": form}}}
    sections["model"] = {"_target_": "own.AnyInput", "impl": "${impl}"}
    there = train("impl=checked", "trainer.accumulate=2", **sections).succeeded()
    here = train("trainer.accumulate=2", "trainer.device=cpu", **sections).succeeded()
    assert there.result()["metrics"] == pytest.approx(here.result()["metrics"], rel=1e-4)


def test_a_setting_of_the_users_code_neither_breaks_nor_overrules_tf32(cli, cuda):
    torch.backends.fp32_precision = "tf32"
    try:
        assert not cli.toy().succeeded().result()["numerics"]["tf32"]
        assert (torch.backends.cudnn.allow_tf32, torch.get_float32_matmul_precision()) == (False, "highest")
        assert cli.toy("trainer.tf32=true").succeeded().result()["numerics"]["tf32"]
    finally:
        torch.backends.fp32_precision = "none"
        allow_tf32(False)
