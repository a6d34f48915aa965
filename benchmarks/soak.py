"""Kill runs of the datasets and the examples at random moments, resume them, and compare each with an unbroken run.

A kill goes to the command, to one of its descendants, or to all. It is aimed at preparing, at training or at a save.
"""

import argparse
import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from itertools import cycle
from pathlib import Path

import psutil

from fastexp.runs.folder import RunFolder, shard_folders
from fastexp.support.signals import is_alive

EXAMPLES = ["--config-dir", "examples/conf"]
SHARDED = ["trainer.shard=true", "trainer.ranks=2"]
SETTINGS = {
    "seld": ["dataset=seld", "trainer.max_steps=40", "model.filters=8", "model.width=32", "dataset.window_s=2"],
    "criteo": ["dataset=criteo", "trainer.max_steps=150", "dataset.shuffle=true", "trainer.workers=1"],
    "translation": ["trainer.max_steps=50", "dataset.limit=600", "model.dropout=0.1", "model.width=32"],
    "clips": ["dataset=clips", "trainer.max_steps=60", "trainer.workers=1"],
    "digits": [*EXAMPLES, "experiment=digits", "trainer.max_steps=50", "trainer.ranks=3"],
    "language_model": [*EXAMPLES, "experiment=language_model", "trainer.max_steps=40", "trainer.workers=2"],
    "sharded_dcn": ["dataset=criteo", "model=dcn", "trainer.max_steps=60", "trainer.average_best=2", *SHARDED],
    "sharded_language_model": [
        *EXAMPLES,
        "experiment=language_model",
        "trainer.max_steps=40",
        "trainer.ema=0.9",
        *SHARDED,
    ],
}
COMMON = ["trainer.threads=1", "trainer.checkpoint_every=3", "trainer.validate_every=20", "trainer.device=cpu"]
PHASES = ("preparing", "training", "saving", "training", "saving")
"""Of one run's kills, in order."""


def start(dataset: str, scratch: Path) -> "subprocess.Popen[bytes]":
    fresh = [
        *SETTINGS[dataset],
        *COMMON,
        f"cache_dir='{scratch}/cache'",
        f"hydra.run.dir='{scratch}/run'",
    ]
    arguments = [f"resume={scratch}/run"] if (scratch / "run/run.yaml").exists() else fresh
    with (scratch / "output").open("ab") as output:
        return subprocess.Popen([sys.executable, "-m", "fastexp.train", *arguments], stdout=output, stderr=output)


def moment(phase: str, scratch: Path, chance: random.Random) -> Callable[[], bool]:
    folder = RunFolder(scratch / "run")
    if phase == "preparing":
        delay_s, seen = chance.uniform(0, 0.3), list[float]()

        def is_preparing() -> bool:
            seen.extend(time.monotonic() for _ in scratch.glob("cache/stores/.*.partial") if not seen)
            return bool(seen) and time.monotonic() > seen[0] + delay_s

        return is_preparing
    stale, step = set(folder.path.glob("checkpoints/.*")), len(folder.read_steps()) + chance.randint(1, 7)

    def is_saving() -> bool:
        is_writing_shards = len(shard_folders(folder.checkpoint_file("last"))) > 1
        return is_writing_shards or bool(set(folder.path.glob("checkpoints/.*")) - stale)

    return lambda: len(folder.read_steps()) >= step and (phase == "training" or is_saving())


def kill(command: "subprocess.Popen[bytes]", is_time: Callable[[], bool], chance: random.Random) -> bool:
    """Whether the run was still going. It fails if any of its processes stays behind."""
    while command.poll() is None and not is_time():
        time.sleep(0.001)
    if command.poll() is not None:
        return False
    family = [psutil.Process(command.pid), *psutil.Process(command.pid).children(recursive=True)]
    for victim in chance.choice([family[:1], [chance.choice(family)], family]):
        with suppress(psutil.NoSuchProcess):
            victim.kill()
    command.wait(120)
    deadline = time.monotonic() + 5
    while alive := [process for process in family if is_alive(process.pid)]:
        assert time.monotonic() < deadline, f"Left behind: {alive}"
        time.sleep(0.05)
    return True


def finish(dataset: str, scratch: Path) -> object:
    assert start(dataset, scratch).wait() == 0, (scratch / "output").read_text()
    folder = RunFolder(scratch / "run")
    result, steps = folder.read_result(), [step | {"time_s": None} for step in folder.read_steps()]
    return result["weights_sha256"], json.dumps(result["metrics"]), steps, folder.validation_file.read_text()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--datasets", nargs="+", choices=list(SETTINGS), default=list(SETTINGS))
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    chance, kills, unbroken, n_wrong = random.Random(arguments.seed), Counter[str](), {}, 0
    for dataset in cycle(arguments.datasets):
        if kills.total() >= arguments.kills:
            break
        with tempfile.TemporaryDirectory() as name:
            scratch = Path(name)
            if dataset not in unbroken:
                unbroken[dataset] = finish(dataset, scratch)
                for made in ("run", "cache"):
                    shutil.rmtree(scratch / made, ignore_errors=True)
            has_store = "--config-dir" not in SETTINGS[dataset]
            for phase in PHASES if has_store else PHASES[1:]:
                is_time = moment(phase, scratch, chance)
                kills[phase] += kill(start(dataset, scratch), is_time, chance)
            is_same = finish(dataset, scratch) == unbroken[dataset]
        n_wrong += not is_same
        print(f"{dataset}: {'the same' if is_same else 'DIFFERENT'}; kills so far {dict(kills)}", flush=True)
    sys.exit(n_wrong > 0)


if __name__ == "__main__":
    main()
