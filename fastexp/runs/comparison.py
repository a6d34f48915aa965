"""Comparing runs: their verdicts, the races that timed them, and what to bear in mind about their costs."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from fastexp.runs.folder import RESULT_FILE
from fastexp.runs.ranking import Ranking, rank
from fastexp.runs.reading import Run, edited_between, find_runs
from fastexp.runs.verdicts import judge, pair_up
from fastexp.support.config_keys import SHARDING, get_key
from fastexp.support.errors import InputError, listing
from fastexp.support.files import read_json, write_json
from fastexp.support.timing import Speedup
from fastexp.verdict import EXIT_CANNOT_TELL, EXIT_DIFFERENT, Judgement, Verdict

# The record of a race between two runs, and what to bear in mind about their times and memory.

FORMAT = 1
MOST_OTHER_LOAD = 0.1
FAR_APART = {50: 1.6, 8: 3}
"""Whole runs of so many steps seldom differ from their race by this factor, unless the race has missed a cost."""
OVERLAP_FLAG = "Jobs overlapped in time, so their own step times may be too long."
NO_RACE_FLAG = "No race was run, so no speed-up is claimed. A sweep on this machine runs one, with compare.race=true."


@dataclass(frozen=True)
class Race:
    """The content of race.json, which lies in the candidate's folder."""

    times: list[list[float]]
    """The baseline's and the candidate's seconds a step, in each round."""
    together: bool
    """Whether both processes of a round were alive, and took turns of a few steps."""
    failure: str | None = None

    @property
    def speedup(self) -> Speedup | None:
        return Speedup.of(self.times, "pairs of processes") if self.times else None

    def write(self, baseline: Run, candidate: Run) -> None:
        write_json(candidate.folder.race_file, {"format": FORMAT, "runs": _ends(baseline, candidate), **asdict(self)})

    @classmethod
    def read(cls, baseline: Run, candidate: Run) -> "Race | None":
        """Return None unless there is a whole record of just these two runs. A repeated sweep then races again."""
        with suppress(OSError, InputError, KeyError, TypeError, ValueError):
            saved = read_json(candidate.folder.race_file)
            times = [[float(first), float(second)] for first, second in saved["times"]]
            is_whole = len(times) != 1 and all(0 < seconds < float("inf") for both in times for seconds in both)
            if is_whole and (saved["format"], saved["runs"]) == (FORMAT, _ends(baseline, candidate)):
                return cls(times, bool(saved["together"]), saved["failure"] and str(saved["failure"]))
        return None


def _ends(*runs: Run) -> list[float | None]:
    """Return when the runs ended, which tells them from any that take their folders later."""
    return [run.result.get("ended") for run in runs]


def reconciled(speedup: Speedup, baseline: Run, candidate: Run) -> Speedup:
    """Return a race's speed-up, with its interval widened if undisturbed whole runs contradict it."""
    runs = baseline, candidate
    factors = [factor for n_steps, factor in FAR_APART.items() if all(run.n_steps >= n_steps for run in runs)]
    if not factors or not all(run.step_s for run in runs) or _other_load(*runs) > MOST_OTHER_LOAD or overlap(*runs):
        return speedup
    ratio = baseline.step_s / candidate.step_s
    if speedup.low / min(factors) < ratio < speedup.high * min(factors):
        return speedup
    return replace(speedup, low=min(speedup.low, ratio), high=max(speedup.high, ratio))


def _other_load(*runs: Run) -> float:
    return max(run.result.get("other_load") or 0 for run in runs)


