"""A tiny store and run of each dataset, and a sweep, as this release writes them.

    python tests/released/make.py tests/released/NAME.tar.xz

Add an archive whenever a format changes, and never replace one.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import soundfile

from fastexp.config.options import CONF_DIR
from fastexp.engine import checkpoints

RUNS = {
    "translation": (
        "dataset.limit=12 dataset.vocab_size=60 dataset.max_length=100 sampler.max_tokens=300 model.width=8 "
        "model.ffn_width=8 model.n_heads=1 model.encoder_layers=1 model.decoder_layers=1"
    ),
    "criteo": "dataset.limit=40 sampler.batch_size=8 model.embedding_dim=2 model.bottom=[] model.top=[]",
    "table": (
        "dataset.path=input.csv dataset.label=y dataset.dense=[x] dataset.categorical=[a,b] sampler.batch_size=8 "
        "model.embedding_dim=2 model.bottom=[] model.top=[]"
    ),
    "seld": (
        "features=mel_iv dataset.features.variant=baseline dataset.path=scenes dataset.dtype=float16 "
        "dataset.compression=lz4 dataset.window_s=1 sampler.batch_size=2 "
        "model.filters=2 model.width=8 model.gru_layers=1 model.attention_layers=0 dataset.n_classes=2"
    ),
    "clips": (
        "dataset.limit=8 dataset.n_mels=4 sampler.n_labels=2 sampler.n_instances=2 "
        "model.widths=[4] model.embedding_dim=3"
    ),
}
INPUTS = {"translation": "input.txt", "criteo": "input.tsv", "seld": "input.wav", "clips": "input.wav"}
INPUTS["table"] = "input.csv"


def fastexp(command, *arguments):
    subprocess.run([sys.executable, "-m", f"fastexp.{command}", *arguments], check=True)


def write_inputs():
    Path("input.txt").write_text("baki duzo.\n\nmura nezi, daku.\n")
    day = min(Path("cache/demo").glob("criteo-*/*"))
    Path("input.tsv").write_text("".join(day.read_text().splitlines(keepends=True)[:5]))
    shutil.move("scenes/val/0.wav", "input.wav")


def write_scenes():
    generator = np.random.default_rng(0)
    for name in ("train/1", "train/2", "val/0"):
        Path("scenes", name).parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(f"scenes/{name}.wav", generator.normal(0, 0.02, (7200, 4)), 24_000, "PCM_U8")
        Path(f"scenes/{name}.csv").write_text("0,0,0,30,10\n1,1,0,-90,0\n2,1,0,-80,0\n")


def make():
    write_scenes()
    rows = (f"{k % 2},{k % 7 - 3}00,{['True', 'true', 'False'][k % 3]},{k % 5}{'.0' * (k > 29)}\n" for k in range(60))
    Path("input.csv").write_text("".join(["y,x,a,b\n", *rows]))
    common = ["cache_dir=cache", "trainer.max_steps=2", "trainer.threads=1", "trainer.device=cpu"]
    for dataset, settings in RUNS.items():
        group = "criteo" if dataset == "table" else dataset
        fastexp("train", f"dataset={group}", *settings.split(), *common, f"hydra.run.dir={dataset}/run")
        shutil.move(json.loads(Path(dataset, "run/result.json").read_text())["data"]["store"], f"{dataset}/store")
    sweep = ["-m", "optimizer.impl=reference,optimized", "hydra.sweep.dir=sweep"]
    fastexp("train", "dataset=criteo", *RUNS["criteo"].split(), *common, *sweep)
    write_inputs()
    for dataset, source in INPUTS.items():
        options = ["task.threshold=0.05"] if dataset == "seld" else []
        fastexp("predict", f"{dataset}/run", source, *options, "--output", f"{dataset}/predicted.csv")
    shutil.rmtree("cache")
    shutil.rmtree("scenes")
    for file in [*Path("sweep").glob("report.*"), Path("sweep/runs.csv")]:
        file.unlink()
    for file in (file for ending in ("yaml", "json", "log") for file in Path().rglob(f"*.{ending}")):
        file.write_text(file.read_text().replace(str(Path.cwd()), "/release").replace(str(CONF_DIR), "/conf"))
    assert not any(str(Path.cwd()) in repr(checkpoints.load(file)["config"]) for file in Path().rglob("*.pt"))


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__":
    with tarfile.open(Path(sys.argv[1]).absolute(), "x:xz") as archive, TemporaryDirectory() as scratch:
        os.chdir(scratch)
        make()
        for path in sorted(Path().iterdir()):
            archive.add(path, filter=anonymous)
