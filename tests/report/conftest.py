"""Run folders that are written by hand, so that times and curves are known."""

import json
from dataclasses import asdict

import pytest

from fastexp.config.schema import Config
from fastexp.runs.comparison import Race
from fastexp.runs.folder import RunFolder
from fastexp.runs.reading import read_run


@pytest.fixture
def make_run(tmp_path):
    def make(
        name,
        impl,
        times=(1.0,) * 20,
        *,
        sampler=None,
        losses=None,
        seed=0,
        threads=1,
        lr=0.1,
        scores=(),
        settles=None,
        **result,
    ):
        folder = RunFolder(tmp_path / name)
        config = asdict(Config(seed=seed, dataset={}, task={}, model={}, optimizer={"lr": lr}))
        config |= {"loss": {"impl": impl}, "sampler": {"impl": sampler or "optimized"}}
        config["trainer"]["threads"], config["check"]["settles"] = threads, settles
        folder.write_config(config)
        losses = losses or [1.0] * len(times)
        steps = [
            {"loss": loss, "grad_norm": 1.0, "batch": str(k), "samples": 8, "time_s": {"forward": seconds}}
            for k, (loss, seconds) in enumerate(zip(losses, times, strict=True))
        ]
        folder.steps_file.write_text("".join(json.dumps(step) + "\n" for step in steps))
        facts = {"command": "train", "overrides": [], "hardware": {}, "device": "cpu", "steps": len(steps)}
        if scores:  # Validated at even intervals.
            lines = [{"step": k * len(steps) // len(scores), "auc": x} for k, x in enumerate(scores, 1)]
            folder.validation_file.write_text("".join(json.dumps(line) + "\n" for line in lines))
            facts |= {"metrics": {"val/auc": max(scores)}, "monitor": "val/auc", "maximizes": True}
            facts |= {"headline_metrics": ["auc"], "overrides": [f"optimizer.lr={lr}", f"seed={seed}"]}
        costs = {"peak_rss_mb": 1, "prepare": {"time_s": 1, "peak_rss_mb": 1}}
        folder.mark_created(**{**facts, **costs, "status": "finished", "weights_sha256": name, **result})

    return make


@pytest.fixture
def add_race(tmp_path):
    def add(baseline, candidate, times):
        Race(times, together=True).write(*(read_run(RunFolder(tmp_path / name)) for name in (baseline, candidate)))

    return add
