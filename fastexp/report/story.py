"""What a report says in words: the outcome, its caveats, the setting, and how to repeat it."""

import shlex
import statistics
from collections import Counter
from collections.abc import Sequence

from fastexp.report.tables import entry_name
from fastexp.runs.comparison import OVERLAP_FLAG, Report, RunComparison, overlap
from fastexp.runs.folder import Result
from fastexp.runs.ranking import Ranking
from fastexp.runs.reading import Run, ScriptRun
from fastexp.runs.verdicts import describe_checks, differing_parts, other_scores
from fastexp.support.config_keys import flatten
from fastexp.support.errors import listing
from fastexp.support.rendering import TextTable


def headline(report: Report) -> str:
    n_unfinished = sum(not run.finished for run in report.runs)
    unfinished = f" {n_unfinished:,} of {len(report.runs):,} runs did not finish." if n_unfinished else ""
    contests = [ranking for ranking in report.rankings[0] if ranking.rivals]
    if not report.pairs and len(contests) == 1:
        return _winner(report, contests[0])[0] + unfinished
    if not report.pairs:
        return f"{len(report.runs):,} run(s), no two of which differ in their implementation alone.{unfinished}"
    if len(report.pairs) == 1:
        return f"{report.pairs[0].in_words()}{unfinished}"
    counts = Counter(pair.verdict.name for pair in report.pairs)
    if all(pair.verdict.passed for pair in report.pairs):
        n_random = sum(pair.verdict.in_distribution for pair in report.pairs)
        some = f", {n_random:,} of them in distribution" if n_random else ""
        return f"All {len(report.pairs):,} comparisons found the same results{some}.{unfinished}"
    tally = ", ".join(f"{n:,} {name}" for name, n in counts.most_common())
    return f"Of {len(report.pairs):,} comparisons: {tally}.{unfinished}"


def reasons(report: Report) -> list[str]:
    """Say why each verdict is what it is, and what to bear in mind."""
    said = (
        (pair, text) for pair in report.pairs for text in [pair.verdict.reason, *pair.flags, *map(str, pair.budgets)]
    )
    lines = [f"{report.label(pair)}: {text}" if report.pairs[1:] else text for pair, text in said]
    return [*lines, *caveats(report.pairs)]


def caveats(pairs: Sequence[RunComparison]) -> list[str]:
    varied = dict.fromkeys(part for pair in pairs for part in differing_parts(pair.baseline, pair.candidate))
    others = dict.fromkeys(part for pair in pairs for part in pair.candidate.impls if part not in varied)
    lines = [f"Pairs varied: {', '.join(varied) or 'none'}. Not varied: {listing([*others])}."] if others else []
    rounded = [p for p in pairs if p.verdict.name == "equivalent" and not p.verdict.in_distribution]
    if any(other_scores(p.baseline, p.candidate) for p in rounded):
        lines.append(
            "Equivalent runs can end with different metrics: training amplifies rounding errors, "
            "as it would any tiny change to the weights."
        )
    return lines if pairs else []


def winners(report: Report) -> list[str]:
    """Name the best setting of each ranking that has rivals, and say whether its lead is clear."""
    return [" ".join(_winner(report, ranking)) for ranking in report.rankings[0] if ranking.rivals]


def _winner(report: Report, ranking: Ranking) -> tuple[str, str]:
    """Return a sentence that names the best setting, and one on how sure that is."""
    best = ranking.entries[0]
    score = f"{ranking.metric} {statistics.fmean(map(ranking.score, best)):.4g}"
    behind = [ranking.is_clearly_behind(runs) for runs in ranking.rivals]
    if all(behind):
        return f"The winner is {entry_name(report, best)}, with {score}.", "Its lead is clear at 95% confidence."
    opening = f"The order is not clear, but {entry_name(report, best)} leads with {score}."
    if None in behind:
        return opening, "One seed cannot tell a lead from luck: add seed=0,1,2 to the sweep."
    close = [entry_name(report, runs) for runs, is_behind in zip(ranking.rivals, behind, strict=True) if not is_behind]
    return opening, f"Over the seeds, these could be as good: {listing(close, 3)}."


