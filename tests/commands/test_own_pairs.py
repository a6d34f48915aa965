"""Pairs made in YAML, flipping each pair alone, and the optional views of a run."""

import json
from pathlib import Path

import pytest

import fastexp


def write_option(name, text):
    (path := Path(f"own/{name}.yaml")).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return ["--config-dir", "own"]


def test_two_classes_make_a_pair_and_each_gets_its_own_facts(cli):
    sides = "reference: {_target_: fastexp.samplers.ShuffleSampler, batch_size: 8}\n"
    sides += "optimized: {_target_: fastexp.samplers.SequentialSampler, batch_size: 8}\n"
    own = write_option("sampler/two", f"_target_: fastexp.pair\nimpl: ${{impl}}\n{sides}")
    run = cli.clips(*own, "sampler=two", "sampler.impl=checked").refused(
        "The two sides of the sampler differ at step 1"
    )
    assert fastexp.replay(run.folder / "mismatch.pt").startswith("indices[")
    cli.clips(*own, "sampler=two", "+sampler.reference.size=2").refused("Unknown key sampler.reference.size")
    cli.clips(*own, "sampler=two", "~sampler.optimized").refused("a pair needs")


def test_a_file_that_a_built_in_name_would_hide_is_refused(cli):
    cli.nat(*write_option("loss/axe", "_target_: mine.Loss\n")).refused("own/loss/axe.yaml would be ignored")


def test_flipping_each_pair_alone_finds_the_one_that_breaks_parity(cli):
    run = cli.toy("model.fault=frozen", "trainer.max_steps=12", command="ablate")
    verdicts = {pair["candidate"]: pair["verdict"] for pair in run.pairs}
    assert verdicts == {
        "dataset": "identical",
        "loss": "identical",
        "optimizer": "identical",
        "model": "different",
        "all": "different",
    }
    (row,) = (line for line in run.out.splitlines() if "breaks parity" in line)
    assert (run.code, row.split()[0]) == (1, "model")
    assert 0 < run.result("reference")["loss_share"] < 1


def test_tensorboard_and_the_profiler_change_nothing(cli):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run = cli.toy("trainer.tensorboard=true", "trainer.profile_steps=2").succeeded()
    logged = events.EventAccumulator(str(run.folder / "tensorboard")).Reload()
    assert [event.value for event in logged.Scalars("train/loss")] == pytest.approx(
        [step["loss"] for step in run.steps()]
    )
    assert [event.step for event in logged.Scalars("val/error")] == [3, 6]
    assert any(
        event["name"] == "aten::addmm" for event in json.loads((run.folder / "trace.json").read_text())["traceEvents"]
    )
    assert run.result()["weights_sha256"] == cli.toy().result()["weights_sha256"]
