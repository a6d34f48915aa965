"""Every built-in pair through 10,000 checked steps of a tiny model, and default losses through 2,000 in bfloat16."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

TINY = {
    "translation": "model.width=16 model.ffn_width=8 model.n_heads=1 model.encoder_layers=1 model.decoder_layers=1 "
    "dataset.vocab_size=120 sampler.max_tokens=120",
    "criteo": "model.embedding_dim=4 model.bottom=[8] model.top=[8] sampler.batch_size=16 dataset.id_modulus=50",
    "clips": "model.widths=[8] model.embedding_dim=8 dataset.crop_s=0.3 sampler.n_labels=4 sampler.n_instances=4",
    "seld": "model.filters=2 model.width=8 model.gru_layers=1 model.attention_layers=0 dataset.window_s=0.3 "
    "dataset.hop_s=0.1 sampler.batch_size=2 dataset.demo_scenes=6",
}
RESNET = "dataset=seld model=resnet model.filters=1 model.width=4 dataset.window_s=0.2 dataset.hop_s=0.1 "
RESNET += "sampler.batch_size=2 dataset.demo_scenes=6"
RUNS = [
    *((dataset, "impl=checked", 10_000) for dataset in TINY),
    ("resnet", "model.impl=checked", 2000),
    *(("criteo", f"optimizer={name} optimizer.impl=checked", 10_000) for name in ("sgd", "rowwise_adagrad")),
    *(("translation", f"loss={name} loss.impl=checked", 10_000) for name in ("oaxe", "ctc")),
    *((dataset, "loss.impl=checked trainer.precision=bfloat16", 2000) for dataset in ("translation", "clips", "seld")),
]


def run(dataset: str, checked: str, n_steps: int) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        limits = [f"trainer.max_steps={n_steps}", f"trainer.validate_every={n_steps}", "trainer.threads=1"]
        own = RESNET if dataset == "resnet" else f"dataset={dataset} {TINY[dataset]}"
        words = [*own.split(), *checked.split(), *limits, f"hydra.run.dir='{folder}'"]
        subprocess.run([sys.executable, "-m", "fastexp.train", *words], capture_output=True, check=False)
        result = json.loads(Path(folder, "result.json").read_text())
    pairs = (result["checks"] or {"pairs": {}})["pairs"]
    counts = "; ".join("{}: {checks:,} checks, {ties} ties".format(part, **pair) for part, pair in pairs.items())
    print(f"{dataset}, {checked}: {result['error'] or 'no alarm'} ({counts})", flush=True)
    return bool(result["status"] == "finished")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--datasets", nargs="+", choices=[*TINY, "resnet"], default=[*TINY, "resnet"])
    chosen = parser.parse_args().datasets
    passed = [run(*settings) for settings in RUNS if settings[0] in chosen]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
