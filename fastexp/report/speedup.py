"""The record of a race between two runs, and what to bear in mind about their times and memory."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace

from fastexp.report.runs import Run, edited_between
from fastexp.support.errors import InputError, listing
from fastexp.support.files import read_json, write_json
from fastexp.support.timing import Speedup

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
    if any(run.config["trainer"].get("profile_steps") for run in (baseline, candidate)):
        flags.append("The runs' own times and memory include profiling.")
    if not (baseline.config["trainer"]["isolate"] and candidate.config["trainer"]["isolate"]):
        flags.append("With trainer.isolate=false, a job's peak memory includes that of earlier jobs.")
    return flags


def overlap(a: Run, b: Run) -> bool:
    if a is b or "ended" not in a.result or "ended" not in b.result:
        return False
    return bool(a.result["started"] < b.result["ended"] and b.result["started"] < a.result["ended"])
