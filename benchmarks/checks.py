"""What checking costs: `check_pair` on an example, a large input and a model, and `impl=checked` in training."""

import re
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F

from benchmarks.harness import SHARED_DATA, in_fresh_process, interleaved_times, run_command
from benchmarks.scorecard import Scorecard, main
from fastexp.support.memory import MIB, own_peak_rss_mb

README = Path(__file__).parents[1] / "README.md"
DATA = {"translation": "translation/multi30k", "criteo": "criteo/kaggle_train_10k.tsv"}
ROUNDS, STEPS = 2, 100


def readme_seconds() -> float:
    example = re.findall(r"```python\n(.*?)```", README.read_text(encoding="utf-8"), re.DOTALL)[0]
    start = time.perf_counter()
    exec(example, {"print": bool})
    return time.perf_counter() - start


def added_mb() -> float:
    from fastexp import check_pair

    inputs = torch.randn(100 * MIB // 4096, 1024)
    before = own_peak_rss_mb()
    assert check_pair(lambda x: x * x.sigmoid(), F.silu, inputs)
    return own_peak_rss_mb() - before


def pretrained() -> tuple[float, float]:
    """The time and the peak memory of checking eager attention against SDPA, over those of one pass."""
    from transformers import AutoModelForCausalLM, GPT2LMHeadModel  # noqa: F401  # So that the libraries are loaded.

    from fastexp import Call, check_pair

    load = partial(AutoModelForCausalLM.from_pretrained, "distilbert/distilgpt2")
    libraries, eager, ids = own_peak_rss_mb(), load(attn_implementation="eager"), torch.randint(50_000, (2, 64))

    def one_pass() -> None:
        eager(input_ids=ids, labels=ids).loss.backward()
        eager.zero_grad()

    times, pass_mb = interleaved_times({"pass": one_pass}, 5)["pass"], own_peak_rss_mb() - libraries
    sdpa, start = load(attn_implementation="sdpa"), time.perf_counter()
    assert check_pair(eager, sdpa, Call(input_ids=ids, labels=ids), time_s=0)
    return (time.perf_counter() - start) / statistics.median(times), (own_peak_rss_mb() - libraries) / pass_mb


def step_seconds(dataset: str, impl: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        overrides = f"dataset={dataset}", f"impl={impl}", f"trainer.max_steps={STEPS}"
        times = run_command("train", Path(folder), *overrides, dataset__path=SHARED_DATA / DATA[dataset])["time_s"]
    return float(sum(times.get(phase, 0) for phase in ("data", "forward", "backward", "optimizer", "check")) / STEPS)


def run(card: Scorecard) -> None:
    seconds = sorted(in_fresh_process(readme_seconds) for _ in range(3))[1]
    card.figure("`check_pair` on the README's example, timing included", seconds, " s", at_most=3)
    card.figure("What `check_pair` adds for an input of 100 MiB", in_fresh_process(added_mb), " MiB", at_most=1430)
    n_passes, memory = in_fresh_process(pretrained)
    card.figure("`check_pair` on distilgpt2, time", n_passes, " passes", at_most=30)
    card.figure("`check_pair` on distilgpt2, peak memory", memory, " times a pass's", at_most=3)
    for dataset in DATA:
        rounds = [[step_seconds(dataset, impl) for impl in ("checked", "optimized")] for _ in range(ROUNDS)]
        checked, plain = zip(*rounds, strict=True)
        card.costs(f"A checked step, {dataset}", checked, "an optimized step", plain)


if __name__ == "__main__":
    main(run)
