"""Verdicts on real scripts. benchmarks/two_scripts.py has many more cases."""

import json
import os
import shlex
import sys
from pathlib import Path

import pytest

from benchmarks.two_scripts import Case
from fastexp.ab.gaps import Gap, Measured, Place
from fastexp.ab.rule import Rule

pytestmark = pytest.mark.skipif(os.name != "posix", reason="fastexp.ab needs POSIX")

SCRIPT = """
import copy, sys, numpy as np, torch
from torch import nn
change = sys.argv[1]
torch.rand(int(change == "frozen"))
norm = nn.BatchNorm1d(8, momentum=0.1 * (change != "stuck"))
model = nn.Sequential(nn.Linear(8, 8), norm, nn.PReLU(init=0.3 if change == "slope" else 0.25))
model[0].requires_grad_(change != "frozen")
average = copy.deepcopy(model)
optimizer = torch.optim.SGD(model.parameters(), 0.1, foreach=change == "foreach")
for step in range(8):
    x = torch.tensor(np.random.default_rng().random((4, 8), np.float32)) if change == "unseeded" else torch.randn(4, 8)
    optimizer.zero_grad()
    optimizer.step(lambda: model(x).square().mean().backward())
    average[0].weight.data.lerp_(model[0].weight.data, 0.9 if change == "average" else 0.1)
    torch.save(model.state_dict(), "model.pt")
torch.jit.script(model).save("model.pt")
torch.jit.load("model.pt")
assert change != "crash"
"""


def compare(cli, a, b, *options):
    Path("train.py").write_text(SCRIPT)
    commands = (f"{shlex.quote(sys.executable)} train.py {change}" if change else "true" for change in (a, b))
    outcome = cli.run("ab", *commands, "--output", "result", *options, fresh=True)
    return outcome, json.loads(Path("result/comparison.json").read_text())["pairs"][0]


@pytest.mark.slow
def test_a_pass_is_timed_and_reported_and_writes_nothing_else(cli):
    Path("model.pt").write_text("mine")
    outcome, pair = compare(cli, "plain", "foreach", "--rounds", "2")
    assert "A will run 5 times" in outcome.succeeded().err
    assert (pair["baseline"], pair["candidate"], pair["verdict"]) == ("A", "B", "identical")
    assert "all 8 steps. Not seen: evaluation, clipping." in pair["reason"]
    assert (pair["speedup"]["over"], pair["speedup"]["n"]) == ("runs", 2)
    assert all("bit for bit" in Path("result", name).read_text() for name in ("report.md", "report.html"))
    assert Path("model.pt").read_text() == "mine"


@pytest.mark.parametrize(
    ("a", "b", "verdict", "words"),
    [
        ("", "", "unsettled", "No training step was seen in A and B"),
        ("plain", "crash", "incomparable", "B failed with status 1"),
        ("unseeded", "unseeded", "unsettled", "Seed every generator"),
        ("plain", "frozen", "unsettled", "0.weight is frozen or loaded"),
        ("plain", "slope", "different", "it starts with 0.3 in B"),
        ("plain", "stuck", "different", "1.running_"),
        ("plain", "average", "different", "the update of model2.0.weight"),
    ],
)
@pytest.mark.slow
def test_what_the_gradients_do_not_show_never_passes(cli, a, b, verdict, words):
    outcome, pair = compare(cli, a, b, "--rounds", "0")
    assert (outcome.code, pair["verdict"]) == (1, verdict)
    assert words in pair["reason"]


@pytest.mark.parametrize(
    "case",
    [
        Case("language", "sdpa fused accumulate scaler checkpoint renamed split two_optimizers ranks"),
        Case("images", "channels_last workers by_hand"),
        Case("language", "tanh", "forward", both="bfloat16"),
        Case("language", "still_scaled", "clipping", both="scaler"),
        Case("language", "dropout_on", "evaluation", both="dropout"),
    ],
    ids=lambda case: case.change,
)
@pytest.mark.slow
def test_right_changes_pass_and_wrong_ones_are_found_at_their_stage(case, tmp_path):
    verdict = case._replace(n_steps=8).run(0, tmp_path)
    assert (verdict.name, verdict.component) == ("different" if case.stage else "equivalent", case.stage), (
        verdict.reason
    )


def judged(errors_by_step, n_steps=40):
    """On tensors of norm 1, whose probes are 1e-5 away."""
    rule, kinds = Rule(), ("input", "target", "output", "loss", "unclipped", "gradient", "update")
    for number in range(1, n_steps + 1):
        errors = errors_by_step.get(number, {})
        gaps = {Place(kind, "w"): Gap(1.0, errors.get(kind, 1e-7), 1e-5, 2e-7, 1e-6) for kind in kinds}
        if verdict := rule.add(Measured(number, gaps)):
            break
    verdict = verdict or rule.finish()
    return verdict and (verdict.component, verdict.step)


@pytest.mark.parametrize(
    ("errors", "stage"),
    [
        ({"input": 1, "output": 1, "loss": 1, "unclipped": 1, "gradient": 1}, "data"),
        ({"output": 1, "loss": 1, "unclipped": 1, "gradient": 1}, "forward"),
        ({"output": 1e-5, "unclipped": 1e-5, "gradient": 1e-5}, "forward"),
        ({"loss": 1, "unclipped": 1, "gradient": 1}, "loss"),
        ({"unclipped": 1, "gradient": 1}, "gradient"),
        ({"gradient": 0.01}, "clipping"),
        ({"update": 0.01}, "update"),
        ({"input": 1, "output": 1, "loss": 1, "unclipped": 1}, None),
    ],
)
@pytest.mark.parametrize("step", [1, 40])
def test_the_earliest_stage_is_named_and_the_gradient_decides(errors, stage, step):
    assert judged({step: errors}) == (stage and (stage, step))


def test_a_small_jump_of_the_gradient_is_excused_only_if_it_is_rare():
    jump = {"unclipped": 0.01, "gradient": 0.01}
    assert judged({5: jump, 30: jump}) is None
    assert judged({5: jump, 15: jump}) == judged({5: jump}, n_steps=6) == ("gradient", 5)
