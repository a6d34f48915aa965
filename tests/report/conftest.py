"""Run folders that are written by hand, so that times and curves are known."""

import json
from dataclasses import asdict

import pytest

from fastexp.config.schema import Config
from fastexp.run_folder import RunFolder


@pytest.fixture
def make_run(tmp_path):
    def make(name, impl, times=(1.0,) * 20, *, sampler=None, losses=None, seed=0, threads=1, **result):
        folder = RunFolder(tmp_path / name)
        config = asdict(Config(seed=seed, dataset={}, task={}, model={}, optimizer={}))
        config |= {"loss": {"impl": impl}, "sampler": {"impl": sampler or "optimized"}}
        config["trainer"]["threads"] = threads
        folder.write_config(config)
        losses = losses or [1.0] * len(times)
        steps = [
            {"loss": loss, "grad_norm": 1.0, "batch": str(k), "time_s": {"forward": seconds}}
            for k, (loss, seconds) in enumerate(zip(losses, times, strict=True))
        ]
        folder.steps_file.write_text("".join(json.dumps(step) + "\n" for step in steps))
        facts = {"command": "train", "overrides": [], "hardware": {}, "device": "cpu", "steps": len(steps)}
        costs = {"peak_rss_mb": 1, "prepare": {"time_s": 1, "peak_rss_mb": 1}}
        folder.mark_created(**{**facts, **costs, "status": "finished", "weights_sha256": name, **result})

    return make
