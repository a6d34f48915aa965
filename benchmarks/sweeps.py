"""What a large sweep costs besides training: adding jobs to it, and comparing long runs."""

import io
import json
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from benchmarks.harness import in_fresh_process
from benchmarks.scorecard import Scorecard, main
from fastexp.jobs.command_line import Job
from fastexp.jobs.launch import launch
from fastexp.jobs.resuming import place_in_sweep
from fastexp.report.files import publish
from fastexp.runs.comparison import compare_folders
from fastexp.runs.folder import RunFolder
from fastexp.support.files import write_json
from fastexp.support.memory import own_peak_rss_mb

N_JOBS, N_LONG_RUNS, N_LONG_STEPS = 300, 6, 200_000
SWEEP = ("dataset=criteo", "impl=reference,optimized", "trainer.max_steps=10", "compare.race=false")


def config_of(models: list[RunFolder], number: int) -> dict[str, Any]:
    return models[number % 2].read_saved_config() | {"seed": number // 2}


def write_job(models: list[RunFolder], number: int, path: Path, n_steps: int = 10) -> None:
    """A copy of a real job's records, for another seed and any number of steps."""
    model, folder = models[number % 2], RunFolder(path)
    folder.write_config(config_of(models, number))
    write_json(folder.result_file, model.read_result() | {"steps": n_steps})
    steps = model.read_steps()
    with folder.steps_file.open("w") as file:
        file.writelines(json.dumps(steps[k % len(steps)] | {"step": k + 1}) + "\n" for k in range(n_steps))


def report(sweep: Path) -> float:
    """Returns the peak memory of this process."""
    with redirect_stdout(io.StringIO()):
        publish(compare_folders([sweep]), sweep)
    return own_peak_rss_mb()


def seconds_to_double(models: list[RunFolder], sweep: Path) -> float:
    seconds = 0.0
    for number in range(2 * N_JOBS):
        config, start = config_of(models, number), time.perf_counter()
        folder, resumes = place_in_sweep(sweep / str(number), config, {"seed", "impl"}, "again")
        if resumes:
            launch("train", Job(folder, config, [], in_sweep=True, resumes=True, launch="again"))
        seconds += time.perf_counter() - start
        assert resumes == (number < N_JOBS)
        if not resumes:
            write_job(models, number, folder)
    start = time.perf_counter()
    report(sweep)
    assert not (sweep / "superseded").exists()
    return seconds + time.perf_counter() - start


def run(card: Scorecard) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        real, wide, long = (Path(scratch, name) for name in ("real", "wide", "long"))
        command = [sys.executable, "-m", "fastexp.train", "-m", *SWEEP, f"hydra.sweep.dir='{real}'"]
        subprocess.run(command, capture_output=True, check=True)
        models = [RunFolder(real / name) for name in "01"]
        for number in range(N_JOBS):
            write_job(models, number, wide / str(number))
        seconds = in_fresh_process(seconds_to_double, models, wide)
        card.figure(f"Bookkeeping, as {N_JOBS} jobs are added to {N_JOBS}", seconds, " s", at_most=10)
        for number in range(N_LONG_RUNS):
            write_job(models, number, long / str(number), N_LONG_STEPS)
        peak_mb = in_fresh_process(report, long)
        card.figure(f"Comparing {N_LONG_RUNS} runs of {N_LONG_STEPS:,} steps", peak_mb, " MiB", at_most=475)


if __name__ == "__main__":
    main(run)
