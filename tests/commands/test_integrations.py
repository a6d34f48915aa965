"""Trackers, schedulers and sweepers."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest
import yaml

from fastexp import loggers
from fastexp.jobs import schedulers
from fastexp.support.signals import interruption

CONF = Path(__file__).parents[1] / "conf"
posix_only = pytest.mark.skipif(os.name != "posix", reason="It sends signals.")


@pytest.fixture(autouse=True)
def _quiet_trackers(tmp_path, monkeypatch):
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")


@pytest.mark.slow
def test_mlflow_gets_one_run_although_it_was_resumed(cli):
    mlflow, uri = pytest.importorskip("mlflow"), f"sqlite:///{cli.folder}/tracked.db"
    run = cli.toy("logger=mlflow", f"logger.tracking_uri={uri}", "trainer.max_steps=2").succeeded()
    cli.run("train", f"resume={run.folder}", "trainer.max_steps=4").succeeded()
    client = mlflow.MlflowClient(uri)
    (tracked,) = client.search_runs([client.get_experiment_by_name("fastexp").experiment_id])
    history = client.get_metric_history(tracked.info.run_id, "train/loss")
    assert sorted((x.step, x.value) for x in history) == [(step["step"], step["loss"]) for step in run.steps()]
    assert (tracked.info.status, tracked.data.params["seed"], tracked.data.metrics["test/rows"]) == ("FINISHED", "0", 9)


def test_wandb_writes_offline_and_changes_nothing(cli):
    wandb = pytest.importorskip("wandb")
    run = cli.toy("logger=wandb").succeeded()
    wandb.teardown()
    (file,) = run.folder.glob("wandb/offline-run-*/*.wandb")
    assert all(name in file.read_bytes() for name in (b"train/loss", b"val/error", b"test/rows"))
    assert run.result()["weights_sha256"] == cli.toy().result()["weights_sha256"]


@pytest.mark.slow
def test_each_logger_takes_each_datasets_metrics(cli):
    mlflow, wandb = pytest.importorskip("mlflow"), pytest.importorskip("wandb")
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    runs = [workload("trainer.max_steps=1") for workload in (cli.nat, cli.seld, cli.clips, cli.criteo)]
    names = {name for run in runs for name in run.succeeded().result()["metrics"]}
    assert "val/map@r" in names
    names |= {"val/F1 (macro)", "val/F1 [macro]", "val/map_at_r", "val/../x", "val/größe:5%", "x" * 300}
    values = {name: float(k) for k, name in enumerate(sorted(names))}
    uri, config = f"sqlite:///{cli.folder}/tracked.db", {"task.metrics.hits@1": "x" * 9000}
    for logger in (
        loggers.TensorBoardLogger(cli.folder),
        loggers.MLflowLogger(cli.folder, config, tracking_uri=uri),
        loggers.WandbLogger(cli.folder, config),
    ):
        logger.log(1, values)
        logger.close(finished=True)
    wandb.teardown()

    logged = events.EventAccumulator(str(cli.folder / "tensorboard")).Reload()
    assert {name: logged.Scalars(name)[0].value for name in values} == values
    tracked = mlflow.MlflowClient(uri).get_run((cli.folder / "mlflow-run-id").read_text().strip()).data.metrics
    assert sorted(tracked.values()) == sorted(values.values())
    assert tracked["val/map_at_r"] == values["val/map@r"]
    (file,) = cli.folder.glob("wandb/offline-run-*/*.wandb")
    assert b"val/map@r" in file.read_bytes()


def test_mlflow_logs_a_run_of_clips(cli):
    pytest.importorskip("mlflow")
    cli.clips(
        "logger=mlflow", f"logger.tracking_uri=sqlite:///{cli.folder}/tracked.db", "trainer.max_steps=1"
    ).succeeded()


def test_a_missing_tracker_is_named(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    cli.toy("logger=mlflow").refused("pip install mlflow")


@pytest.mark.parametrize(("direction", "sign"), [([], -1), (["hydra.sweeper.direction=maximize"], 1)])
def test_a_study_outlives_a_failing_trial_and_names_the_best_run(cli, direction, sign):
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    search = ["hydra/sweeper=optuna", "hydra/sweeper/sampler=grid", "optimizer.lr=choice(1e30,1e-6,0.05)"]
    study = cli.criteo("-m", *search, *direction, "optimizer=sgd", "trainer.max_steps=5").succeeded()
    results = {job: study.result(job) for job in "012"}
    assert sorted(result["status"] for result in results.values()) == ["failed", "finished", "finished"]
    auc, job = max((result["metrics"].get("val/auc", 0), job) for job, result in results.items())
    assert f"finished trials is {study.folder / job}," in study.out
    assert yaml.safe_load((study.folder / "optimization_results.yaml").read_text())["best_value"] == sign * auc


@pytest.mark.parametrize("sweep", [[], ["-m", "seed=0,1"]])
@pytest.mark.slow
def test_a_command_that_slurm_repeats_resumes(cli, monkeypatch, sweep):
    line = ["--config-dir", CONF, *sweep, "dataset=toy", "loss.fault=planned", "trainer.isolate=false"]
    Path("plan-5-0").write_text("raise")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    cli.run("train", *line).refused("a planned fault")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    cli.run("train", *line).succeeded()
    (folder,) = Path("outputs").glob("2*")
    result = json.loads((folder / ("0" if sweep else "") / "result.json").read_text())
    assert (result["resumed_from"], result["weights_sha256"]) == ([3], cli.toy().result()["weights_sha256"])
    monkeypatch.setenv("SLURM_JOB_ID", "8")
    cli.run("train", *line).succeeded()
    assert len([*Path("outputs").glob("2*")]) == 2


@posix_only
@pytest.mark.slow
def test_a_job_that_submitit_requeues_saves_and_resumes(cli):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    Path("plan-5-0").write_text("SIGUSR2")  # The job runs in submitit's own process, which so gets the signal.
    sweep = cli.toy("-m", "hydra/launcher=submitit_local", "loss.fault=planned").succeeded()
    assert [path.name for path in sweep.folder.glob("[0-9]*")] == ["0"]
    assert sweep.result("0")["resumed_from"] == [5]
    assert sweep.result("0")["weights_sha256"] == cli.toy().result()["weights_sha256"]


@posix_only
def test_sigterm_alone_does_not_requeue(monkeypatch):
    monkeypatch.setattr(schedulers, "LAST_SIGNAL_S", 0)
    requeued = []
    before = signal.signal(signal.SIGUSR2, lambda *_: requeued.append(sent))
    try:
        for sent in ([signal.SIGTERM], [signal.SIGTERM, signal.SIGUSR2]):
            with pytest.raises(KeyboardInterrupt), schedulers.requeueing(), interruption.handled():  # noqa: PT012
                with interruption.deferred():
                    for number in sent:
                        signal.raise_signal(number)
                raise KeyboardInterrupt
    finally:
        signal.signal(signal.SIGUSR2, before)
        interruption.received.clear()
    assert requeued == [[signal.SIGTERM, signal.SIGUSR2]]