def remarks(report: Report) -> list[str]:
    lines = [f"{metric}: {text}" for run in report.runs for metric, text in run.result.get("signatures", {}).items()]
    if any(run.data.get("synthetic") for run in report.runs):
        lines.append("The metrics are of synthetic demo data. Set dataset.path to train on your own.")
    for run, name in report.names.items():
        error = run.result["error"]
        is_in_a_verdict = any(
            error == p.verdict.reason or (not run.is_readable and str(error) in p.verdict.reason) for p in report.pairs
        )
        if not run.finished and not (report.pairs and is_in_a_verdict):
            lines.append(f"{name}: {run.result['status']}. {run.result['error'] or ''}".rstrip())
        elif run.checks:
            lines.append(f"{name}: {describe_checks(run.checks)}.")
        for code in run.result.get("earlier_code", []):
            if code["edited"]:
                lines.append(f"{name}: {listing(code['edited'])} changed after step {code['steps']:,}.")
        if "reproduced" in run.result:
            outcome = "reproduced {} bit for bit" if run.result["reproduced"] else "did not reproduce {}"
            lines.append(f"{name}: {outcome.format(run.result.get('rerun_of', 'its original'))}.")
        if run.resumed_from:
            lines.append(f"{name}: resumed after step {listing(list(map(str, run.resumed_from)))}.")
    lines += [*report.rankings[1], *report.problems]
    if not report.pairs and any(overlap(a, b) for a in report.runs for b in report.runs):
        lines.append(OVERLAP_FLAG)
    return list(dict.fromkeys(lines))


def setting(run: Run) -> str:
    """Describe the data, the model and the batch, on which any speed-up depends."""
    if isinstance(run, ScriptRun):
        return (
            f"{run.folder.path.name}: {run.config['command']}, which trains {run.result['n_parameters']:,} parameters."
        )
    sentences = []
    if run.data:
        sizes = ", ".join(f"{size:,} {split}" for split, size in run.data["splits"].items())
        source = "synthetic demo data" if run.data["synthetic"] else run.config["dataset"].get("path")
        sentences.append(f"Data: {sizes} items{f' of {source}' if source else ''}.")
    if model := run.config["model"].get("optimized", run.config["model"]).get("_target_"):
        n_parameters = run.result.get("n_parameters")
        sentences.append(f"Model: {model}{f', with {n_parameters:,} parameters' if n_parameters else ''}.")
    if run.n_steps and run.result.get("device"):
        batch = run.curves.samples.mean()
        where = f"in {run.config['trainer']['precision']} on {run.result['device']}"
        sentences.append(f"Training: {run.n_steps:,} steps with a mean batch of {batch:,.0f} items, {where}.")
    return " ".join(sentences)


def warnings(*runs: Run) -> list[str]:
    said = (text for run in runs for text in run.result.get("warnings") or run.data.get("notes", []))
    return [f"Warning: {text}" for text in dict.fromkeys(said)]


def config_differences(report: Report) -> TextTable:
    """Return a row for each key that the runs set differently, with its values."""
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
    return TextTable(["key", "values"], rows, 2)


def machines(report: Report) -> list[str]:
    def describe(result: Result) -> str:
        facts: dict[str, object] = {"device": result.get("device"), "commit": result.get("git_commit")}
        facts |= result["hardware"] | result.get("versions", {})
        return ", ".join(f"{name} {value}" for name, value in facts.items() if value)

    return [text for text in dict.fromkeys(describe(run.result) for run in report.runs) if text]


def commands(report: Report) -> list[str]:
    """Return the commands that made the runs; for a run that recorded none, the one that repeats it."""
    again = ["python", "-m", "fastexp.train", "--config-name", "run", "--config-dir"]
    return list(
        dict.fromkeys(
            shlex.join(run.result.get("command_line") or [*again, str(run.folder.path)]) for run in report.runs
        )
    )
