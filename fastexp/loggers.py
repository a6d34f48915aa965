"""Experiment trackers. Each imports its library when it is built, and needs the extra of the same name."""

import re
import time
import uuid
from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

from fastexp.support.errors import InputError

__all__ = ["MLflowLogger", "TensorBoardLogger", "WandbLogger"]


FLUSH_S = 10
MLFLOW_KEY, MLFLOW_VALUE = 240, 6000
"""The longest name, with room to tell two apart, and the longest parameter."""


class TensorBoardLogger:
    """Writes event files into the run's `tensorboard` folder.

    Args:
        folder: The run's folder.
        first_step: The first step of this process. Events from it on, which a resumed run redoes, are hidden.
    """

    def __init__(self, folder: Path, first_step: int = 1) -> None:
        _library("tensorboard")
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(folder / "tensorboard"), purge_step=first_step, flush_secs=FLUSH_S)

    def log(self, step: int, values: Mapping[str, float]) -> None:
        """Record the values of a step."""
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)

    def close(self, finished: bool) -> None:
        """Flush and close the event file."""
        self._writer.close()


class MLflowLogger:
    """Logs the config and the metrics to an MLflow run. A resumed run continues the same one.

    In names, `@` becomes `_at_`, and any other character that MLflow refuses becomes `_`.

    Args:
        folder: The run's folder, after which the MLflow run is named.
        config: The run's config by dotted keys, which become the parameters.
        experiment: The name of the MLflow experiment, which is created if need be.
        tracking_uri: The server or the database. None is MLflow's default, which follows `MLFLOW_TRACKING_URI`.
    """

    def __init__(
        self, folder: Path, config: Mapping[str, Any], experiment: str = "fastexp", tracking_uri: str | None = None
    ) -> None:
        self._mlflow = _library("mlflow")
        self._client = self._mlflow.MlflowClient(tracking_uri)
        self._keys: dict[str, str] = {}

        def create_run() -> str:
            found = self._client.get_experiment_by_name(experiment)
            within = found.experiment_id if found else self._client.create_experiment(experiment)
            run_id: str = self._client.create_run(within, run_name=_name(folder)).info.run_id
            values = {self._key(key): str(value)[:MLFLOW_VALUE] for key, value in config.items()}
            self._client.log_batch(run_id, params=[self._mlflow.entities.Param(*item) for item in values.items()])
            return run_id

        self._run_id = _lasting_id(folder / "mlflow-run-id", create_run)
        self._client.update_run(self._run_id, status="RUNNING")
        self._pending: list[Any] = []
        self._flushed_at = time.monotonic()

    def log(self, step: int, values: Mapping[str, float]) -> None:
        """Record the values of a step. They are sent in batches, since each request takes milliseconds."""
        now_ms = int(time.time() * 1000)
        self._pending += [self._mlflow.entities.Metric(self._key(name), x, now_ms, step) for name, x in values.items()]
        if time.monotonic() - self._flushed_at > FLUSH_S:
            self._flush()

    def close(self, finished: bool) -> None:
        """Send what is left, and end the MLflow run."""
        self._flush()
        self._client.set_terminated(self._run_id, "FINISHED" if finished else "FAILED")

    def _key(self, name: str) -> str:
        """Return a name that MLflow accepts, such as map_at_r for map@r. Other names never get the same one."""
        if name not in self._keys:
            parts = re.sub(r"[^/\w. -]", "_", name.replace("@", "_at_"))[:MLFLOW_KEY].split("/")
            key = "/".join(part.rstrip(". ") or "_" for part in parts)  # It must be a plain path, on Windows too.
            while key in self._keys.values():
                key += "_"
            self._keys[name] = key
        return self._keys[name]

    def _flush(self) -> None:
        self._client.log_batch(self._run_id, self._pending)
        self._pending, self._flushed_at = [], time.monotonic()


class WandbLogger:
    """Logs the config and the metrics to Weights & Biases, in the run's `wandb` folder. A resumed run keeps its id.

    Args:
        folder: The run's folder, after which the W&B run is named.
        config: The run's config by dotted keys.
        project: The W&B project.
        entity: The user or team. None is the default of your account.
        mode: "offline" sends nothing until you run `wandb sync`. "online" uploads as the run goes.
    """

    def __init__(
        self,
        folder: Path,
        config: Mapping[str, Any],
        project: str = "fastexp",
        entity: str | None = None,
        mode: Literal["offline", "online"] = "offline",
    ) -> None:
        self._run = _library("wandb").init(
            project=project,
            entity=entity,
            dir=folder,
            name=_name(folder),
            id=_lasting_id(folder / "wandb-run-id", lambda: uuid.uuid4().hex),
            resume="allow" if mode == "online" else None,
            config=dict(config),
            mode=mode,
            settings={"silent": True, "console": "off"},
        )
        self._run.define_metric("*", step_metric="step")  # W&B's own step cannot go back, as a resumed run does.

    def log(self, step: int, values: Mapping[str, float]) -> None:
        """Record the values of a step."""
        self._run.log({"step": step, **values})

    def close(self, finished: bool) -> None:
        """End the W&B run."""
        self._run.finish(exit_code=0 if finished else 1)


def _library(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        raise InputError(f"Logging to {name} needs the extra of that name: pip install {name}") from error


def _name(folder: Path) -> str:
    # A sweep's job is only a number.
    return f"{folder.parent.name}/{folder.name}"


def _lasting_id(file: Path, create: Callable[[], str]) -> str:
    if not file.exists():
        file.write_text(create(), encoding="utf-8")
    return file.read_text(encoding="utf-8")
