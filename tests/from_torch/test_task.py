"""`dataset=torch` from one YAML file."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from own import Bigrams, Net, Points, Sentences, pad

from fastexp.datasets import TorchDataset, TorchTask
from fastexp.datasets.from_torch.items import Batch
from fastexp.engine import checkpoints
from fastexp.engine.data import Purpose, seed_generators

SGD = {"_target_": "torch.optim.SGD", "lr": 0.5}
PAIR = {"impl": "${impl}"}


def weights(run, which="last"):
    saved = checkpoints.load(run.succeeded().folder / f"checkpoints/{which}.pt")["weights"]
    return {name.removeprefix("model."): value for name, value in saved.items() if name.startswith("model.")}


def sentences(ignored=-100, **model):
    source = {"_target_": "own.Sentences"}
    dataset = {"train": source, "val": source, "collate_fn": {"_target_": "own.pad", "ignored": ignored}}
    model |= {"_target_": "own.Bigrams", "ignored": ignored}
    return {"dataset": dataset, "model": model, "loss": None, "optimizer": SGD}


@pytest.mark.parametrize(("name", "settings"), [("AdamW", {}), ("SGD", {"lr": 0.1}), ("LBFGS", {"max_iter": 3})])
def test_a_run_is_the_plain_loop_bit_for_bit(own, name, settings):
    run = own("sampler=sequential", optimizer={"_target_": f"torch.optim.{name}", **settings})
    dataset = TorchDataset(Points, lambda: Points(10))
    seed_generators(0, Purpose.MODEL_WEIGHTS)
    model = Net()
    optimizer = getattr(torch.optim, name)(model.parameters(), **settings)
    for x, y in [*torch.utils.data.DataLoader(dataset.open("train").source, 8)] * 2:

        def closure(x=x, y=y):
            optimizer.zero_grad()
            (loss := F.cross_entropy(model(x), y)).backward()
            return loss.detach()

        optimizer.step(closure)
    torch.testing.assert_close(weights(run), dict(model.state_dict()), rtol=0, atol=0)
    model.load_state_dict(weights(run, "best"))
    val = dataset.open("val").source
    logits = model(val.x).detach()
    expected = {"val/loss": F.cross_entropy(logits, val.y), "val/accuracy": (logits.argmax(1) == val.y).float().mean()}
    assert run.result()["metrics"] == pytest.approx({key: float(x) for key, x in expected.items()}, abs=1e-6)


def test_every_form_of_item_model_and_loss_trains_alike(own):
    forms = [
        {"items": {"form": "dict"}},
        {"items": {"form": "two"}, "model": {"_target_": "own.TwoInputs"}},
        {"model": {"_target_": "own.WithLoss"}, "loss": None},
        {"loss": {"_target_": "torch.nn.functional.cross_entropy"}},
        {"dataset": {"collate_fn": {"_target_": "own.stack"}}},
        {"dataset": {"collate_fn": {"_target_": "own.stack", "_partial_": True}}},
    ]
    expected = own().succeeded().result()
    for form in forms:
        found = own(**form).succeeded().result()
        assert (found["weights_sha256"], found["metrics"]) == (expected["weights_sha256"], expected["metrics"])


def test_a_model_in_yaml_alone_with_a_lazy_layer(own):
    layers = [{"_target_": "torch.nn.LazyLinear", "out_features": 5}, {"_target_": "torch.nn.Linear", "_args_": [5, 3]}]
    assert own(model={"_target_": "torch.nn.Sequential", "_args_": layers}).result()["n_parameters"] == 25 + 18


def test_workers_and_resuming_give_the_same_weights(own, cli):
    settings = {"items": {"noise": "rare"}, "model": {"_target_": "own.pretrained"}}
    whole, half = own("trainer.max_steps=6", **settings), own("trainer.max_steps=2", "trainer.workers=2", **settings)
    cli.run("train", f"resume={half.succeeded().folder}", "trainer.max_steps=6").succeeded()
    assert half.result()["weights_sha256"] == whole.result()["weights_sha256"]


@pytest.mark.parametrize(
    "settings",
    [
        sentences(over="next_tokens"),
        sentences(over="targets"),
        sentences(over="rows"),
        sentences(ignored=0),
        sentences(ignored=0) | {"task": {"ignore_index": 0, "average": "next_tokens"}},
        {
            "items": {"noise": "numpy"},
            "optimizer": SGD,
            "loss": {
                "_target_": "torch.nn.CrossEntropyLoss",
                "weight": {"_target_": "torch.tensor", "data": [0.01, 0.1, 0.3]},
            },
        },
    ],
)
def test_accumulation_takes_the_same_steps(own, settings):
    whole, cut = own(**settings), own("trainer.accumulate=3", **settings)
    torch.testing.assert_close(weights(cut), weights(whole))
    assert cut.result()["metrics"] == pytest.approx(whole.result()["metrics"], rel=1e-5)


@pytest.mark.parametrize("ignored", [-100, 0])
def test_the_validation_loss_is_that_of_the_whole_split(own, ignored):
    run, model = own("task.eval_batch_size=5", **sentences(ignored)), Bigrams(ignored=ignored)
    model.load_state_dict(weights(run, "best"))
    expected = model(**pad([Sentences()[k] for k in range(24)], ignored))["loss"].item()
    assert run.result()["metrics"] == {"val/loss": pytest.approx(expected, rel=1e-6)}


def test_a_loss_that_would_change_with_accumulation_is_refused(own):
    settings = {"loss": {"_target_": "own.spread"}}
    own(**settings).succeeded()
    own("trainer.accumulate=2", **settings).refused("the update would change", "task.ignore_index")


def test_metrics(own):
    pytest.importorskip("torchmetrics")
    metrics = {
        "micro": {"_target_": "torchmetrics.Accuracy", "task": "multiclass", "num_classes": 3},
        "each": {"_target_": "torchmetrics.Recall", "task": "multiclass", "num_classes": 3, "average": "none"},
        "plain": {"_target_": "own.largest"},
        "top": {"_target_": "sklearn.metrics.top_k_accuracy_score", "k": 1},
    }
    result = own(task={"metrics": metrics, "monitor": "micro"}).succeeded().result()
    found = {name.removeprefix("val/"): value for name, value in result["metrics"].items()}
    weighted = (4 * found["each/0"] + 3 * found["each/1"] + 3 * found["each/2"]) / 10
    assert [found["micro"], found["top"], weighted] == pytest.approx([found["accuracy"]] * 3)
    assert (found["plain/rows"], found["plain/target"], result["monitor"], result["maximizes"]) == (
        10,
        2,
        "val/micro",
        True,
    )


def test_accuracy_leaves_out_ignored_targets():
    task = TorchTask(torch.nn.Identity(), torch.nn.CrossEntropyLoss(ignore_index=255), average="targets")
    logits = F.one_hot(torch.tensor([[[0, 1], [1, 1]]])).movedim(-1, 1).float()
    targets = torch.tensor([[[0, 0], [255, 1]]]), torch.tensor([[[0, 1], [1, 1]]])
    assert task.score([task.infer(Batch((logits, target), 1)) for target in targets]).values["accuracy"] == 6 / 7


def test_the_samplers_that_need_labels_or_lengths(own):
    balanced = own("sampler=balanced", "sampler.n_labels=3", "sampler.n_instances=2", "loss=triplet", loss=None)
    assert {step["samples"] for step in balanced.succeeded().steps()} == {6}
    assert list(balanced.result()["metrics"]) == ["val/loss", "val/map@r", "val/cmc@1"]
    budget = own("sampler=token_budget", "sampler.max_tokens=20", "sampler.multiple=1", **sentences())
    assert min(step["samples"] for step in budget.succeeded().steps()) <= 2 < max(s["samples"] for s in budget.steps())


def pairs(gap):
    sides = {"reference": {"_target_": "torch.optim.SGD"}, "optimized": {"_target_": "torch.optim.SGD"}}
    sides["optimized"] |= {"foreach": True, "weight_decay": gap**2 * 1000}
    losses = {side: {"_target_": "torch.nn.CrossEntropyLoss"} for side in sides}
    losses["optimized"]["label_smoothing"] = gap
    return [
        ("dataset", {"items": PAIR | {"gap": gap}}),
        ("dataset", {"dataset": {"collate_fn": PAIR | {"_target_": "own.stack", "gap": gap}}}),
        ("model", {"model": PAIR | {"_target_": "own.Net", "gap": gap}}),
        ("loss", {"loss": PAIR | {"_target_": "fastexp.pair", **losses}}),
        ("optimizer", {"optimizer": PAIR | {"_target_": "fastexp.pair", "lr": 0.1, **sides}}),
    ]


@pytest.mark.parametrize("k", range(5))
@pytest.mark.slow
def test_each_part_can_be_a_pair(own, k):
    (part, right), (_, wrong) = pairs(1e-7)[k], pairs(0.01)[k]
    right, wrong = ({"model": {"_target_": "own.Net", "impl": "reference"}} | sections for sections in (right, wrong))
    assert own("-m", "impl=reference,optimized", **right).succeeded().pair["verdict"] in ("identical", "equivalent")
    found = own("-m", "impl=reference,optimized", **wrong).pair
    assert (found["verdict"], found["component"], found["step"]) == ("different", part, 1)


def test_predict(own, cli):
    run, model = own(items={"form": "dict"}), Net()
    model.load_state_dict(weights(run, "best"))
    x = TorchDataset(Points, Points).open("train").source.x
    np.save("x.npy", x.double())
    np.savez("x.npz", x=x)
    torch.save(x, "x.pt")
    Path("x.yaml").write_text("{_target_: own.Points, form: bare}")
    readers = {"npy": np.load, "csv": lambda name: np.loadtxt(name, delimiter=","), "pt": torch.load}
    for source, kind in [("x.npy", "npy"), ("x.npz", "csv"), ("x.pt", "pt"), ("x.yaml", "npy")]:
        cli.run("predict", run.folder, source, "--output", f"y.{kind}", "--batch-size", 5).succeeded()
        torch.testing.assert_close(torch.as_tensor(readers[kind](f"y.{kind}")).float(), model(x))
    Path("bad.npy").write_text("1,2,3,4")
    cli.run("predict", run.folder, "bad.npy", "--output", "y.npy").refused("bad.npy is damaged")
    cli.run("predict", run.folder, "x.npy", "--output", "y.txt").refused("--output must end in")


@pytest.mark.parametrize(
    ("model", "verdicts"), [("Net", {"identical", "equivalent"}), ("WrongWhenCompiled", {"different"})]
)
@pytest.mark.slow
def test_compile_is_swept_for_a_verdict(own, monkeypatch, model, verdicts):
    compile = torch.compile  # Inductor takes half a minute to start.
    monkeypatch.setattr(torch, "compile", lambda function, options: compile(function, backend="aot_eager"))
    sweep = own(
        "-m", "trainer.compile=true,false", "sampler.batch_size=10", model={"_target_": f"own.{model}", "dropout": 0.2}
    )
    assert (sweep.pair["baseline"], sweep.pair["candidate"]) == ("1", "0")
    assert sweep.pair["verdict"] in verdicts
    assert [step["step"] for step in sweep.steps("0") if step.get("compiled")] == [1, 3]  # The third batch is smaller.
    torch.compiler.reset()


def test_a_fault_of_the_compiler_is_not_laid_on_the_model(own, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, options: lambda x: 1.01 * function(x))
    model = PAIR | {"_target_": "own.Net", "gap": 1e-7}
    sweep = own("-m", "trainer.compile=false,true", "impl=reference,optimized", model=model)
    assert [pair["verdict"] for pair in sweep.pairs] == ["equivalent", "different", "different"]


def test_runs_with_other_losses_are_not_ranked_by_their_losses(own):
    sweep = own("-m", "+loss.reduction=mean,sum", "optimizer.lr=0.001,0.3").succeeded()
    ranking = json.loads((sweep.folder / "comparison.json").read_text())["ranking"]
    accuracies = [sweep.result(job)["metrics"]["val/accuracy"] for job in ranking]
    assert accuracies == sorted(accuracies, reverse=True)
    assert accuracies[1] > accuracies[2]


LATE = """
import time
import own

