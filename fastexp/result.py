"""The record in a run's result.json. `RunFolder` reads it, and changes it."""

import math
from types import UnionType
from typing import Any, Literal, TypedDict, cast, get_args, get_origin

RESULT_KEYS = {"command", "status", "error", "steps", "metrics", "data", "checks", "overrides", "hardware"}
OUTCOME_KEYS = ("metrics", "headline_metrics", "monitor", "maximizes", "best_step", "weights_sha256", "data", "prepare")
LASTING_KEYS = ("earlier_code", "init_from_digest", "files_read")

Sources = dict[str, dict[str, str]]
"""The `file` and the `digest` of each module, by its name."""
Status = Literal["running", "finished", "failed", "killed", "interrupted", "damaged", "missing"]
"""The last two are never written. A report gives them to a job that it cannot read."""


class Result(TypedDict, total=False):
    """The content of result.json, by the `RunFolder` method that sets it. docs/runs.md explains each key."""

    # mark_created. It also sets the later keys that every result has to None, or to nothing yet.
    format: int
    command: str
    overrides: list[str]
    command_line: list[str]
    launch: str | None
    job_number: int | None
    in_sweep: bool
    versions: dict[str, str]
    git_commit: str | None
    hardware: dict[str, Any]
    earlier_code: list[dict[str, Any]]
    rerun_of: str
    # mark_loaded, and `record` for the others
    sources: Sources
    libraries: dict[str, str]
    files_read: dict[str, str]
    init_from_digest: str
    items_digest: str | None
    checked_against: str
    reproduced: bool
    # mark_prepared
    prepare: dict[str, Any] | None
    data: dict[str, Any] | None
    # mark_resumed
    resumed_from: list[int] | None
    # mark_training
    started: float
    device: str
    numerics: dict[str, Any] | None
    n_parameters: int
    sampler_equal_in_distribution: bool
    # record
    weights_sha256: str | None
    checks: dict[str, Any] | None
    # mark_measured
    steps: int
    metrics: dict[str, Any]
    headline_metrics: list[str]
    monitor: str
    maximizes: bool
    stopped_early: bool
    signatures: dict[str, str]
    inference: dict[str, float]
    evaluation_digests: dict[str, str]
    best_step: int | None
    tuned: dict[str, Any]
    skipped: dict[str, int]
    backends: dict[str, str]
    time_s: dict[str, float]
    samples_per_s: float | None
    loss_share: float | None
    peak_rss_mb: float | None
    libraries_mb: float
    peak_device_mb: float | None
    other_load: float | None
    rss_mb_by_second: list[Any]
    ended: float
    # add_warnings
    warnings: list[str]
    # end
    status: Status
    error: str | None


def carried_over(before: Result) -> Result:
    """What the result of a job that resumes starts with. The outcome so far stands until training begins again."""
    outcome = cast(Result, {key: value for key, value in before.items() if key in (*OUTCOME_KEYS, *LASTING_KEYS)})
    return outcome | {"command": "train", "resumed_from": before.get("resumed_from") or []}


def is_resuming(result: Result) -> bool:
    return result.get("resumed_from") is not None


def n_resumes(result: Result) -> int:
    return len(result.get("resumed_from") or [])


def has_trained(result: Result) -> bool:
    """Whether the latest job in this folder has come as far as training."""
    return "started" in result


def merit(result: Result) -> float:
    """The monitored validation metric, signed so that higher is better. A run that has none is the worst."""
    value = result["metrics"].get(result.get("monitor", "")) if result["status"] == "finished" else None
    if value is None:
        return -math.inf
    return float(value if result.get("maximizes") else -value)


def is_same_data(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """For the `data` of two results."""
    return has_same_files(first, second) and first["fingerprint"] == second["fingerprint"]


def has_same_files(first: dict[str, Any], second: dict[str, Any]) -> bool:
    files = first.get("files") or {}
    return all(files.get(key, digest) == digest for key, digest in (second.get("files") or {}).items())


def has_right_type(key: str, value: object) -> bool:
    annotation = Result.__annotations__.get(key, object)
    if annotation is Status:
        return value in get_args(Status)
    options = get_args(annotation) if isinstance(annotation, UnionType) else (annotation,)
    return isinstance(
        value, tuple(int | float if option is float else get_origin(option) or option for option in options)
    )
