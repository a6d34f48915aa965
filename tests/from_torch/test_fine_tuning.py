"""Schedulers, parameter groups, the moving average, callbacks, and what picks the best checkpoint."""

import json
from pathlib import Path

import numpy as np
import own as users
import pytest
import soundfile
import torch
from torch.optim import lr_scheduler
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import fastexp
from fastexp.engine import checkpoints

SGD = {"_target_": "torch.optim.SGD", "lr": 0.1}
BY_CLASS = {split: {"_target_": "own.ByClass"} for split in ("train", "val")}
TRIPLET = {"_target_": "fastexp.losses.TripletLoss"}


def scheduler(name, **keys):
    return {"_target_": f"torch.optim.lr_scheduler.{name}", **keys}


def rates(run):
    return [step["lr"] for step in run.succeeded().steps()]


def validations(run):
    return [json.loads(line) for line in (run.folder / "validation.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("loss", [TRIPLET, {"_target_": "own.Contrastive"}])
def test_a_loss_that_compares_rows_is_monitored_by_retrieval(own, loss):
    run = own("trainer.max_epochs=3", dataset=BY_CLASS, loss=loss, optimizer=SGD | {"maximize": True}).succeeded()
    scores, result = validations(run), run.result()
    assert {x["loss"] for x in scores} == {0}
    assert scores[0]["map@r"] > scores[-1]["map@r"]
    assert (result["monitor"], result["best_step"]) == ("val/map@r", max(scores, key=lambda x: x["map@r"])["step"])
    data = users.ByClass()
    expected = fastexp.metrics.retrieval_scores(fastexp.load(run.folder)(data.rows).detach(), data.targets)
    assert result["metrics"]["val/map@r"] == pytest.approx(expected["map@r"])


def test_a_users_own_classifying_loss_is_monitored_itself(own):
    result = own(loss={"_target_": "torch.nn.functional.cross_entropy"}).succeeded().result()
    assert (result["monitor"], [*result["metrics"]]) == ("val/loss", ["val/loss", "val/accuracy"])


def test_a_metric_that_cannot_tell_checkpoints_apart_stops_the_run(own):
    own("task.monitor=loss", dataset=BY_CLASS, loss=TRIPLET).refused("val/loss has been 0 at every validation")
    for name in ("constant", "never_reached"):
        run = own(task={"metrics": {"m": {"_target_": f"own.{name}"}}, "monitor": "m", "maximize": True})
        assert (run.code == 0) == (name == "never_reached"), run.err
    own("optimizer.lr=0").succeeded()


def test_an_optimizers_own_rates_are_honoured_or_refused(own):
    own(optimizer={"_target_": "own.with_one_cycle"}).refused("schedule: {_target_")
    assert rates(own("trainer.max_steps=3", optimizer={"_target_": "own.halving"})) == [0.1, 0.05, 0.025]
    own("schedule.decay=cosine", optimizer={"_target_": "own.halving"}).refused("changes the learning rate")


@pytest.mark.parametrize(
    ("node", "make"),
    [
        (scheduler("OneCycleLR", max_lr=0.01), lambda o: lr_scheduler.OneCycleLR(o, 0.01, 10)),
        (scheduler("CosineAnnealingLR"), lambda o: lr_scheduler.CosineAnnealingLR(o, 10)),
        (scheduler("MultiStepLR", milestones=[2, 7]), lambda o: lr_scheduler.MultiStepLR(o, [2, 7])),
        (scheduler("CyclicLR", base_lr=0.01, step_size_up=3), lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, 3)),
        (
            scheduler(
                "SequentialLR", schedulers=[scheduler("LinearLR"), scheduler("StepLR", step_size=2)], milestones=[5]
            ),
            lambda o: lr_scheduler.SequentialLR(o, [lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 2)], [5]),
        ),
    ],
)
def test_a_scheduler_gives_torchs_rates_also_after_resuming(cli, own, node, make):
    optimizer, expected = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1), []
    plain = make(optimizer)
    for _ in range(10):
        expected.append(optimizer.param_groups[0]["lr"])
        optimizer.step(), plain.step()
    stop = {"stop": {"_target_": "own.Interrupt", "at": 5}}
    run = own("trainer.max_steps=10", "trainer.checkpoint_every=2", optimizer=SGD, schedule=node, callbacks=stop)
    cli.run("train", f"resume={run.refused('a planned fault').folder}").succeeded()
    assert [step["lr"] for step in run.steps()] == expected


def test_a_scheduler_by_epoch_after_a_warm_up(own):
    schedule = scheduler("ExponentialLR", gamma=0.5, interval="epoch", warmup_steps=2)
    assert rates(own(items={"n": 24}, optimizer=SGD, schedule=schedule)) == [0.05, 0.1, 0.1, 0.05, 0.05, 0.05]


def test_a_scheduler_replaces_a_datasets_own_schedule(cli):
    keys = ["schedule._target_=torch.optim.lr_scheduler.ExponentialLR", "+schedule.gamma=0.5", "optimizer.lr=0.004"]
    assert rates(cli.clips(*keys, "trainer.max_steps=2")) == [0.004, 0.002]
    cli.clips(*keys, "schedule.decay=linear").refused("takes the place of the built-in decay")
    cli.clips(*keys, "+schedule.gama=1").refused("Did you mean schedule.gamma")


def test_a_run_whose_scheduler_knows_its_length_cannot_grow(cli, own):
    run = own("trainer.max_steps=2", schedule=scheduler("CosineAnnealingLR")).succeeded()
    cli.run("train", f"resume={run.folder}", "trainer.max_steps=4").refused("built for 2 steps")


