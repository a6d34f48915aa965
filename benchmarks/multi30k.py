"""Quality and speed of each kind of translation model on Multi30k: `python -m benchmarks.multi30k DIR`.

It prints the figures of docs/performance.md, in about 45 minutes on two cores. Finished runs in DIR are not repeated.
"""

import os
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.harness import SHARED_DATA, run_command
from fastexp.datasets import TranslationTask
from fastexp.datasets.translation.decoding import measure_speed
from fastexp.engine.device import Device
from fastexp.engine.prediction import load_task
from fastexp.formats.text import read_lines
from fastexp.metrics import translation_scores
from fastexp.runs.folder import RunFolder
from fastexp.support.machine import describe_machine, usable_cores

CORPUS, N_STEPS, N_ROUNDS, N_ALONE = SHARED_DATA / "translation/multi30k", 2805, 5, 100
RUNS = {
    "autoregressive": ["experiment=multi30k_autoregressive"],
    "shallow": ["experiment=multi30k_autoregressive", "model.encoder_layers=3", "model.decoder_layers=1"],
    **{loss: ["experiment=multi30k", f"loss={loss}"] for loss in ("ctc", "axe", "cross_entropy")},
}
ROWS = {
    "Autoregressive, beam 5": ("autoregressive", []),
    "Autoregressive, greedy": ("autoregressive", ["task.beam=1"]),
    "3 encoder layers and 1 decoder layer, beam 5": ("shallow", []),
    "3 encoder layers and 1 decoder layer, greedy": ("shallow", ["task.beam=1"]),
    "One pass, cross entropy": ("cross_entropy", []),
    "One pass, AXE": ("axe", []),
    "One pass, CTC": ("ctc", []),
}
TARGETS = ("real", "distilled")
ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1"}


def train(folder: Path, name: str, targets: str) -> None:
    paths = {"dataset__path": CORPUS} | ({"dataset__distilled_path": folder / "train.en"} if targets != "real" else {})
    run = RunFolder(folder / f"{name}-{targets}")
    if not run.result_file.exists() or run.read_result()["status"] != "finished":
        run_command("train", run.path, *RUNS[name], f"trainer.max_steps={N_STEPS}", "trainer.threads=1", **paths)


def load(folder: Path, name: str, keys: list[str]) -> TranslationTask:
    task = load_task(RunFolder(folder / name).checkpoint_file("best"), Device.named("cpu"), keys)
    assert isinstance(task, TranslationTask)
    return task


def print_table(folder: Path) -> None:
    tasks = {(row, kind): load(folder, f"{run}-{kind}", keys) for row, (run, keys) in ROWS.items() for kind in TARGETS}
    for row in list(ROWS)[:2]:
        tasks[f"{row}, without the cache", "real"] = plain = load(folder, "autoregressive-real", ROWS[row][1])
        plain.model.impl = "reference"
    lines, references = (list(read_lines(CORPUS / f"test.{language}")) for language in ("de", "en"))
    speeds, cells, outputs = defaultdict(list), defaultdict[str, list[str]](list), {}
    for _ in range(N_ROUNDS):  # In turns, so that a noisy machine disturbs them alike.
        for key, task in tasks.items():
            translate = partial(task.decoder.translate, task.model)
            speeds[key].append(measure_speed(translate, task.vocabulary.encode(lines), N_ALONE))
    for (row, kind), task in tasks.items():
        outputs[row, kind] = task.decoder.translate(task.model, task.vocabulary.encode(lines), steady=True)[0]
        assert outputs[row, kind] == outputs[row.removesuffix(", without the cache"), kind]
        bleu = translation_scores(list(map(task.vocabulary.decode, outputs[row, kind])), references).values["bleu"]
        latency, rate = (
            median(speed[name] for speed in speeds[row, kind]) for name in ("latency_ms", "sentences_per_s")
        )
        cells[row] += [f"{bleu:.1f}", f"{latency:.1f}", f"{rate:,.0f}"]
    print(describe_machine(), *(f"| {' | '.join([row, *values])} |" for row, values in cells.items()), sep="\n")


def main(folder: Path) -> None:
    with ThreadPoolExecutor(usable_cores()) as pool:
        first = [pool.submit(train, folder, name, "real") for name in RUNS]
        first[0].result()
        if not (folder / "train.en").exists():
            command = [
                "-m",
                "fastexp.distil",
                str(folder / "autoregressive-real"),
                "--output",
                str(folder / "train.en"),
            ]
            pool.submit(subprocess.run, [sys.executable, *command], check=True, env=ONE_THREAD).result()
        for job in [*first, *(pool.submit(train, folder, name, "distilled") for name in RUNS)]:
            job.result()
    print_table(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
