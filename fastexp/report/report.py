"""The comparison of some runs."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

from fastexp.report.pairing import pair_up
from fastexp.report.runs import Run, find_runs
from fastexp.report.speedup import Speedup, estimate_speedup, order_flags, timing_flags
from fastexp.report.verdicts import Verdict, judge
from fastexp.run_folder import RESULT_FILE
from fastexp.support.files import write_json

FORMAT = 1
COMPARISON_FILE = "comparison.json"


@dataclass(frozen=True)
class Pair:
    baseline: Run
    candidate: Run
    verdict: Verdict
    speedup: Speedup | None
    flags: list[str]


@dataclass(frozen=True)
class Report:
    runs: list[Run]
    """Without the settling jobs, which are evidence and no entries."""
    pairs: list[Pair]

    @property
    def passed(self) -> bool:
        return all(run.finished for run in self.runs) and all(pair.verdict.passed for pair in self.pairs)

    @cached_property
    def names(self) -> dict[Run, str]:
        """Each run's folder, and those of its overrides that not all runs have."""
        parent = os.path.commonpath([run.folder.path.parent for run in self.runs])
        shared = set.intersection(*(set(run.result["overrides"]) for run in self.runs))
        own = {run: [word for word in run.result["overrides"] if word not in shared] for run in self.runs}
        return {run: " ".join([run.folder.path.relative_to(parent).as_posix(), *own[run]]) for run in self.runs}

    def write(self, folder: Path) -> None:
        pairs = [
            {
                "baseline": _relative(pair.baseline, folder),
                "candidate": _relative(pair.candidate, folder),
                "verdict": pair.verdict.name,
                "reason": pair.verdict.reason,
                "component": pair.verdict.component,
                "step": pair.verdict.step,
                "speedup": pair.speedup and asdict(pair.speedup),
                "flags": pair.flags,
            }
            for pair in self.pairs
        ]
        write_json(folder / COMPARISON_FILE, {"format": FORMAT, "pairs": pairs})


def compare_folders(folders: Sequence[Path], *, needs_checks: bool = False) -> Report:
    """Compare the runs in any run folders and sweep folders. For `needs_checks`, see `judge`."""
    known = find_runs(folders)
    runs = [run for run in known if not run.is_settling_job] or known
    both_named = len(runs) == 2 and all((folder / RESULT_FILE).exists() for folder in folders)
    verdicts = {pair: judge(*pair, known, needs_checks=needs_checks) for pair in pair_up(runs, both_named=both_named)}
    timed = [pair for pair, verdict in verdicts.items() if verdict.is_comparable]

    pairs = []
    for pair, verdict in verdicts.items():
        if pair in timed:
            by_seed = {other[1].config["seed"]: other for other in [*timed, pair] if _same_but_for_seed(pair, other)}
            seeded = [*by_seed.values()]
            pairs.append(
                Pair(*pair, verdict, estimate_speedup(seeded), timing_flags(*pair, known) + order_flags(seeded))
            )
        else:
            pairs.append(Pair(*pair, verdict, None, []))
    return Report(runs, pairs)


def _same_but_for_seed(pair: tuple[Run, Run], other: tuple[Run, Run]) -> bool:
    return all(a.identity_but_for_seed == b.identity_but_for_seed for a, b in zip(pair, other, strict=True))


def _relative(run: Run, folder: Path) -> str:
    try:
        return Path(os.path.relpath(run.folder.path, folder.resolve())).as_posix()
    except ValueError:  # Another drive, on Windows.
        return run.folder.path.as_posix()
