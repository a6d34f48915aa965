"""Tell whether two training scripts train alike, and how much faster the second is. Neither needs any change."""

import argparse
import os
import sys
import time
from pathlib import Path

from fastexp.support.errors import InputError, check_range
from fastexp.support.signals import interruption
from fastexp.support.terminal import command, log

PRECISIONS = ("float32", "float16", "bfloat16")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m fastexp.ab", description=__doc__)
    parser.add_argument("a", metavar="COMMAND_A", help="the shell command that you trust, in quotes")
    parser.add_argument("b", metavar="COMMAND_B", nargs="?", help="the rewrite; with --revisions, by default the same")
    parser.add_argument(
        "--revisions", nargs="+", metavar="REV", help="the git revisions of A and B; with one, B is the working tree"
    )
    parser.add_argument("--steps", type=int, metavar="N", help="by default 200, or as many as fit in two minutes")
    parser.add_argument(
        "--output", type=Path, metavar="DIR", help="for the report and the logs; by default in outputs/"
    )
    parser.add_argument("--rounds", type=int, default=3, metavar="N", help="timed runs of each script (3); 0 for none")
    parser.add_argument("--timeout", type=float, default=600, metavar="SECONDS", help="for a script's next step (600)")
    parser.add_argument("--precision", choices=PRECISIONS, help="whose rounding B is allowed, if it casts by hand")
    arguments = parser.parse_intermixed_args()
    if not (arguments.b or arguments.revisions) or len(arguments.revisions or ()) > 2:
        parser.error("give two commands, or a command and one or two --revisions")
    return arguments


def main() -> None:
    arguments = parse()
    with command(), interruption.handled():
        check_range("--steps", arguments.steps, at_least=1)
        check_range("--rounds", arguments.rounds or None, at_least=2)
        check_range("--timeout", arguments.timeout, above=0)
        if os.name != "posix":
            raise InputError("fastexp.ab needs Linux or macOS. On Windows, use WSL.")
        folder = (arguments.output or Path("outputs", time.strftime("ab-%Y-%m-%d-%H-%M-%S"))).resolve()
        log.info(
            f"A will run {3 + arguments.rounds} times and B {1 + arguments.rounds}, up to four at once, and four more "
            "runs follow under mixed precision. Each is stopped early. Files that they write from Python go to a "
            "temporary folder, and the usual trackers are turned off. What a shell or compiled code writes or sends "
            f"is not held back. Their output goes to {folder / 'logs'}."
        )
        sys.exit(0 if _compare(arguments, folder) else 1)


def _compare(arguments: argparse.Namespace, folder: Path) -> bool:
    import torch  # With the rest, only once the arguments are known to be right.

    from fastexp.ab.checking import check
    from fastexp.ab.processes import Failed, Script, workspace
    from fastexp.ab.reporting import as_report
    from fastexp.ab.revisions import checked_out
    from fastexp.ab.timing import time_in_turns
    from fastexp.report.files import publish
    from fastexp.report.report import COMPARISON_FILE
    from fastexp.report.verdicts import Verdict

    torch.set_num_threads(1)  # The scripts need the cores.
    (folder / COMPARISON_FILE).unlink(missing_ok=True)  # An earlier verdict must not outlive an interruption.
    with workspace(folder / "logs", arguments.timeout) as space:
        commands = {"A": arguments.a, "B": arguments.b or arguments.a}
        revisions = dict(zip(commands, arguments.revisions or (), strict=False))
        a, b = (
            checked_out(name, line, revisions[name], space) if name in revisions else Script(name, line, Path.cwd())
            for name, line in commands.items()
        )
        verdict, sides = check((a, b), space, arguments.steps, getattr(torch, arguments.precision or "float64"))
        rounds = []
        try:
            if verdict.is_comparable and len(sides[0].ticks) > 1:
                rounds = time_in_turns((a, b), sides, space, arguments.rounds)
        except Failed as failure:
            sides[failure.script is b].error = str(failure)
            verdict = Verdict("incomparable", f"{failure} Before that: {verdict.reason}")
    publish(report := as_report((a, b), sides, verdict, rounds, folder), folder)
    return report.passed


if __name__ == "__main__":
    main()