EVERYTHING = {
    "optimizer": SGD | {"momentum": 0.5},
    "schedule": scheduler("ReduceLROnPlateau", patience=0, factor=0.5, threshold=0.9),
    "param_groups": {"biases": {"match": "*bias", "lr": 0.2}},
    "callbacks": {"shrink": {"_target_": "own.Shrink"}},
}
OFTEN = ["trainer.ema=0.8", "trainer.validate_every=2"]


def test_everything_together_resumes_exactly(cli, own):
    whole = own("trainer.max_steps=8", *OFTEN, **EVERYTHING)
    assert rates(whole) == [0.1] * 4 + [0.05] * 2 + [0.025] * 2
    stop = EVERYTHING["callbacks"] | {"stop": {"_target_": "own.Interrupt", "at": 6}}
    run = own("trainer.max_steps=8", *OFTEN, "trainer.checkpoint_every=1", **EVERYTHING | {"callbacks": stop})
    cli.run("train", f"resume={run.refused('a planned fault').folder}").succeeded()
    assert all(run.result()[key] == whole.result()[key] for key in ("weights_sha256", "evaluation_digests"))
    assert (run.folder / "validations.txt").read_text() == "4"


@pytest.mark.parametrize(("gap", "verdict"), [(0, "identical"), (0.01, "different")])
def test_everything_together_in_a_sweep(own, gap, verdict):
    model = {"_target_": "own.Net", "impl": "${impl}", "gap": gap}
    sweep = own("-m", "impl=reference,optimized", "trainer.max_steps=8", *OFTEN, model=model, **EVERYTHING)
    assert sweep.pair["verdict"] == verdict


@pytest.mark.slow
def test_everything_together_on_two_ranks(own):
    one, two = (own("trainer.max_steps=8", f"trainer.ranks={n}", *OFTEN, **EVERYTHING) for n in (1, 2))
    assert rates(one) == rates(two)
    assert two.result()["metrics"] == pytest.approx(one.result()["metrics"], rel=1e-5)


def test_groups_and_the_average_equal_a_plain_loop(own):
    groups = {"biases": {"match": ["*.bias"], "lr": 0.3, "weight_decay": 0}}
    sections = {"optimizer": SGD | {"weight_decay": 0.1}, "param_groups": groups, "dataset": BY_CLASS}
    run = own("sampler=sequential", "trainer.max_steps=6", "trainer.ema=0.7", **sections).succeeded()
    model, data = fastexp.load(own("trainer.max_steps=1", "optimizer.lr=0").folder).train(), users.ByClass()
    weights, biases = ([p for name, p in model.named_parameters() if name.endswith(end)] for end in ("weight", "bias"))
    optimizer = torch.optim.SGD([{"params": weights, "weight_decay": 0.1}, {"params": biases, "lr": 0.3}], 0.1)
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.7))
    for rows, targets in zip(data.rows.split(8), data.targets.split(8), strict=True):
        torch.nn.functional.cross_entropy(model(rows), targets).backward()
        optimizer.step(), optimizer.zero_grad(), average.update_parameters(model)
    last = checkpoints.load(run.folder / "checkpoints/last.pt")["weights"]
    torch.testing.assert_close(dict(last), model.state_dict(prefix="model."))
    for which in ("best", "last"):
        torch.testing.assert_close(fastexp.load(run.folder, checkpoint=which).state_dict(), average.module.state_dict())
    loss = torch.nn.functional.cross_entropy(average(data.rows), data.targets)
    assert run.result()["metrics"]["val/loss"] == pytest.approx(loss.item())


@pytest.mark.parametrize(
    ("sections", "words"),
    [
        ({"param_groups": {"a": {"match": "bias"}}}, "param_groups.a.match=bias matches no parameter"),
        ({"param_groups": {"a": {"match": "*", "weight_deacy": 0}}}, "Did you mean param_groups.a.weight_decay"),
        ({"param_groups": {"a": {"lr": 1}}}, "a name and a match"),
        ({"callbacks": {"a": {"_target_": "own.Lightning"}}}, "on_train_batch_end"),
        ({"schedule": {"T_max": 3}}, "Unknown key schedule.T_max"),
        ({"schedule": scheduler("StepLR")}, "needs step_size"),
        ({"param_groups": EVERYTHING["param_groups"], "schedule": scheduler("OneCycleLR", max_lr=1.0)}, "each group's"),
    ],
)
def test_mistakes_are_named(own, sections, words):
    own(**sections).refused(words)


def test_the_debug_presets(cli, own):
    result = cli.criteo("debug=fdr").succeeded().result()
    assert (result["steps"], "test/auc" in result["metrics"]) == (1, True)
    steps = own("debug=overfit", "optimizer.lr=0.1", items={"n": 80}).succeeded().steps()
    assert len({step["batch"] for step in steps}) == 3
    assert steps[-1]["loss"] < steps[2]["loss"] / 2


def test_clips_as_waveforms_train_and_score_trials(cli):
    keys = ["~model", "+model={_target_: own.Listener}", "dataset.waveforms=true", "dataset.sample_rate=8000"]
    run = cli.clips(*keys, "impl=checked", "trainer.max_steps=2").succeeded()
    store = Path(run.result()["data"]["store"])
    split = fastexp.datasets.ClipsDataset(store=store).open("val")
    assert split[0].stretches.features.shape[1] > 1000

    Path("new").mkdir()
    soundfile.write("new/a.wav", audio := torch.rand(4000) - 0.5, 8000, "FLOAT")
    cli.run("predict", run.folder, "new", "--output", "out.npz").succeeded()
    expected = fastexp.load(run.folder)(audio[None], torch.tensor([4000]))
    torch.testing.assert_close(torch.from_numpy(np.load("out.npz")["embeddings"]), expected)
    cli.clips("dataset.waveforms=true").refused("needs n_mels")
