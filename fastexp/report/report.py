"""The comparison of some runs."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Literal

from fastexp.report.finding import find_runs
from fastexp.report.pairing import pair_up
from fastexp.report.runs import Run
from fastexp.report.speedup import Speedup, estimate_speedup, order_flags, timing_flags
from fastexp.report.verdicts import Verdict, judge
from fastexp.run_folder import RESULT_FILE
from fastexp.support.files import write_json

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
    """Of folders that cannot be read, and that no run stands in for."""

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
        """Each run's folder, and those of its overrides that not all runs have."""
        parent = os.path.commonpath([run.folder.path.parent for run in self.runs])
        shared = set.intersection(*(set(run.result["overrides"]) for run in self.runs if run.is_readable))
        own = {run: [word for word in run.result["overrides"] if word not in shared] for run in self.runs}
        return {run: " ".join([run.folder.path.relative_to(parent).as_posix(), *own[run]]) for run in self.runs}

    def write(self, folder: Path) -> None:
        pairs = [
            {
                "baseline": _relative(pair.baseline, folder),
                "candidate": _relative(pair.candidate, folder),
                "verdict": pair.verdict.name,
                "in_distribution": pair.verdict.in_distribution,
                "reason": pair.verdict.reason,
                "component": pair.verdict.component,
                "step": pair.verdict.step,
                "resolution": pair.verdict.resolution,
                "budgets": list(map(asdict, pair.budgets)),
                "speedup": pair.speedup and asdict(pair.speedup),
                "flags": pair.flags,
            }
            for pair in self.pairs
        ]
        write_json(folder / COMPARISON_FILE, {"format": FORMAT, "pairs": pairs})


def compare_folders(folders: Sequence[Path], *, needs_checks: bool = False) -> Report:
    """Compare the runs in any run folders and sweep folders. For `needs_checks`, see `judge`."""
    known, problems = find_runs(folders)
    runs = [run for run in known if not run.is_settling_job] or known
    problems += [run.result["error"] or "" for run in known if run.is_settling_job and not run.is_readable]
    both_named = len(runs) == 2 and all((folder / RESULT_FILE).exists() for folder in folders)
    verdicts = {pair: judge(*pair, known, needs_checks=needs_checks) for pair in pair_up(runs, both_named=both_named)}
    by_seed: dict[str, dict[int, tuple[Run, Run]]] = defaultdict(dict)
    for pair, verdict in verdicts.items():
        if verdict.is_comparable:
            by_seed[_identity_but_for_seed(pair)][pair[1].config["seed"]] = pair

    pairs, estimate = [], cache(estimate_speedup)
    for pair, verdict in verdicts.items():
        if verdict.is_comparable:
            seeded = tuple((by_seed[_identity_but_for_seed(pair)] | {pair[1].config["seed"]: pair}).values())
            pairs.append(Pair(*pair, verdict, estimate(seeded), timing_flags(*pair, known) + order_flags(seeded)))
        else:
            pairs.append(Pair(*pair, verdict, None, []))
    return Report(runs, pairs, problems)


def _identity_but_for_seed(pair: tuple[Run, Run]) -> str:
    return "".join(run.identity_but_for_seed for run in pair)


def _relative(run: Run, folder: Path) -> str:
    try:
        return Path(os.path.relpath(run.folder.path, folder.resolve())).as_posix()
    except ValueError:  # Another drive, on Windows.
        return run.folder.path.as_posix()
