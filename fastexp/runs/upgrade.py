"""Reading what earlier releases wrote into run folders. Checkpoints have their own `upgrade`."""

import re
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from fastexp.config.schema import Config
from fastexp.runs.plan import PlannedJob
from fastexp.support.config_keys import COMPONENTS

ONCE_PLAIN_MODELS = [f"fastexp.models.{name}" for name in ("ClipEncoder", "NATransformer", "SeldCRNN", "SeldResNet")]
SWEPT_SIDES = re.compile(r"(?P<key>([\w.]+\.)?impl|trainer\.compile)=(choice\()?(?P<values>\w+(, ?\w+)+)\)?")


def upgrade_config(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Return a run.yaml with today's keys, and the meaning that it had."""
    defaults = {key: value for key, value in asdict(Config()).items() if key not in COMPONENTS}
    sections = {key: value | (saved.get(key) or {}) for key, value in defaults.items() if isinstance(value, dict)}
    config = {**saved, **{key: value for key, value in defaults.items() if key not in saved}, **sections}
    if config["trainer"].pop("tensorboard", False) and not config["logger"]:
        config["logger"] = {"_target_": "fastexp.loggers.TensorBoardLogger"}
    if "overwrite" not in saved and saved["dataset"].get("_target_") == "fastexp.datasets.TranslationDataset":
        config["dataset"] = {"lossless": False} | saved["dataset"]  # Its default changed when `overwrite` came.
    if saved["dataset"].get("_target_") == "fastexp.datasets.ClipsDataset":
        config["dataset"] = {"waveforms": False} | saved["dataset"]
    if "overwrite" not in saved and (saved.get("model") or {}).get("_target_") in ONCE_PLAIN_MODELS:
        config["model"] = {"impl": "reference"} | saved["model"]
    return config


def upgrade_plan(results: Mapping[str, Mapping[str, Any]]) -> list[PlannedJob]:
    """Rebuild the plan of a sweep without a plan.json, from the results by folder. It is empty if no job is missing.

    Each run calls for every side that its command line swept.
    """
    jobs = {frozenset(result["overrides"]): PlannedJob(result["overrides"], name) for name, result in results.items()}
    for result in results.values():
        for swept in filter(None, map(SWEPT_SIDES.fullmatch, result.get("command_line", []))):
            others = [word for word in result["overrides"] if not word.startswith(f"{swept['key']}=")]
            for value in re.findall(r"\w+", swept["values"]):
                overrides = [*others, f"{swept['key']}={value.capitalize() if value in ('true', 'false') else value}"]
                jobs.setdefault(frozenset(overrides), PlannedJob(overrides))
    return [] if all(job.folder for job in jobs.values()) else list(jobs.values())
