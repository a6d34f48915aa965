"""What the page and the Markdown say in words: the outcome, the setting, and how to repeat it."""

import shlex
from collections import Counter

from fastexp.report.report import Pair, Report
from fastexp.report.tables import Table
from fastexp.run_folder import Result
from fastexp.support.config_keys import flatten

MEANINGS = {
    "identical": "The same, bit for bit",
    "equivalent": "The same, up to rounding",
    "different": "Not the same",
    "unsettled": "Not settled yet",
    "incomparable": "Cannot be compared",
}


def headline(report: Report) -> str:
    n_unfinished = sum(not run.finished for run in report.runs)
    unfinished = f" {n_unfinished:,} of {len(report.runs):,} runs did not finish." if n_unfinished else ""
    if not report.pairs:
        return f"{len(report.runs):,} run(s), no two of which differ in their implementation alone.{unfinished}"
    if len(report.pairs) == 1:
        return f"{in_words(report.pairs[0])}{unfinished}"
    counts = Counter(pair.verdict.name for pair in report.pairs)
    if all(pair.verdict.passed for pair in report.pairs):
        return f"All {len(report.pairs):,} pairs of runs computed the same.{unfinished}"
    tally = ", ".join(f"{n:,} {name}" for name, n in counts.most_common())
    return f"Of {len(report.pairs):,} pairs of runs: {tally}.{unfinished}"


def in_words(pair: Pair) -> str:
    """It claims a gain or a loss only where the interval excludes 1."""
    meaning, s = MEANINGS[pair.verdict.name], pair.speedup
    if s is None:
        return f"{meaning}."
    if s.low <= 1 <= s.high:
        return f"{meaning}, with no clear difference in speed."
    return f"{meaning}, and {f'{s.median:.2f} times as fast' if s.low > 1 else f'{1 / s.median:.2f} times as slow'}."


def config_differences(report: Report) -> Table:
    """A row for each key that the runs set differently, with its values."""
    configs = [flatten(run.config) for run in report.runs]
    values = {
        key: Counter(str(config[key]) for config in configs if key in config)
        for key in dict.fromkeys(k for c in configs for k in c)
    }
    rows = [
        (key, ", ".join(f"{value} ({n} runs)" if n > 1 else value for value, n in counts.items()))
        for key, counts in values.items()
        if len(counts) > 1
    ]
    return Table(["key", "values"], rows, 2)


def machines(report: Report) -> list[str]:
    def describe(result: Result) -> str:
        facts: dict[str, object] = {"device": result.get("device"), "commit": result.get("git_commit")}
        facts |= result["hardware"] | result.get("versions", {})
        return ", ".join(f"{name} {value}" for name, value in facts.items() if value)

    return [text for text in dict.fromkeys(describe(run.result) for run in report.runs) if text]


def commands(report: Report) -> list[str]:
    """Those that made the runs; for a run that recorded none, the one that repeats it."""
    again = ["python", "-m", "fastexp.train", "--config-name", "run", "--config-dir"]
    return list(
        dict.fromkeys(
            shlex.join(run.result.get("command_line") or [*again, str(run.folder.path)]) for run in report.runs
        )
    )