class Points(own.Points):
    def __init__(self, n, mode):
        super().__init__(n)
        self.mode, self.seen = mode, set()

    def __getitem__(self, k):
        if self.mode == "cached" and k not in self.seen:
            self.seen.add(k)
            time.sleep(0.002)
        x, y = super().__getitem__(k)
        return x * (1.01 if self.mode == "wrong" and k == len(self) - 1 else 1), y
"""


@pytest.mark.parametrize("split", ["val", "test"])
def test_one_wrong_item_at_the_end_of_an_evaluation_split_is_different(own, cli, monkeypatch, split):
    (cli.folder / "late.py").write_text(LATE)
    monkeypatch.syspath_prepend(cli.folder)
    key, dataset = f"dataset.{split}.mode", {split: {"_target_": "late.Points", "n": 200, "mode": "plain"}}
    pair = own("-m", f"{key}=plain,wrong", f"compare.over={key}", dataset=dataset).pair
    assert (pair["verdict"], pair["component"]) == ("different", "dataset")


@pytest.mark.slow
def test_a_cache_gains_nothing_in_the_race_of_a_single_epoch(own, cli, monkeypatch):
    (cli.folder / "late.py").write_text(LATE)
    monkeypatch.syspath_prepend(cli.folder)
    key, dataset = "dataset.train.mode", {"train": {"_target_": "late.Points", "n": 160, "mode": "plain"}}
    racing = "compare.race=true", "compare.budget_s=8", "trainer.max_epochs=1"
    sweep = own("-m", f"{key}=plain,cached", f"compare.over={key}", *racing, dataset=dataset).succeeded()
    times = json.loads((sweep.folder / "1/race.json").read_text())["times"]
    assert min(cached for _, cached in times) > 8 * 0.002 / 2
