"""Verdicts on real scripts. benchmarks/two_scripts.py has many more cases."""

import os
import shlex
import sys
from functools import cache
from pathlib import Path

import pytest
import torch

from fastexp.ab.checking import Check
from fastexp.ab.processes import Script, workspace
from fastexp.ab.sources import StepSource

pytestmark = pytest.mark.skipif(os.name != "posix", reason="fastexp.ab needs POSIX")
NEEDS_TRACING = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="This torch no longer traces modules")
HERE, PYTHON = Path(__file__).parent, shlex.quote(sys.executable)
ALONE = f"{PYTHON} {shlex.quote(str(HERE / 'train.py'))}"
RANKS = f"{PYTHON} -m torch.distributed.run --standalone --nproc_per_node 2 {shlex.quote(str(HERE / 'ranks.py'))}"


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripts")
    with workspace(folder / "logs", 120, allows_writes=True) as space:
        trusted = cache(lambda command, n_steps: StepSource(Script("A", command, folder), space))

        def judge(a, b, n_steps=6, script=ALONE):
            rewrite = StepSource(Script("B", f"{script} {b}", folder), space)
            return Check(trusted(f"{script} {a}", n_steps), rewrite, n_steps).run()

        yield judge


def test_a_right_rewrite_passes_and_says_what_it_would_have_seen(judge):
    verdict = judge("", "accumulate fused checkpoint")
    assert verdict.name == "equivalent", verdict.reason
    assert 0 < verdict.resolution < 1e-8
    assert "the first 6 steps in float64, and at 5 as written" in verdict.reason
    assert "Evaluation agrees 1 time" in verdict.reason


@pytest.mark.parametrize(
    ("change", "stage", "step", "words"),
    [
        ("gain", "initialisation", 1, "it starts with 0.3 in B, but 0.25 in A"),
        ("shifted", "data", 1, "the loss's targets differ"),
        ("tanh", "forward", 1, "the output of the layer activation"),
        ("loss", "loss", 1, "exactly 0.9999 times A's"),
        ("backward", "gradient", 1, "exactly 1.001 times A's"),
        ("unclipped", "clipping", 1, "Only A calls torch's clipping"),
        ("decay", "update", 1, "weight_decay is 0.011 in B, but 0.01 in A"),
        ("beta2", "settings", 1, "betas is (0.9, 0.99) in B"),
        ("other_rows", "evaluation", 5, "evaluation gets other inputs"),
    ],
)
@pytest.mark.slow
def test_a_wrong_rewrite_is_found_at_its_stage(judge, change, stage, step, words):
    verdict = judge("", change)
    assert (verdict.name, verdict.component, verdict.step) == ("different", stage, step), verdict.reason
    assert words in verdict.reason


@pytest.mark.parametrize(
    ("a", "b", "name", "words"),
    [
        ("", "", "identical", "bit for bit"),
        pytest.param("", "traced", "identical", "bit for bit", marks=NEEDS_TRACING),
        ("", "crash | cat", "incomparable", "AssertionError"),
        ("undivided", "", "different", "exactly 1/16 of A's"),
        ("tied", "untied", "different", "head.weight is tied to embedding.weight, but not in B"),
        ("", "redrawn", "equivalent", "was given A's"),
        ("frozen", "frozen redrawn", "unsettled", "is frozen or loaded"),
        ("norm", "norm stuck", "different", "norm.running_"),
        ("average", "average faster_average", "different", "the update of model2.head.weight"),
        ("", "offset", "different", "in evaluation output of the model"),
        ("", "fewer_rows", "unsettled", "8 rows in B and 16 in A"),
        ("unseeded", "unseeded", "unsettled", "Seed every generator"),
        ("repeats_by_luck", "unseeded", "unsettled", "Seed every generator"),
        ("", "flat", "unsettled", "Neither names, values nor shapes pair"),
        ("", "numpy", "equivalent", "rounded to float32 outside torch"),
        # Other random draws
        ("dropout", "dropout accumulate fused checkpoint", "equivalent", "follows A"),
        ("dropout", "dropout transposed", "equivalent", "only their rates and places"),
        ("dropout", "more_dropout accumulate", "different", "forward pass differs"),
        ("dropout", "dropout moved", "different", "forward pass differs"),
        ("dropout", "dropout checkpoint anew", "different", "other random numbers when it recomputes"),
        ("dropout", "dropout same_masks", "different", "the same masks at each step"),
        ("dropout", "dropout left_training", "different", "only B draws random numbers"),
        ("dropout noise", "dropout noise accumulate", "equivalent", "only their rates and places"),
        ("dropout noise", "dropout noise more_noise accumulate", "different", "forward pass differs"),
        ("augmented", "augmented workers", "equivalent", "only their rates and places"),
        # Half precision, and code that has no float64
        ("", "float16", "equivalent", "that overflowed were passed over"),
        ("", "half_weights masters", "equivalent", "in float64"),
        ("norm", "norm autocast", "equivalent", "follows A"),
        ("", "rounded", "different", "agree in float64, but not as written"),
        ("rounded", "rounded accumulate", "equivalent", "follows A"),
        ("", "by_address", "identical", "passes a tensor's address"),
        ("autocast", "autocast no_double", "identical", "in float32"),
        ("autocast", "autocast no_double backward", "different", "exactly 1.001 times"),
        ("autocast", "autocast half_only", "identical", "the run as written decides"),
        ("autocast", "autocast half_only kernel_off", "unsettled", "errors of 5% would not have been seen"),
    ],
)
@pytest.mark.slow
def test_verdicts(judge, a, b, name, words):
    verdict = judge(a, b, 12)
    assert verdict.name == name, verdict.reason
    assert words in verdict.reason


@pytest.mark.slow
def test_steps_on_pinned_weights_are_judged_too(judge):
    verdict = judge("", "late", 30)
    assert (verdict.name, verdict.component, verdict.step) == ("different", "update", 24), verdict.reason
    assert "B has ended, but A trains on" in judge("", "short", 30).reason


@pytest.mark.parametrize(
    ("b", "passes", "words"),
    [
        ("fsdp", True, "follows A"),
        ("tensor_parallel", True, "follows A"),
        ("fsdp tanh", False, "the output of the layer 1"),
        ("alone", False, "not synchronised"),
        ("summed", False, "the number of ranks, 2"),
    ],
)
@pytest.mark.slow
def test_ranks_and_shards(judge, b, passes, words):
    verdict = judge("ddp", b, 22, RANKS)
    assert verdict.passed if passes else verdict.name == "different", verdict.reason
    assert words in verdict.reason
