"""Tell whether two training scripts train alike, and how much faster the second is. Neither needs any change."""

import argparse
import os
import sys
from dataclasses import replace
from pathlib import Path

from fastexp.ab.checking import Check, record_baseline
from fastexp.ab.processes import Failed, Refused, Script, Workspace, checked_out, output_folder, workspace
from fastexp.ab.sources import StepSource, read_baseline
from fastexp.ab.timing import Timing, as_run, time_against, time_for_baseline, time_in_turns
from fastexp.report.files import publish, report_paths
from fastexp.runs.comparison import Report, RunComparison
from fastexp.support.errors import InputError, check_range
from fastexp.support.machine import WAIT_POLICY, lacks_idle_cores, usable_cores
from fastexp.support.outputs import overwriting, refuse_foreign, refuse_url
from fastexp.support.signals import interruption
from fastexp.support.terminal import command, log
from fastexp.verdict import Verdict

PRECISIONS = ("float32", "float16", "bfloat16")
EXIT_MISTAKE = 2
"""1 would read as `different`."""


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="fastexp ab", description=__doc__)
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
    parser.add_argument("--overwrite", action="store_true", help="replace files that fastexp did not write")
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
    with command(EXIT_MISTAKE), interruption.handled(), overwriting(given.overwrite, "--overwrite"):
        refuse_url("--save", given.save)
        check_range("--steps", given.steps, at_least=1)
        check_range("--rounds", given.rounds or None, at_least=2)
        for name in ("timeout", "min_speedup", "max_memory"):
            check_range(f"--{name.replace('_', '-')}", getattr(given, name), above=0)
        if given.save and given.save.exists():
            try:
                read_baseline(given.save)  # It is known by its content, since it is made to be committed.
            except InputError:
                refuse_foreign([given.save])
        folder = output_folder(given.output, "ab")
        for path in report_paths(folder):
            path.unlink(missing_ok=True)  # An earlier verdict must not outlive an interruption.
        with workspace(folder / "logs", given.timeout, allows_writes=given.allow_writes) as space:
            log.info(f"Each script runs several times, and is stopped early. Their output goes to {space.logs}.")
            if _is_crowded():
                log.info(f"Other programs are using the cores, so runs that are not timed have {WAIT_POLICY}=PASSIVE.")
                space = space._replace(is_crowded=True)
            if given.save:
                return _save(given, space)
            report = _compare(given, space, folder)
        publish(report, folder)
        sys.exit(report.exit_status)


def _is_crowded() -> bool:
    would_spin = WAIT_POLICY not in os.environ and os.environ.get("OMP_NUM_THREADS") != "1"
    return would_spin and lacks_idle_cores(usable_cores())


def _source(name: str, line: str, revisions: list[str], space: Workspace) -> StepSource:
    return StepSource(
        checked_out(name, line, revisions[0], space) if revisions else Script(name, line, Path.cwd()), space
    )


def _save(given: argparse.Namespace, space: Workspace) -> None:
    a = _source("A", given.a, given.revisions, space)
    try:
        steps = record_baseline(a, given.steps)
        timing = time_for_baseline(a.script, steps, space, given.rounds)
    except (Failed, Refused) as error:
        raise InputError(f"No baseline was saved. {error}") from error
    a.save(given.save, timing)
    log.info(f"Saved a baseline of {len(steps):,} steps in {given.save}, {given.save.stat().st_size / 1e6:.1f} MB.")


def _compare(given: argparse.Namespace, space: Workspace, folder: Path) -> Report:
    revisions, saved, n_steps = given.revisions or [], None, given.steps
    if given.against:
        a, saved = read_baseline(given.against)
        n_steps = n_steps or max(map(len, a.recordings.values()))
    else:
        a, revisions = _source("A", given.a, revisions, space), revisions[1:]
    b = _source("B", given.b or given.a, revisions, space)
    check = Check(a, b, n_steps, given.precision)
    verdict, failure, timing = check.run(), check.failure, Timing(([], []), None, [])
    try:
        if verdict.is_comparable and given.rounds and saved:
            timing = time_against(saved, b.script, check.shown[1], space, given.rounds)
        elif verdict.is_comparable and given.rounds:
            timing = time_in_turns((a.script, b.script), check.shown, space, given.rounds, given.min_speedup)
    except Failed as error:
        failure, verdict = error, Verdict("incomparable", f"{error} Before that: {verdict.reason}")
    errors = {failure.script: str(failure)} if failure else {}
    runs = [
        as_run(side.script, steps, timed, errors.get(side.script), folder)
        for side, steps, timed in zip((a, b), check.shown, timing.runs, strict=True)
    ]
    comparison = RunComparison.of(runs, verdict, timing.speedup, timing.flags)
    return Report(list(runs), [replace(comparison, min_speedup=given.min_speedup, max_memory=given.max_memory)])


if __name__ == "__main__":
    main()