def timing_flags(baseline: Run, candidate: Run, race: Race | None, runs: Sequence[Run]) -> list[str]:
    """Return the caveats on a comparison's speed-up, times and memory."""
    flags = [f"The runs differ in {key}." for key, value in baseline.machine.items() if candidate.machine[key] != value]
    load = _other_load(baseline, candidate)
    speedup = race.speedup if race else None
    if any(overlap(run, other) for run in (baseline, candidate) for other in runs):
        flags.append(OVERLAP_FLAG)
    elif load > MOST_OTHER_LOAD and not speedup:
        flags.append(f"Other programs took {load:.0%} of the cores during a run, which may have slowed it.")
    if speedup and speedup != reconciled(speedup, baseline, candidate):
        flags.append(
            f"The whole runs gave {baseline.step_s / candidate.step_s:.2f}x, so the interval is widened to that. "
            "A cost or a gain may lie in steps that the race did not take."
        )
    if baseline.is_checked or candidate.is_checked:
        flags.append("The times include checking, so no speed-up is claimed.")
    elif not race or race.failure:
        flags.append(race.failure if race and race.failure else NO_RACE_FLAG)
    elif not race.together:
        flags.append("The two sides could not be alive at once, so the race alternated short whole runs.")
    if names := edited_between(baseline, candidate):
        flags.append(f"The code was edited between the runs: {listing(names)}.")
    if baseline.resumed_from or candidate.resumed_from:
        flags.append("A run was resumed, so its peak memory is that of its last process.")
    if any(run.config["trainer"]["profile_steps"] for run in (baseline, candidate)):
        flags.append("The runs' own times and memory include profiling.")
    if not (baseline.config["trainer"]["isolate"] and candidate.config["trainer"]["isolate"]):
        flags.append("With trainer.isolate=false, a job's peak memory includes that of earlier jobs.")
    return flags


def overlap(a: Run, b: Run) -> bool:
    if a is b or "ended" not in a.result or "ended" not in b.result:
        return False
    return bool(a.result["started"] < b.result["ended"] and b.result["started"] < a.result["ended"])


# The comparison of some runs.

COMPARISON_FILE = "comparison.json"


@dataclass(frozen=True, kw_only=True)
class RunComparison(Judgement):
    baseline: Run
    candidate: Run

    @classmethod
    def of(cls, runs: Sequence[Run], verdict: Verdict, speedup: Speedup | None, flags: list[str]) -> "RunComparison":
        baseline, candidate = runs
        footprints = baseline.footprint, candidate.footprint
        if any(SHARDING in run.impls for run in runs):
            footprints = baseline.footprint_by_rank, candidate.footprint_by_rank
        return cls(verdict, speedup, footprints, flags, baseline=baseline, candidate=candidate)


@dataclass(frozen=True)
class Report:
    runs: list[Run]
    """Without the settling jobs, which are evidence and no entries."""
    pairs: list[RunComparison]
    problems: Sequence[str] = ()
    """What keeps the report from being whole, such as a folder that cannot be read and that no run stands in for."""

    @property
    def exit_status(self) -> int:
        statuses = {pair.exit_status for pair in self.pairs}
        if statuses - {0}:
            return EXIT_DIFFERENT if EXIT_DIFFERENT in statuses else EXIT_CANNOT_TELL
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

    def label(self, pair: RunComparison) -> str:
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
        pairs.append(RunComparison.of(pair, verdict, speedup, flags))
    return Report(runs, pairs, [*problems, *_unvaried(runs, pairs)])


def timing_group(baseline: Run, candidate: Run) -> str:
    """Return a key that is equal for comparisons that differ only in their seeds, and so share one race."""
    return baseline.identity_but_for_seed + candidate.identity_but_for_seed


def _unvaried(runs: list[Run], pairs: list[RunComparison]) -> list[str]:
    """Return a problem for each of a sweep's jobs that `compare.over` should have had judged, but did not."""
    varied = {pair.baseline for pair in pairs if _differ_in_over(pair)}
    judged = varied | {pair.candidate for pair in pairs if pair.baseline in varied}
    left = [run for run in runs if run.is_planned and run.config["compare"]["over"] and run not in judged]
    if not left:
        return []
    over, names = left[0].config["compare"]["over"], listing([run.folder.path.name for run in left])
    return [f"compare.over={over} has judged nothing for job(s) {names}: no other job differs in that key alone."]


def _differ_in_over(pair: RunComparison) -> bool:
    over = pair.candidate.config["compare"]["over"]
    return bool(over) and get_key(pair.baseline.config, over) != get_key(pair.candidate.config, over)


def _relative(run: Run, folder: Path) -> str:
    try:
        return Path(os.path.relpath(run.folder.path, folder.resolve())).as_posix()
    except ValueError:  # Another drive, on Windows.
        return run.folder.path.as_posix()
