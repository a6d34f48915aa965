"""The comparison of some runs."""

import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from fastexp.report.finding import find_runs
from fastexp.report.pairing import pair_up
from fastexp.report.ranking import Ranking, rank
from fastexp.report.runs import Run
from fastexp.report.speedup import Race, reconciled, timing_flags
from fastexp.report.verdicts import Verdict, judge
from fastexp.run_folder import RESULT_FILE
from fastexp.support.config_keys import get_key
from fastexp.support.errors import listing
from fastexp.support.timing import Speedup

FORMAT = 1
COMPARISON_FILE = "comparison.json"
EXIT_DIFFERENT, EXIT_CANNOT_TELL = 1, 3


@dataclass(frozen=True)
class Budget:
    name: Literal["min_speedup", "max_memory"]
    limit: float
    measured: float | None
    is_met: bool | None
    """None if the measurement cannot tell."""

    def __str__(self) -> str:
        outcome = {True: "is met", False: "is missed", None: "cannot be decided"}[self.is_met]
        figure = "it was not measured" if self.measured is None else f"the ratio is {self.measured:.2f}"
        return f"--{self.name.replace('_', '-')} {self.limit:g} {outcome}: {figure}."


@dataclass(frozen=True)
class Pair:
    baseline: Run
    candidate: Run
    verdict: Verdict
    speedup: Speedup | None
    flags: list[str]
    budgets: Sequence[Budget] = ()


@dataclass(frozen=True)
class Report:
    runs: list[Run]
    """Without the settling jobs, which are evidence and no entries."""
    pairs: list[Pair]
    problems: Sequence[str] = ()
    """What keeps the report from being whole, such as a folder that cannot be read and that no run stands in for."""

    @property
    def exit_status(self) -> int:
        budgets = [budget.is_met for pair in self.pairs for budget in pair.budgets]
        if False in budgets or any(pair.verdict.name == "different" for pair in self.pairs):
            return EXIT_DIFFERENT
        if None in budgets or not all(pair.verdict.passed for pair in self.pairs):
            return EXIT_CANNOT_TELL
        return 0 if not self.problems and all(run.finished for run in self.runs) else 1

    @cached_property
    def names(self) -> dict[Run, str]:
        return {run: " ".join(words) for run, words in self._words.items()}

    @cached_property
    def _words(self) -> dict[Run, list[str]]:
        """Each run's folder, and those of its overrides that not all runs have."""
        parent = os.path.commonpath([run.folder.path.parent for run in self.runs])
        shared = set.intersection(*(set(run.result["overrides"]) for run in self.runs if run.is_readable))
        own = {run: [word.lstrip("+") for word in run.result["overrides"] if word not in shared] for run in self.runs}
        return {run: [run.folder.path.relative_to(parent).as_posix(), *own[run]] for run in self.runs}

    def label(self, pair: Pair) -> str:
        """Return a short name for a comparison, such as "seed=1 impl=optimized vs reference"."""
        (first, *before), (second, *after) = (self._words[run] for run in (pair.baseline, pair.candidate))
        shared = [word for word in after if word in before]
        ours, theirs = ([word for word in words if word not in shared] for words in (after, before))
        if len(ours) == len(theirs) == 1 and ours[0].partition("=")[0] == theirs[0].partition("=")[0]:
            theirs = [theirs[0].partition("=")[2] or theirs[0]]
        return " ".join([*shared, *(ours or [second]), "vs", *(theirs or [first])])

    @cached_property
    def rankings(self) -> tuple[list[Ranking], list[str]]:
        return rank(self.runs)

    def as_json(self, folder: Path, share: Callable[[str], str]) -> dict[str, Any]:
        """Return the content of comparison.json in that folder. `share` makes a text fit to be passed on."""
        pairs = [
            {
                "baseline": _relative(pair.baseline, folder),
                "candidate": _relative(pair.candidate, folder),
                "verdict": pair.verdict.name,
                "in_distribution": pair.verdict.in_distribution,
                "reason": share(pair.verdict.reason),
                "component": pair.verdict.component,
                "step": pair.verdict.step,
                "resolution": pair.verdict.resolution,
                "budgets": list(map(asdict, pair.budgets)),
                "speedup": pair.speedup and asdict(pair.speedup),
                "flags": list(map(share, pair.flags)),
            }
            for pair in self.pairs
        ]
        ranking = [_relative(run, folder) for ranking in self.rankings[0] for run in ranking.best_first]
        return {"format": FORMAT, "pairs": pairs, "ranking": ranking}


def compare_folders(folders: Sequence[Path]) -> Report:
    """Compare the runs in any run folders and sweep folders."""
    known, problems = find_runs(folders)
    runs = [run for run in known if not run.is_settling_job] or known
    problems += [run.result["error"] or "" for run in known if run.is_settling_job and not run.is_readable]
    both_named = len(runs) == 2 and all((folder / RESULT_FILE).exists() for folder in folders)
    verdicts = {pair: judge(*pair, known) for pair in pair_up(runs, both_named=both_named)}
    races: dict[str, Race] = {}
    for pair in verdicts:
        race = Race.read(*pair)
        if race and (race.times or timing_group(*pair) not in races):
            races[timing_group(*pair)] = race

    pairs = []
    for pair, verdict in verdicts.items():
        race = races.get(timing_group(*pair)) if verdict.is_comparable else None
        flags = timing_flags(*pair, race, known) if verdict.is_comparable else []
        speedup = reconciled(race.speedup, *pair) if race and race.speedup else None
        pairs.append(Pair(*pair, verdict, speedup, flags))
    return Report(runs, pairs, [*problems, *_unvaried(runs, pairs)])


def timing_group(baseline: Run, candidate: Run) -> str:
    """Return a key that is equal for comparisons that differ only in their seeds, and so share one race."""
    return baseline.identity_but_for_seed + candidate.identity_but_for_seed


def _unvaried(runs: list[Run], pairs: list[Pair]) -> list[str]:
    """Return a problem for each of a sweep's jobs that `compare.over` should have had judged, but did not."""
    varied = {pair.baseline for pair in pairs if _differ_in_over(pair)}
    judged = varied | {pair.candidate for pair in pairs if pair.baseline in varied}
    left = [run for run in runs if run.is_planned and run.config["compare"].get("over") and run not in judged]
    if not left:
        return []
    over, names = left[0].config["compare"]["over"], listing([run.folder.path.name for run in left])
    return [f"compare.over={over} has judged nothing for job(s) {names}: no other job differs in that key alone."]


def _differ_in_over(pair: Pair) -> bool:
    over = pair.candidate.config["compare"].get("over")
    return bool(over) and get_key(pair.baseline.config, over) != get_key(pair.candidate.config, over)


def _relative(run: Run, folder: Path) -> str:
    try:
        return Path(os.path.relpath(run.folder.path, folder.resolve())).as_posix()
    except ValueError:  # Another drive, on Windows.
        return run.folder.path.as_posix()
