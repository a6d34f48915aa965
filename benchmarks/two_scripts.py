"""How often `fastexp.ab` gives a wrong verdict on a change to a training script, or names the wrong stage."""

import argparse
import os
import shlex
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from fastexp.ab.checking import Check
from fastexp.ab.processes import Script, workspace
from fastexp.ab.sources import StepSource
from fastexp.support.machine import usable_cores
from fastexp.verdict import Verdict

SCRIPTS = Path(__file__).parent / "scripts"


class Case(NamedTuple):
    script: str
    change: str
    stage: str | None = None
    """Where a wrong change must be found. None for a right one."""
    both: str = ""
    """The changes that A has too."""
    n_steps: int = 30

    def command(self, seed: int, changes: str) -> str:
        launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2"] if "ranks" in changes else []
        return shlex.join([sys.executable, *launcher, str(SCRIPTS / f"{self.script}.py"), str(seed), *changes.split()])

    def run(self, seed: int, logs: Path) -> Verdict:
        a, b = self.command(seed, self.both), self.command(seed, f"{self.both} {self.change}")
        with workspace(logs, 600) as space:
            return Check(
                StepSource(Script("A", a, logs), space), StepSource(Script("B", b, logs), space), self.n_steps
            ).run()


TUNING = [
    Case("language", "sdpa fused", n_steps=200),
    Case("language", "compile"),
    Case("language", "compiled_loss compiled_update"),
    Case("language", "accumulate log_probabilities scaler"),
    Case("language", "checkpoint renamed split two_optimizers"),
    Case("language", "ranks"),
    Case("language", "bfloat16"),
    Case("images", "channels_last workers", n_steps=200),
    Case("images", "channels_last", both="large", n_steps=30),
    Case("images", "by_hand"),
    Case("language", "order", "data"),
    Case("language", "shifted", "data"),
    Case("language", "mask", "forward"),
    Case("language", "scale", "forward", both="bfloat16"),
    Case("language", "tanh", "forward"),
    Case("language", "dropout", "forward"),
    Case("language", "accumulate undivided", "loss"),
    Case("language", "accumulate mean_of_means", "loss"),
    Case("images", "smoothing", "loss"),
    Case("language", "not_zeroed", "gradient", both="two_optimizers"),
    Case("language", "ranks unsynchronised", "gradient"),
    Case("language", "unclipped", "clipping"),
    Case("language", "still_scaled", "clipping", both="scaler"),
    Case("language", "unclipped_later", "clipping", n_steps=130),
    Case("language", "scheduler_twice", "update"),
    Case("language", "beta2", "settings"),
    Case("language", "no_decay", "update"),
    Case("language", "no_decay", "update", both="warming"),
    Case("images", "by_hand faster", "update"),
    Case("language", "dropout_on", "evaluation", both="dropout"),
    Case("images", "momentum", "evaluation"),
    Case("forecasts", "unfolded"),
    Case("forecasts", "silu_by_hand"),
    Case("forecasts", "reentrant"),
    Case("forecasts", "fused_norm"),
    Case("forecasts", "unrolled"),
    Case("forecasts", "clip_by_hand"),
    Case("forecasts", "foreach zeros"),
    Case("forecasts", "reversed_rows"),
    Case("forecasts", "huber_by_hand"),
    Case("forecasts", "lerp inference_mode"),
    Case("forecasts", "half_inputs", "data"),
    Case("forecasts", "peeking", "forward"),
    Case("forecasts", "epsilon", "forward"),
    Case("forecasts", "squared", "loss"),
    Case("forecasts", "detached_norm", "gradient"),
    Case("forecasts", "unrolled truncated", "gradient"),
    Case("forecasts", "clip_each", "clipping"),
    Case("forecasts", "forgotten", "update"),
    Case("forecasts", "centered", "update"),
    Case("forecasts", "schedule_early", "update"),
    Case("forecasts", "average_rate", "update"),
    Case("forecasts", "other_scale", "evaluation"),
    Case("rankings", "dense"),
    Case("rankings", "in_place renumbered"),
    Case("rankings", "bag"),
    Case("rankings", "distances"),
    Case("rankings", "broadcast"),
    Case("rankings", "fused"),
    Case("rankings", "workers"),
    Case("rankings", "logsumexp"),
    Case("rankings", "autograd"),
    Case("rankings", "other_order"),
    Case("rankings", "small_start", "initialisation"),
    Case("rankings", "drop_last", "data"),
    Case("rankings", "bag padding_counted", "forward"),
    Case("rankings", "temperature", "forward"),
    Case("rankings", "fixed_divisor", "loss"),
    Case("rankings", "detached_tower", "gradient"),
    Case("rankings", "accumulator", "update"),
    Case("rankings", "nesterov", "update"),
    Case("rankings", "momentum_reset", "update"),
    Case("keywords", "matmul", n_steps=200),
    Case("keywords", "in_place"),
    Case("keywords", "norm_by_hand"),
    Case("keywords", "sdpa"),
    Case("keywords", "loss_by_hand fused"),
    Case("keywords", "schedule_by_hand"),
    Case("keywords", "autocast"),
    Case("keywords", "checkpoint", both="groups"),
    Case("keywords", "fused", both="half"),
    Case("keywords", "sdpa matmul", both="half"),
    Case("keywords", "norm_by_hand loss_by_hand", both="half"),
    Case("keywords", "accumulate", both="half groups"),
    Case("keywords", "compile", both="dropout"),
    Case("keywords", "frames_first", both="dropout"),
    Case("keywords", "accumulate checkpoint", both="dropout groups"),
    Case("keywords", "ranks", both="groups"),
    Case("keywords", "ranks", both="dropout groups"),
    Case("keywords", "sharded", both="ranks"),
    Case("keywords", "no_sync", both="ranks accumulate"),
    Case("keywords", "sdpa in_place", both="ranks half dropout"),
    Case("keywords", "louder", "data"),
    Case("keywords", "norm_epsilon", "forward"),
    Case("keywords", "leaky matmul", "forward"),
    Case("keywords", "shortcut", "forward", both="half"),
    Case("keywords", "dropout_rate frames_first", "forward", both="dropout"),
    Case("keywords", "z_loss", "loss", both="half"),
    Case("keywords", "loss_by_hand guarded_mean", "loss", both="ranks"),
    Case("keywords", "query_gradient accumulate", "gradient", both="dropout groups"),
    Case("keywords", "threshold sharded", "clipping", both="ranks"),
    Case("keywords", "rate fused", "update", both="half"),
    Case("keywords", "norm_momentum", "evaluation"),
    Case("keywords", "same_rows", "data", both="ranks"),
    Case("keywords", "norm_by_hand unbiased", "forward", both="half"),
    Case("keywords", "sdpa unmasked", "forward", both="dropout"),
    Case("keywords", "accumulate", "forward"),
    Case("keywords", "left_in_eval", "forward"),
    Case("keywords", "no_sync never_synced", "gradient", both="ranks accumulate"),
    Case("keywords", "decayed_norms", "update", both="half"),
    Case("keywords", "schedule_by_epoch", "update"),
    Case("keywords", "checkpoint", "evaluation"),
]
HELD_OUT = [
    Case("segments", "channels_last", n_steps=200),
    Case("segments", "mean repeat"),
    Case("segments", "linear in_place"),
    Case("segments", "einsum soft_targets"),
    Case("segments", "foreach zeros inference_mode"),
    Case("segments", "autocast"),
    Case("segments", "compile"),
    Case("segments", "accumulate", both="groups"),
    Case("segments", "channels_last", both="half"),
    Case("segments", "mean repeat linear", both="half"),
    Case("segments", "foreach einsum", both="half"),
    Case("segments", "accumulate", both="half groups dropout"),
    Case("segments", "channels_last", both="dropout"),
    Case("segments", "compile linear", both="dropout"),
    Case("segments", "accumulate", both="dropout whole_maps groups"),
    Case("segments", "ranks", both="groups"),
    Case("segments", "ranks reduce_by_hand", both="groups dropout"),
    Case("segments", "bucket_view zeros", both="ranks"),
    Case("segments", "channels_last", both="ranks dropout"),
    Case("segments", "repeat soft_targets", both="ranks half"),
    # Wrong by 0.1% or less
    Case("segments", "brighter", "data", both="half"),
    Case("segments", "skip_scale channels_last", "forward"),
    Case("segments", "dropout_rate accumulate", "forward", both="dropout groups"),
    Case("segments", "smooth einsum", "loss", both="half"),
    Case("segments", "dice_weight", "loss", both="ranks"),
    Case("segments", "skip_gradient channels_last", "gradient", both="dropout"),
    Case("segments", "clip", "clipping", both="ranks half"),
    Case("segments", "decay foreach", "update"),
    Case("segments", "power", "update", both="half"),
    Case("segments", "average_rate", "update"),
    Case("segments", "momentum", "evaluation", both="dropout"),
    # Wrong by more
    Case("segments", "flipped_labels", "data"),
    Case("segments", "reflect", "forward", both="half"),
    Case("segments", "whole_maps", "forward", both="dropout"),
    Case("segments", "batch_dice", "loss"),
    Case("segments", "cut_skip", "gradient", both="half"),
    Case("segments", "zero_seldom", "gradient"),
    Case("segments", "reduce_by_hand summed", "gradient", both="ranks groups"),
    Case("segments", "no_nesterov", "update"),
    Case("segments", "dropout_on", "evaluation", both="dropout"),
]
SETS = {"tuning": TUNING, "held_out": HELD_OUT}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--only", default="", help="the cases whose changes contain this")
    arguments, counts = parser.parse_args(), Counter[str]()
    n_cores = usable_cores()
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # The cases run side by side.

    def judge(name: str, seed: int, case: Case) -> None:
        with tempfile.TemporaryDirectory() as logs:
            verdict = case.run(seed, Path(logs))
        outcome = f"{'wrong' if case.stage else 'right'} and {'passed' if verdict.passed else verdict.name}"
        outcome += " at another stage" if case.stage and verdict.component not in (case.stage, None) else ""
        counts[f"{name}: {outcome}"] += 1
        print(f"{outcome}: {case.script} {seed} {case.change}. {verdict.reason}", flush=True)

    jobs = [(name, seed, case) for name in arguments.sets for seed in arguments.seeds for case in SETS[name]]
    with ThreadPoolExecutor(n_cores) as pool:
        list(pool.map(lambda job: judge(*job), [job for job in jobs if arguments.only in job[2].change]))
    print(*(f"{n:4} {outcome}" for outcome, n in sorted(counts.items())), sep="\n")
    sys.exit(not all("right and passed" in outcome or "wrong and different" in outcome for outcome in counts))


if __name__ == "__main__":
    main()
