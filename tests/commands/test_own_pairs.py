"""Pairs made in YAML, flipping each pair alone, and the optional views of a run."""

import json
import shutil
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


SAMPLERS = """
import numpy as np

class Shuffled:
    def __init__(self, n_items, seed, batch_size, how="permutation"):
        self.n, self.seed, self.size, self.how, self.epoch = n_items, seed, batch_size, how, 0

    def __len__(self):
        return self.n // self.size

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        chance = np.random.default_rng([self.seed, self.epoch])
        order = {
            "permutation": lambda: chance.permutation(self.n),
            "argsort": lambda: chance.random(self.n).argsort(),
            "replacement": lambda: chance.integers(self.n, size=self.n),
        }[self.how]()
        return iter(order[: self.size * len(self)].reshape(-1, self.size).tolist())
"""


@pytest.mark.parametrize(
    ("how", "declared", "verdict", "words"),
    [
        ("argsort", True, "equivalent", "epochs of each are equal in distribution"),
        ("argsort", False, "different", "declare the pair equal_in_distribution"),
        ("replacement", True, "different", "not equal in distribution"),
    ],
)
@pytest.mark.slow
def test_samplers_that_draw_other_batches(cli, monkeypatch, how, declared, verdict, words):
    shutil.copytree(Path(__file__).parents[1] / "conf", "own")
    Path("drawing.py").write_text(SAMPLERS)
    monkeypatch.syspath_prepend(cli.folder)
    sides = f"reference: {{_target_: drawing.Shuffled}}\noptimized: {{_target_: drawing.Shuffled, how: {how}}}\n"
    own = write_option(
        "sampler/two", f"_target_: fastexp.pair\nimpl: ${{impl}}\nequal_in_distribution: {declared}\n{sides}"
    )
    sweep = cli.toy(*own, "-m", "sampler=two", "impl=reference,optimized", "trainer.max_steps=30")
    passes = verdict == "equivalent"
    assert (sweep.pair["verdict"], sweep.pair["in_distribution"], sweep.code) == (verdict, passes, int(not passes))
    assert words in sweep.pair["reason"]
    assert ("the same in distribution" in sweep.out) == passes


def test_a_file_that_a_built_in_name_would_hide_is_refused(cli):
    cli.nat(*write_option("loss/axe", "_target_: mine.Loss\n")).refused("own/loss/axe.yaml would be ignored")


@pytest.mark.slow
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
    run = cli.toy("logger=tensorboard", "trainer.profile_steps=2").succeeded()
    logged = events.EventAccumulator(str(run.folder / "tensorboard")).Reload()
    assert [event.value for event in logged.Scalars("train/loss")] == pytest.approx(
        [step["loss"] for step in run.steps()]
    )
    assert [event.step for event in logged.Scalars("val/error")] == [3, 6]
    assert any(
        event["name"] == "aten::addmm" for event in json.loads((run.folder / "trace.json").read_text())["traceEvents"]
    )
    assert run.result()["weights_sha256"] == cli.toy().result()["weights_sha256"]
