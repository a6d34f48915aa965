"""Training on an IterableDataset."""

import json
from collections import Counter
from pathlib import Path

import pytest
from own import Remembering

from fastexp.datasets.from_torch.streams import Pass

NUMBERS = {"_target_": "own.Numbers"}
STREAMS = {
    "plain": NUMBERS | {"shuffles": True},
    "split": NUMBERS | {"splits": True, "shuffles": True},
    "stateful": {"_target_": "own.Remembering"},
    "hub": {"_target_": "own.from_the_hub"},
    "hub_shuffled": {"_target_": "own.from_the_hub", "shuffles": True},
}


@pytest.fixture
def train(own):
    def train(name, *arguments, stop_at=None):
        if name.startswith("hub"):
            pytest.importorskip("datasets")
        Path("seen.txt").write_text("")
        stop = stop_at and {"stop": {"_target_": "own.Interrupt", "at": stop_at}}
        data = {"train": STREAMS[name], "val": STREAMS[name]}
        return own(*arguments, dataset=data, model={"_target_": "own.Noting"}, callbacks=stop)

    return train


def seen():
    return list(map(int, Path("seen.txt").read_text().split()))


@pytest.mark.parametrize("name", STREAMS)
@pytest.mark.parametrize(
    ("ranks", "workers"),
    [(1, 0), pytest.param(1, 2, marks=pytest.mark.slow), pytest.param(2, 2, marks=pytest.mark.slow)],
)
@pytest.mark.slow
def test_each_item_comes_once_an_epoch_and_a_run_resumes_exactly(cli, train, name, ranks, workers):
    keys = [f"trainer.ranks={ranks}", f"trainer.workers={workers}", "trainer.checkpoint_every=1"]
    whole = train(name, *keys).succeeded()
    assert Counter(seen()) == dict.fromkeys(range(37), 2)
    assert sum(step["samples"] for step in whole.steps() if step["epoch"] == 1) == 37
    run = train(name, *keys, stop_at=whole.result()["steps"] - 2)
    assert run.code
    cli.run("train", f"resume={run.folder}").succeeded()
    assert run.result()["resumed_from"] == [whole.result()["steps"] - 3]
    assert run.result()["weights_sha256"] == whole.result()["weights_sha256"]


def test_a_stream_with_a_state_is_not_read_up_to_its_place():
    items = Pass("stream", Remembering())
    items.load_state_dict({"n_read": 2, "source": {"k": 30}})
    assert next(items)[0][0] == 30


@pytest.mark.slow
def test_a_stream_that_seeds_by_worker_but_does_not_split_is_stopped(own):
    own("trainer.workers=2", dataset={"train": {"_target_": "own.SeededByWorker"}}).refused("must also split")


def test_a_stream_is_shuffled_anew_in_each_epoch(train):
    train("plain").succeeded()
    assert seen()[:37] != seen()[37:]


@pytest.mark.slow
def test_only_a_split_stream_depends_on_its_readers(cli, train):
    expected = train("plain").result()["weights_sha256"]
    run = train("plain", "trainer.workers=2", "trainer.checkpoint_every=1", stop_at=3)
    cli.run("train", f"resume={run.folder}", "trainer.workers=3").succeeded()
    assert run.result()["weights_sha256"] == expected
    Path("interrupted").unlink()
    run = train("split", "trainer.workers=2", "trainer.checkpoint_every=1", stop_at=3)
    cli.run("train", f"resume={run.folder}", "trainer.workers=3").refused("trainer.workers=2")


@pytest.mark.slow
def test_a_rank_whose_lane_ends_first_waits_for_the_other(own):
    data = {"train": NUMBERS | {"splits": True, "n": 9}}
    run = own("trainer.ranks=2", "trainer.accumulate=2", dataset=data, model={"_target_": "own.Noting"}).succeeded()
    assert [step["samples"] for step in run.steps()] == [8, 1, 8, 1]
    assert Counter(seen()) == dict.fromkeys(range(9), 2)


def test_an_endless_stream_is_not_counted(own):
    assert own("trainer.max_steps=3", dataset={"train": NUMBERS | {"n": 10**15}}).succeeded().result()["steps"] == 3


@pytest.mark.parametrize(("n", "verdict"), [(37, "identical"), (36, "different")])
def test_a_sweep_over_two_streams(own, n, verdict):
    pair = {"_target_": "fastexp.pair", "impl": "${impl}", "reference": NUMBERS, "optimized": NUMBERS | {"n": n}}
    assert (
        own("-m", "impl=reference,optimized", "+model.impl=reference", dataset={"train": pair}).pair["verdict"]
        == verdict
    )


def test_what_would_lose_items_is_refused(own):
    own(dataset={"train": {"_target_": "own.Unseeded"}}).refused("gives other items each time")
    own("sampler=balanced", dataset={"train": NUMBERS}).refused("is a stream")
    own(dataset={"train": NUMBERS | {"n": 0}}).refused("dataset.train is empty")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "workers"), [("plain", 0), ("split", 2)])
def test_a_race_outlasts_a_short_stream_and_its_scheduler(own, name, workers):
    sides = {side: {"_target_": "torch.nn.CrossEntropyLoss"} for side in ("reference", "optimized")}
    keys = ["compare.race=true", "compare.budget_s=15", f"trainer.workers={workers}", "trainer.ema=0.9"]
    sweep = own(
        *("-m", "impl=reference,optimized", "+model.impl=reference", *keys),
        dataset={"train": STREAMS[name]},
        loss={"_target_": "fastexp.pair", "impl": "${impl}", **sides},
        schedule={"_target_": "torch.optim.lr_scheduler.OneCycleLR"},
    ).succeeded()
    race = json.loads((sweep.folder / "1/race.json").read_text())
    assert race["times"], race
