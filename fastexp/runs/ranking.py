"""Which settings trained the best model, whether that is clear, and how soon each got there."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fastexp.runs.reading import Run
from fastexp.support.timing import margin_of_mean

LOSS, ACCURACY = "val/loss", "val/accuracy"


@dataclass(frozen=True)
class Ranking:
    """Finished runs whose `metric` means the same."""

    metric: str
    maximizes: bool
    runs: Sequence[Run]

    def score(self, run: Run) -> float:
        return float(run.result["metrics"][self.metric])

    def merit(self, score: float) -> float:
        """Return the score, signed so that higher is better."""
        return score if self.maximizes else -score

    @cached_property
    def best_first(self) -> list[Run]:
        return sorted(self.runs, key=lambda run: -self.merit(self.score(run)))

    @cached_property
    def entries(self) -> list[list[Run]]:
        """The runs of each setting, which differ only in their seeds, from the best mean."""
        return sorted(by_seeds(self.runs), key=lambda runs: -self.merit(statistics.fmean(map(self.score, runs))))

    @cached_property
    def rivals(self) -> list[list[Run]]:
        """The entries that differ from the best in more than their implementation or machine."""
        best = self.entries[0][0].settings | {"seed": None}
        return [runs for runs in self.entries if runs[0].settings | {"seed": None} != best]

    def is_clearly_behind(self, runs: list[Run]) -> bool | None:
        """Return whether the best entry beats these runs at 95% confidence, or None if too few seeds can tell."""
        best = {run.config["seed"]: self.merit(self.score(run)) for run in self.entries[0]}
        gaps = [best[run.config["seed"]] - self.merit(self.score(run)) for run in runs if run.config["seed"] in best]
        return statistics.fmean(gaps) > margin_of_mean(gaps) if len(gaps) > 1 else None

    @cached_property
    def curves(self) -> dict[Run, tuple[NDArray[np.float64], NDArray[np.float64]]]:
        """For each run, the seconds of training before each validation, and its score."""
        curves = {}
        for run in self.runs:
            elapsed_s = np.append(0, run.curves.time_s.sum(1).cumsum())
            scores = {step: x for step, x in run.validations(self.metric).items() if 0 <= step <= run.n_steps}
            curves[run] = elapsed_s[list(scores)], np.array(list(scores.values()))
        return curves

    @cached_property
    def target(self) -> float | None:
        """The best score that every run reached at some validation."""
        if not all(len(scores) for _, scores in self.curves.values()):
            return None
        return float(min((max(scores, key=self.merit) for _, scores in self.curves.values()), key=self.merit))

    def seconds_to_target(self, run: Run) -> float:
        if self.target is None:
            return math.nan
        reached = (
            s for s, score in zip(*self.curves[run], strict=True) if self.merit(score) >= self.merit(self.target)
        )
        return float(next(reached))


def rank(runs: Sequence[Run]) -> tuple[list[Ranking], list[str]]:
    """Return a ranking for each metric and validation set, and the reasons for any runs that cannot be ranked."""
    groups: dict[str, list[Run]] = defaultdict(list)
    for run in runs:
        if run.finished and "maximizes" in run.result and _has_score(run, run.result.get("monitor", "")):
            groups[_contest(run)].append(run)
    rankings, remarks = [], []
    for group in groups.values():
        metric = group[0].result["monitor"]
        if metric != LOSS or not _differ_in(group, "loss."):
            rankings.append(Ranking(metric, group[0].result["maximizes"], group))
            is_models = any(str(run.config["loss"].get("_target_")).endswith(".LossFromModel") for run in group)
            if metric == LOSS and is_models and _differ_in(group, "model."):
                remarks.append(
                    f"The model computes {LOSS}. The ranking holds only if no swept key changes its formula."
                )
        elif all(_has_score(run, ACCURACY) for run in group):
            rankings.append(Ranking(ACCURACY, True, group))
            remarks.append(f"The runs have different losses, so they are ranked by {ACCURACY} and not by {LOSS}.")
        else:
            remarks.append(f"The runs have different losses, so {LOSS} cannot rank them. Set task.monitor to a metric.")
    return rankings, remarks


def _differ_in(runs: Sequence[Run], prefix: str) -> bool:
    return len({repr([item for item in run.settings.items() if item[0].startswith(prefix)]) for run in runs}) > 1


def _has_score(run: Run, metric: str) -> bool:
    return isinstance(run.result["metrics"].get(metric), int | float)


def _contest(run: Run) -> str:
    """Return a key that is equal for runs that are scored alike, on the same validation set."""
    dataset = [run.config["dataset"].get(key) for key in ("_target_", "path", "store", "val")]
    return repr((run.result["monitor"], run.result.get("signatures"), dataset, run.data.get("splits", {}).get("val")))


def by_seeds(runs: Sequence[Run]) -> list[list[Run]]:
    """Group the runs that differ only in their seeds. Repeats of one seed stay apart, being no new evidence."""
    groups = defaultdict(list)
    for run in runs:
        groups[run.identity_but_for_seed].append(run)
    entries = []
    for group in groups.values():
        is_seeded = len({run.config["seed"] for run in group}) == len(group)
        entries += [group] if is_seeded else [[run] for run in group]
    return entries
