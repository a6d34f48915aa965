"""Tell whether two training scripts train alike, and how much faster the second is. Neither needs any change."""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

from fastexp.ab.checking import Check, record_baseline
from fastexp.ab.processes import Failed, Refused, Script, Workspace, workspace
from fastexp.ab.reporting import as_run, memory_budget, speed_budget
from fastexp.ab.revisions import checked_out
from fastexp.ab.sources import Source, read_baseline
from fastexp.ab.timing import Timed, steps_to_time, time_once
from fastexp.report.files import publish
from fastexp.report.report import COMPARISON_FILE, Pair, Report
from fastexp.report.speedup import speedup_over_runs
from fastexp.report.verdicts import Verdict
from fastexp.support.errors import InputError, check_range
from fastexp.support.machine import hardware
from fastexp.support.signals import interruption
from fastexp.support.terminal import command, log

PRECISIONS = ("float32", "float16", "bfloat16")
EXIT_MISTAKE = 2
"""1 would read as `different`."""


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m fastexp.ab", description=__doc__)
    parser.add_argument("a", metavar="COMMAND_A", help="the shell command that you trust, in quotes")
    parser.add_argument("b", metavar="COMMAND_B", nargs="?", help="the rewrite; with --revisions, by default the same")
    parser.add_argument("--revisions", nargs="+", metavar="REV", help="of A and B; with one, B is the working tree")
    parser.add_argument("--save", type=Path, metavar="FILE", help="record the one command as a baseline")
    parser.add_argument("--against", type=Path, metavar="FILE", help="judge the one command against a baseline")
    parser.add_argument("--steps", type=int, metavar="N", help="by default 200, or as many as fit in two minutes")
    parser.add_argument("--output", type=Path, metavar="DIR", help="for the report and logs; by default in outputs/")
    parser.add_argument("--rounds", type=int, default=3, metavar="N", help="timed runs of each script (3); 0 for none")
    parser.add_argument("--min-speedup", type=float, metavar="X", help="fail unless B is at least X times as fast")
    parser.add_argument("--max-memory", type=float, metavar="RATIO", help="fail if B's peak is above RATIO times A's")
    parser.add_argument("--timeout", type=float, default=600, metavar="SECONDS", help="for a script's next step (600)")
    parser.add_argument("--precision", choices=PRECISIONS, help="whose rounding B is allowed, if it casts by hand")
    parser.add_argument("--allow-writes", action="store_true", help="run although your files cannot be protected")
    given = parser.parse_intermixed_args()
    if given.save or given.against:
        if given.b or (given.save and given.against) or len(given.revisions or ()) > 1:
            parser.error("give either --save or --against, with one command and at most one revision")
    elif not (given.b or given.revisions) or len(given.revisions or ()) > 2:
        parser.error("give two commands, or a command and one or two --revisions")
    if (given.min_speedup, given.max_memory) != (None, None) and (given.save or not given.rounds):
        parser.error("--min-speedup and --max-memory need timed runs of two scripts")
    return given


def main() -> None:
    given = parse()
    with command(EXIT_MISTAKE), interruption.handled():
        check_range("--steps", given.steps, at_least=1)
        check_range("--rounds", given.rounds or None, at_least=2)
        for name in ("timeout", "min_speedup", "max_memory"):
            check_range(f"--{name.replace('_', '-')}", getattr(given, name), above=0)
        if os.name != "posix":
            raise InputError("fastexp.ab needs Linux or macOS. On Windows, use WSL.")
        if given.save and given.save.exists():
            read_baseline(given.save)  # Nothing else is ever replaced.
        if not given.output:
            Path("outputs").mkdir(exist_ok=True)
            given.output = Path(tempfile.mkdtemp(prefix=time.strftime("ab-%Y-%m-%d-%H-%M-%S-"), dir="outputs"))
        folder = given.output.resolve()
        (folder / COMPARISON_FILE).unlink(missing_ok=True)  # An earlier verdict must not outlive an interruption.
        with workspace(folder / "logs", given.timeout, allows_writes=given.allow_writes) as space:
            log.info(f"Each script runs several times, and is stopped early. Their output goes to {space.logs}.")
            if given.save:
                return _save(given, space)
            report = _compare(given, space, folder)
        publish(report, folder)
        sys.exit(report.exit_status)


def _source(name: str, line: str, revisions: list[str], space: Workspace) -> Source:
    return Source(checked_out(name, line, revisions[0], space) if revisions else Script(name, line, Path.cwd()), space)


def _save(given: argparse.Namespace, space: Workspace) -> None:
    a = _source("A", given.a, given.revisions, space)
    try:
        steps = record_baseline(a, given.steps)
        indices = steps_to_time(steps)
        runs = [time_once(a.script, steps, indices, space, k + 1) for k in range(given.rounds if indices else 0)]
    except (Failed, Refused) as error:
        raise InputError(f"No baseline was saved. {error}") from error
    a.save(given.save, {"hardware": hardware(), "steps": indices, "runs": runs})
    log.info(f"Saved a baseline of {len(steps):,} steps in {given.save}, {given.save.stat().st_size / 1e6:.1f} MB.")


def _compare(given: argparse.Namespace, space: Workspace, folder: Path) -> Report:
    revisions, flags = given.revisions or [], []
    a, saved = read_baseline(given.against) if given.against else (_source("A", given.a, revisions, space), None)
    b = _source("B", given.b or given.a, revisions[0 if saved else 1 :], space)
    check = Check(a, b, given.steps or (saved and max(map(len, a.recordings.values()))), given.precision)
    verdict = check.run()
    indices, timed = steps_to_time(*check.shown), ([Timed(*run) for run in saved["runs"]] if saved else [], [])
    if saved and verdict.is_comparable and given.rounds:
        is_alike = saved["hardware"] == hardware() and saved["runs"]
        indices = saved["steps"] if is_alike and saved["steps"][-1] < len(check.shown[1]) else []
        flags.append("A was timed when the baseline was saved, and not in turns with B." if indices else
                     "The baseline has no times of these steps on this hardware.")  # fmt: skip
    speedup, n_rounds = None, given.rounds if verdict.is_comparable and indices else 0
    try:
        while len(timed[1]) < n_rounds:
            for k in [1] if saved else [0, 1] if len(timed[1]) % 2 == 0 else [1, 0]:
                timed[k].append(time_once((a, b)[k].script, check.shown[k], indices, space, len(timed[k]) + 1))
            speedup = speedup_over_runs([(x.step_s, y.step_s) for x, y in zip(*timed, strict=False)])
            is_open = given.min_speedup and speed_budget(speedup, given.min_speedup).is_met is None
            n_rounds += bool(is_open and not saved and len(timed[1]) == n_rounds < 3 * given.rounds)
    except Failed as failure:
        check.failure, verdict = failure, Verdict("incomparable", f"{failure} Before that: {verdict.reason}")
    errors = {check.failure.script: str(check.failure)} if check.failure else {}
    runs = [
        as_run(x.script, check.shown[k], timed[k] * bool(timed[1]), errors.get(x.script), folder)
        for k, x in enumerate((a, b))
    ]
    budgets = [speed_budget(speedup, given.min_speedup)] if given.min_speedup else []
    budgets += [memory_budget(*runs, given.max_memory)] if given.max_memory else []
    return Report(list(runs), [Pair(runs[0], runs[1], verdict, speedup, flags, budgets if verdict.passed else [])])


if __name__ == "__main__":
    main()
