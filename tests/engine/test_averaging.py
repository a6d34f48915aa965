import json

import pytest
import torch

from fastexp.engine import checkpoints
from fastexp.protocols import Scores

AVERAGING = ["trainer.max_steps=6", "trainer.validate_every=1", "trainer.average_best=3"]


def weights(run, name):
    return checkpoints.load(run.folder / f"checkpoints/{name}.pt")["weights"]


@pytest.mark.parametrize("mean_error", [0.5, 9])
def test_the_mean_of_the_best_is_kept_unless_it_validates_worse(cli, monkeypatch, mean_error):
    errors = iter([5, 1, 6, 2, 3, 7, mean_error, 1, 1])
    monkeypatch.syspath_prepend(cli.folder)
    monkeypatch.setattr("toy.Task.score", lambda *_: Scores({"error": next(errors)}, {}))
    run = cli.toy(*AVERAGING).succeeded()
    assert sorted(path.stem for path in run.folder.glob("checkpoints/step-*")) == ["step-2", "step-4", "step-5"]
    kept = [weights(run, f"step-{step}") for step in ((2, 4, 5) if mean_error < 1 else (2,))]
    for name, found in weights(run, "best").items():
        values = torch.stack([each[name] for each in kept])
        torch.testing.assert_close(found, values.mean(0) if found.is_floating_point() else values[0])
    assert run.result()["metrics"]["val/error"] == min(mean_error, 1)


@pytest.mark.slow
def test_every_rank_averages_and_tunes_alike(cli):
    options = [*AVERAGING, "trainer.device=cpu", "task.inputs=cmlm", "loss=cross_entropy", "trainer.max_steps=4"]
    one, two = (cli.nat(*options, f"trainer.ranks={n}", fresh=n > 1).succeeded() for n in (1, 2))
    assert two.result()["tuned"] == one.result()["tuned"] != {}
    assert two.result()["metrics"] == pytest.approx(one.result()["metrics"], rel=0.02, abs=0.01)
    assert len([json.loads(line) for line in (two.folder / "validation.jsonl").open()]) == 4
