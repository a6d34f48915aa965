"""Run benchmarks, each in a process of its own, and write their rows of the table in results.md."""

import argparse
import sys
from importlib import import_module
from pathlib import Path

from benchmarks.harness import in_fresh_process
from benchmarks.scorecard import Scorecard
from fastexp.support.machine import describe_machine

ON_THE_CPU = (
    *("engine", "steps", "own_model", "axe", "fused", "token_budget"),
    *("translation_prepare", "criteo_prepare", "criteo_memory"),
    *("dlrm", "sharding", "salsa", "seld_store", "balanced", "triplet", "retrieval", "remote", "threads"),
    *("checks", "sweeps", "profiles"),
)
PAGE = Path(__file__).with_name("results.md")
OPENING = "# Results\n\n`make bench` writes this page. [README.md](README.md) has the methods.\n"
HEADER = "| Benchmark | Work | fastexp | Against | Ratio (quartiles) |\n|---|---|--:|---|---|\n"


def run(name: str) -> Scorecard:
    print(f"\n{name}", flush=True)
    import_module(f"benchmarks.{name}").run(card := Scorecard())
    return card


def write(name: str, card: Scorecard) -> None:
    """The rows of other benchmarks stay, and so does the line of the hardware that this one did not run on."""
    old = PAGE.read_text(encoding="utf-8")
    kind = "The GPU's machine" if name == "gpu" else "The machine"
    machines = dict(line.split(": ", 1) for line in old.splitlines() if line.startswith("The "))
    machines[kind] = f"{describe_machine()}."
    rows: dict[str, list[str]] = {other: [] for other in (*ON_THE_CPU, "gpu")}
    for line in (line for line in old.splitlines(keepends=True) if line.startswith("| `")):
        rows[line.split("`")[1]].append(line)
    rows[name] = [f"| `{name}` | {' | '.join([row.work, row.ours, row.against, row.ratio])} |\n" for row in card.rows]
    lines = [*(f"\n{key}: {value}\n" for key, value in machines.items()), f"\n{HEADER}", *map("".join, rows.values())]
    PAGE.write_text("".join([OPENING, *lines]), encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"gpu, or by default all of: {' '.join(ON_THE_CPU)}")
    names, missed = parser.parse_args().names or ON_THE_CPU, []
    if unknown := set(names) - {*ON_THE_CPU, "gpu"}:
        parser.error(f"there is no benchmark {min(unknown)}")
    for name in names:
        # By the module's name, since a spawned process does not load a package's __main__.
        write(name, card := in_fresh_process(import_module("benchmarks.__main__").run, name))
        missed += [name] * (not card.passed)
    sys.exit(f"\nA target was missed in: {', '.join(missed)}." if missed else 0)


if __name__ == "__main__":
    main()
