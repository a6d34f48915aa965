"""Say why a training script is slow or big, by phase and by line. It needs no change, and your files are protected."""

import argparse
import shlex
import subprocess
from pathlib import Path

from fastexp.ab.processes import Failed, Script, output_folder, workspace
from fastexp.ab.profiles import add_memory, profile_time
from fastexp.profiling.sampler import py_spy
from fastexp.profiling.showing import FILES, as_text, write
from fastexp.support.errors import InputError, check_range, needing_extra
from fastexp.support.outputs import overwriting, refuse_foreign
from fastexp.support.secrets import masked
from fastexp.support.signals import interruption
from fastexp.support.terminal import PlainConsole, command, log


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="fastexp profile", description=__doc__)
    parser.add_argument("a", metavar="COMMAND", help="a shell command, in quotes")
    parser.add_argument("b", metavar="COMMAND_B", nargs="?", help="another, to show the difference")
    parser.add_argument("--seconds", type=float, default=10, metavar="S", help="for how long to time steps (10)")
    parser.add_argument("--steps", type=int, metavar="N", help="time so many steps instead")
    parser.add_argument("--no-memory", action="store_true", help="skip the second run, which finds memory's lines")
    parser.add_argument("--output", type=Path, metavar="DIR", help="for the page and logs; by default in outputs/")
    parser.add_argument("--timeout", type=float, default=600, metavar="SECONDS", help="for the first step (600)")
    parser.add_argument("--allow-writes", action="store_true", help="run although your files cannot be protected")
    parser.add_argument("--overwrite", action="store_true", help="replace files that fastexp did not write")
    return parser.parse_intermixed_args()


def main() -> None:
    given = parse()
    with command(), interruption.handled(), overwriting(given.overwrite, "--overwrite"):
        check_range("--steps", given.steps, at_least=1)
        check_range("--seconds", given.seconds, above=0)
        check_range("--timeout", given.timeout, above=0)
        with needing_extra("profile", "fastexp profile"):
            program = py_spy()
            if not program:
                raise ModuleNotFoundError(name="py-spy")
            if not given.no_memory:
                import memray  # noqa: F401
        lines, folder = list(filter(None, [given.a, given.b])), output_folder(given.output, "profile")
        refuse_foreign(folder / name for name in FILES)
        profiles = []
        with workspace(folder / "logs", given.timeout, allows_writes=given.allow_writes) as space:
            log.info(f"The script runs until it has been measured. Its output goes to {space.logs}.")
            for name, line in zip("AB" if given.b else ["the script"], lines, strict=True):
                script = Script(name, line, Path.cwd())
                try:
                    profile, *steps = profile_time(script, space, program, given.steps, given.seconds)
                except Failed as error:
                    raise InputError(str(error)) from error
                profiles.append(profile)
                try:
                    if not given.no_memory:
                        add_memory(profile, script, space, *steps)
                except Failed as error:
                    profile.notes.append(f"Memory has no lines: {error}")
        judge = _ab_command(lines) if all(profile.steps for profile in profiles) else ""
        write(profiles, folder, judge)
        closing = [
            f"The page is {folder / FILES[1]}",
            *[f"To judge {'B' if given.b else 'a change'}: {judge}"] * bool(judge),
        ]
        PlainConsole().print("\n".join([as_text(profiles), *closing]), soft_wrap=True)


def _ab_command(lines: list[str]) -> str:
    if len(lines) == 1:
        in_git = subprocess.run("git rev-parse HEAD", shell=True, capture_output=True, check=False).returncode == 0
        lines = [*lines, "--revisions", "HEAD"] if in_git else [*lines, "THE CHANGED COMMAND"]
    return masked(shlex.join(["fastexp", "ab", *lines]))


if __name__ == "__main__":
    main()
