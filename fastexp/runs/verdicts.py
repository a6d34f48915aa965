"""Whether two runs computed the same thing.

Curves alone cannot say: rounding makes correct runs drift apart by any amount, and a real bug may not move a short run
at all. So a pass rests on a checked run, which gives both sides equal inputs.
"""

import math
import os
import shlex
import subprocess
from collections import defaultdict
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from fastexp.runs.folder import RunFolder
from fastexp.runs.reading import Run, differences, edited_between, is_other_code
from fastexp.support.config_keys import COMPILED_MODEL, SHARDING, SWITCHES, get_key, quoted
from fastexp.support.errors import listing
from fastexp.support.files import digest_json
from fastexp.verdict import Verdict

# Which runs are compared with which.


def pair_up(runs: list[Run], *, both_named: bool = False) -> list[tuple[Run, Run]]:
    """Return (baseline, candidate) pairs.

    Runs that differ only in their `sides` form a group, compared with its baseline.

    A run that is alone in its group is paired, to be called incomparable, only where a comparison was plainly meant:
    with another lone run of another `impl`, or when `both_named` says that the user named just these two.
    """
    groups: list[list[Run]] = []
    by_settings: dict[str, list[list[Run]]] = defaultdict(list)
    for run in runs:
        if group := next((group for group in by_settings[run.group] if not differences(group[0], run)), None):
            group.append(run)
        else:
            groups.append([run])
            by_settings[run.group].append(groups[-1])
    pairs = [pair for group in groups for pair in _across_commits(group)]

    lone = sorted((group[0] for group in groups if len(group) == 1), key=_references, reverse=True)
    for k, candidate in enumerate(lone):
        if baselines := [run for run in lone[:k] if both_named or differing_parts(run, candidate)]:
            pairs.append((min(baselines, key=lambda run: len(differences(run, candidate))), candidate))
    return sorted(pairs, key=lambda pair: runs.index(pair[1]))


def differing_parts(a: Run, b: Run) -> list[str]:
    return [part for part, side in a.sides.items() if b.sides.get(part, side) != side]


def _references(run: Run) -> tuple[int, int, bool]:
    sides, impls = list(run.sides.values()), list(run.impls.values())
    return sides.count("reference"), -impls.count("checked"), run.config["impl"] == "reference"


def _across_commits(group: list[Run]) -> list[tuple[Run, Run]]:
    """Pair the runs of each commit among themselves, and each with its like in the first commit."""
    first, *later = (
        [run for run in group if run.commit == commit] for commit in dict.fromkeys(run.commit for run in group)
    )
    pairs = [pair for runs in (first, *later) for pair in _within(runs)]
    for runs in later:
        likes = [(old, new) for new in runs for old in [run for run in first if run.impls == new.impls][:1]]
        pairs += likes or _within([first[0], runs[0]])
    return pairs


def _within(group: list[Run]) -> list[tuple[Run, Run]]:
    """Pair a group's runs with their baseline.

    The baseline has the first value of `compare.over`, and then the most reference implementations.

    Of several such runs, a candidate gets the one with its own threads, workers and hardware.
    """
    over = group[0].config["compare"]["over"]
    firsts = [run for run in group if not over or get_key(run.config, over) == get_key(group[0].config, over)]
    most = max(map(_references, firsts))
    baselines = sorted((run for run in firsts if _references(run) == most), key=lambda run: not run.finished)
    candidates = [run for run in group if run not in baselines]
    if not candidates:
        return [(baselines[0], run) for run in baselines[1:]]
    pairs = [(max(baselines, key=lambda other: other.machine == run.machine), run) for run in candidates]
    unused = [run for run in baselines[1:] if all(run is not baseline for baseline, _ in pairs)]
    return pairs + [(baselines[0], run) for run in unused]


# The checked job that backs a verdict by giving both implementations equal inputs.

STEPS_PAST_DRIFT = 100
STEPS_WITHOUT_DRIFT = 10


@dataclass(frozen=True)
class Settlement:
    """A rerun of the candidate with `changes`. It lies inside the candidate's folder, so reports find it there."""

    candidate: RunFolder
    folder: Path
    drift_step: int | None
    changes: dict[str, str | int]

    @classmethod
    def plan(cls, baseline: Run, candidate: Run, drift_step: int | None) -> "Settlement":
        """Check the start of the run, and then its trained weights."""
        # After a drift, the whole run if that fits the budget.
        changes: dict[str, str | int] = {}
        for part in checkable_parts(baseline, candidate):
            if part in SWITCHES:
                changes[SWITCHES[part]] = "checked"
            elif part.partition(".")[0] == swept_group(baseline, candidate):
                changes["check.against"] = str(baseline.folder.path)
            else:
                changes[f"{part}.impl"] = "checked"
        changes["check.settles"] = str(candidate.folder.path)
        if candidate.config["check"]["every"] > 1:
            changes["check.every"] = 1
        if drift_step is None:
            until, is_shortened = STEPS_WITHOUT_DRIFT, candidate.n_steps > 2 * STEPS_WITHOUT_DRIFT
        else:
            until = drift_step + max(drift_step // 2, STEPS_PAST_DRIFT)
            estimate_s = baseline.phase_times.sum() + 2 * candidate.phase_times.sum()
            is_shortened = estimate_s > candidate.config["compare"]["budget_s"] and until < candidate.n_steps
        if is_shortened:
            changes["check.until"] = until
        folders = (candidate.folder.path / ("settle" if k == 1 else f"settle-{k}") for k in count(1))
        return cls(candidate.folder, next(path for path in folders if not path.exists()), drift_step, changes)

    @property
    def overrides(self) -> list[str]:
        return [f"{key}={_for_hydra(value)}" for key, value in self.changes.items()]

    @property
    def command(self) -> str:
        words = ["python", "-m", "fastexp.train", "--config-dir", str(self.candidate.path), "--config-name", "run"]
        words += [*self.overrides, f"hydra.run.dir={_for_hydra(str(self.folder))}"]
        return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def checkable_parts(baseline: Run, candidate: Run) -> list[str]:
    """Return the pairs in which two runs differ, but for the task, which no check can run twice."""
    return [part for part in differing_parts(baseline, candidate) if part.partition(".")[0] != "task"]


def swept_group(baseline: Run, candidate: Run) -> str | None:
    """Return the component in which the runs have other values of `compare.over`, if they have."""
    return (
        candidate.over.partition(".")[0]
        if candidate.over and candidate.over in differing_parts(baseline, candidate)
        else None
    )


def is_evidence(checked: Run, baseline: Run, candidate: Run) -> bool:
    """Return whether a checked run of the same experiment speaks of these two, and not of other sides."""
    if checked is baseline:
        return True
    group = str(candidate.over).partition(".")[0]
    if checked.config["check"]["against"]:
        is_against = checked.result.get("checked_against") == digest_json(baseline.config.get(group))
        if not is_against or checked.config[group] != candidate.config[group]:
            return False
    elif checked.sides.get(candidate.over or "") != candidate.sides.get(candidate.over or ""):
        return False
    # A check of a compiled model says nothing of the eager one, nor of the other side compiled.
    parts: tuple[str, ...] = (COMPILED_MODEL, "model") if COMPILED_MODEL in checked.impls | candidate.impls else ()
    if SHARDING in differing_parts(baseline, candidate) and SHARDING in candidate.impls:
        parts = (*parts, SHARDING)
        if checked.config["trainer"]["shard_blocks"] != candidate.config["trainer"]["shard_blocks"]:
            return False
        if checked.machine["trainer.ranks"] != candidate.machine["trainer.ranks"]:  # One rank alone shards nothing.
            return False
    return all(checked.sides.get(part) == candidate.sides.get(part) for part in parts)


def checks_all(checked: Run, baseline: Run, candidate: Run) -> bool:
    """Return whether that evidence covers every checkable part in which the two runs differ."""
    against = swept_group(baseline, candidate) if checked.config["check"]["against"] else None
    return all(
        (part != candidate.over and checked.impls.get(part) == "checked")
        or (part != COMPILED_MODEL and part.partition(".")[0] == against)
        for part in checkable_parts(baseline, candidate)
    )


def _for_hydra(value: str | int) -> str:
    text = str(value)
    is_plain = text.isascii() and all(character.isalnum() or character in "/_-." for character in text)
    return text if is_plain else quoted(text)


CURVE_RTOL, CURVE_ATOL = 1e-4, 1e-6
METRIC_RTOL = 0.01
HALF_PRECISION_RTOL = 0.01
NO_TASK = "a task cannot be checked. Make its model or loss the pair."
SPLITTING_KEYS = ("trainer.ranks", "trainer.accumulate", "device")
"""They change which random numbers dropout draws for a row."""


def judge(baseline: Run, candidate: Run, runs: list[Run]) -> Verdict:
    """Compare two runs. The checked ones among `runs` are the evidence."""
    if apart := differences(baseline, candidate):
        return Verdict("incomparable", f"The runs differ in more than {candidate.over or 'impl'}: {', '.join(apart)}.")

    parts = differing_parts(baseline, candidate)
    impls = baseline.config["impl"], candidate.config["impl"]
    if not parts and "reference" in impls and impls[0] != impls[1]:
        return Verdict("incomparable", "The runs differ in impl, but no part follows it, so both ran the same code.")
    groups = {part.split(".")[0] for part in parts}
    alike = [run for run in runs if run.group == candidate.group and run.is_checked and not differences(run, candidate)]
    alike = [run for run in alike if is_evidence(run, baseline, candidate)]
    checked = [run for run in alike if run is baseline or not edited_between(run, candidate)]
    for run in checked:
        mismatch = run.checks.get("mismatch")
        if mismatch and (mismatch["component"] in groups or run in (baseline, candidate)):
            component, step = mismatch["component"], mismatch["step"]
            when = f"in evaluation, after step {step}" if mismatch.get("split") else f"at step {step}"
            subject = "sharded run" if component == SHARDING else component
            reason = f"On equal inputs, the {subject} differs {when}: {mismatch['difference']}."
            if mismatch.get("kind") == "distribution":
                reason = "The samplers are not equal in distribution. With an epoch's sorted batches as the output, "
                reason += f"{mismatch['difference']}."
            replay = "" if component == SHARDING else f" {run.folder.mismatch_file} replays it."
            return Verdict("different", reason + replay, component, step)

    for role, run in [("baseline", baseline), ("candidate", candidate)]:
        if not run.finished:
            error = run.result["error"] or "It is still at work, or died with its command."
            alone = run.result["status"] == "failed" and (baseline.finished or candidate.finished)
            alone = alone and any(part in run.impls for part in parts[:1])
            hint = f" The other side finished, so {parts[0]}.impl=checked may show why." if alone else ""
            opening = f"The {role}'s status is {run.result['status']}:" if run.is_readable else f"There is no {role}."
            return Verdict("incomparable", f"{opening} {error}{hint}")

    if baseline.fingerprint != candidate.fingerprint:
        if "dataset" not in groups:
            return Verdict("incomparable", "The same files were prepared into other data, perhaps by other versions.")
        if "dataset" in parts:  # A pair inside the dataset, such as its features, may agree only within a tolerance.
            return Verdict("different", "From the same files, the dataset's sides built other arrays.", "dataset", 1)

    attempts = [run for run in checked if checks_all(run, baseline, candidate)]
    if step := _first_other_batch(baseline, candidate):
        if "sampler" in groups and candidate.result.get("sampler_equal_in_distribution"):
            return _judge_distribution(baseline, candidate, attempts)
        aside = "" if is_other_code(baseline, candidate) else ", though both runs have the same one"
        if "sampler" in groups:
            aside = ". If its sides need only draw alike, declare the pair equal_in_distribution"
        return Verdict("different", f"The sampler gave other batches at step {step}{aside}.", "sampler", step)

    verdict = _judge_curves(baseline, candidate, attempts)
    if verdict.command and (outdated := [run for run in alike if run not in checked]):
        names = listing(edited_between(outdated[-1], candidate))
        reason = f"The code was edited between the candidate and its checked run ({names}). Repeat the sweep."
        return Verdict("unsettled", reason, step=verdict.step)
    return verdict


def _first_other_batch(a: Run, b: Run) -> int | None:
    n_steps = min(a.n_steps, b.n_steps)
    if len(others := np.flatnonzero(a.curves.batch[:n_steps] != b.curves.batch[:n_steps])):
        return int(others[0]) + 1
    shorter = min(a, b, key=lambda run: run.n_steps)
    return None if a.n_steps == b.n_steps or shorter.result.get("stopped_early") else n_steps + 1


def _judge_distribution(baseline: Run, candidate: Run, attempts: list[Run]) -> Verdict:
    # Runs with other batches have no curves to compare, so everything rests on a checked run.
    opening, parts = "The samplers draw other batches, as declared", differing_parts(baseline, candidate)
    if parts != checkable_parts(baseline, candidate):
        return Verdict("unsettled", f"{opening}, and {NO_TASK}")
    for run in attempts:
        if run.finished and (test := run.checks["pairs"]["sampler"].get("distribution")):
            if gaps := "; ".join(test["not_compared"]):
                return Verdict("unsettled", f"{opening}, and {test['n']:,} epochs of each could not show {gaps}.")
            reason = f"{opening}, and {_describe_distribution(test)}. The curves and metrics were not compared."
            if any(not part.startswith("sampler") for part in parts):
                reason += f" On equal inputs, {describe_checks(run.checks)}."
            return Verdict("equivalent", reason, in_distribution=True)
    return _unsettled(opening, attempts, Settlement.plan(baseline, candidate, None))


def _describe_distribution(test: dict[str, Any]) -> str:
    rate = 100 * test["false_alarm_rate"]
    words = f"{test['n']:,} epochs of each are equal in distribution, at a false-alarm rate of {rate:g}%"
    if test["resolution"]:
        words += f". A bias of about {100 * min(test['resolution'].values()):.2g}% would have shown"
    return words


def _judge_curves(baseline: Run, candidate: Run, attempts: list[Run]) -> Verdict:
    """Judge two finished runs that had the same batches. `attempts` are the runs that set out to check them."""
    if baseline.fingerprint != candidate.fingerprint:
        opening = "The two stores differ" if candidate.data.get("store") else "The two sides' items differ"
        return _judge_by_check(baseline, candidate, 1, attempts, opening)

    parts = differing_parts(baseline, candidate)
    n_steps = candidate.n_steps
    same_weights = baseline.result["weights_sha256"] == candidate.result["weights_sha256"]
    if same_weights and (difference := other_scores(baseline, candidate)):
        # A checked job can name the part, and the element.
        is_untried = checkable_parts(baseline, candidate) and not any(run.is_settling_job for run in attempts)
        settlement = Settlement.plan(baseline, candidate, None) if is_untried else None
        part = parts[0] if len(parts) == 1 else None
        return Verdict("different", f"The same weights score {difference}.", part, n_steps, settlement)
    same_losses = np.array_equal(baseline.curves.loss, candidate.curves.loss)
    if same_weights and same_losses and _evaluate_alike(baseline, candidate):
        return _judge_identical(baseline, candidate, attempts)

    rtol = _curve_rtol(candidate)
    if drift := _first_drift(baseline, candidate, rtol):
        return _judge_by_check(baseline, candidate, drift, attempts, f"The curves drift from step {drift}")
    curves = "The losses" if np.isnan(candidate.curves.grad_norm).all() else "Loss and gradient norm"
    opening = f"{curves} agree within {rtol:g} at each of steps 1-{min(baseline.n_steps, n_steps)}"
    return _judge_by_check(baseline, candidate, None, attempts, opening)


def _judge_identical(baseline: Run, candidate: Run, attempts: list[Run]) -> Verdict:
    # float32 can round a wrong formula away, such as a weight decay at a small rate, so a sweep checks these too.
    opening = f"The same batches, losses, final weights and scores over {candidate.n_steps} steps"
    if not checkable_parts(baseline, candidate):
        is_twin = not differing_parts(baseline, candidate) and not is_other_code(baseline, candidate)
        return Verdict(
            "identical", opening + (". Both runs trained with the same implementations." if is_twin else ".")
        )
    if run := next((run for run in attempts if run.finished), None):
        reason = f"{opening}, and on equal inputs, {describe_checks(run.checks)}."
        return Verdict("identical", reason, resolution=_resolution(run))
    if attempts or (candidate.is_planned and candidate.config["compare"]["settle"]):
        return _unsettled(opening, attempts, Settlement.plan(baseline, candidate, None))
    return Verdict("identical", f"{opening}. The parts were not checked on equal inputs.")


def _evaluate_alike(a: Run, b: Run) -> bool:
    """Return whether their scores, and any digests of their predictions, are equal bit for bit."""
    first, second = (run.result.get("evaluation_digests") or {} for run in (a, b))
    return a.result["metrics"] == b.result["metrics"] and all(second.get(split, x) == x for split, x in first.items())


def other_scores(a: Run, b: Run) -> str | None:
    """Describe a metric that differs by far more than rounding, as after a fault in evaluation."""
    for name, value in a.result["metrics"].items():
        other = b.result["metrics"].get(name)
        is_headline = name.split("/", 1)[1] in a.result["headline_metrics"]
        if (
            is_headline
            and value is not None
            and other is not None
            and not math.isclose(value, other, rel_tol=METRIC_RTOL)
        ):
            return f"{name} {value:.4g} on one side and {other:.4g} on the other"
    return None


def _judge_by_check(baseline: Run, candidate: Run, drift: int | None, attempts: list[Run], opening: str) -> Verdict:
    """Judge runs that are not bit-identical. `drift` is the step at which their curves part, if they do."""
    parts = differing_parts(baseline, candidate)
    if not parts:
        return _judge_without_pair(baseline, candidate, drift, opening)
    if parts != checkable_parts(baseline, candidate):
        return Verdict("unsettled", f"{opening}, {'and' if drift else 'but'} {NO_TASK}", step=drift)
    for run in (run for run in attempts if run.finished):
        n_checked = run.checks["steps"][0][1]
        if drift is None and _repeats(run, candidate, min(n_checked, candidate.n_steps)):
            reason = f"{opening}, and on equal inputs, {describe_checks(run.checks)}."
            return _equivalent(baseline, candidate, run, reason)
        if drift is not None and n_checked >= drift and _repeats(run, candidate, drift):
            return _judge_checked_drift(baseline, candidate, run, opening)
    return _unsettled(opening, attempts, Settlement.plan(baseline, candidate, drift))


def _judge_without_pair(baseline: Run, candidate: Run, drift: int | None, opening: str) -> Verdict:
    # The runs differ in their code or their machine, or in nothing, so no checked run can settle them.
    if machine := [key for key, value in baseline.machine.items() if candidate.machine[key] != value]:
        reason = f"{opening}, and the runs differ not in impl but in {', '.join(machine)}, which no check can judge."
        return Verdict("incomparable" if drift else "unsettled", reason)
    if not is_other_code(baseline, candidate):
        problem = "" if drift else ", but the weights or the scores are not the same bit for bit,"
        reason = f"{opening}{problem} with the same implementations: the run does not repeat."
        return Verdict("unsettled", reason, step=drift)
    if drift == 1:
        return Verdict("different", "The old and the new code give another loss or gradient at the first step.", step=1)
    advice = "Only a check on equal inputs can tell: make the old and the new code a pair, or use fastexp.ab."
    return Verdict("unsettled", f"{opening}, between two versions of the code. {advice}", step=drift)


def _equivalent(baseline: Run, candidate: Run, checked: Run, reason: str) -> Verdict:
    """Return the pass that a checked run backs, unless the scores differ and it saw nothing of evaluation."""
    pairs = checked.checks["pairs"]
    if any(not pairs[part].get("evaluation_checks") for part in ("model", SHARDING) if part in pairs):
        if scores := other_scores(baseline, candidate):
            reason += f" But no call to the model was seen in evaluation, and the runs score {scores}."
            return Verdict("unsettled", reason)
        reason += " No call to the model was seen in evaluation, where the scores agree within 1%."
    return Verdict("equivalent", reason, resolution=_resolution(checked))


def _resolution(checked: Run) -> float | None:
    """Return that of the part whose check was coarsest."""
    return max(filter(None, (pair.get("resolution") for pair in checked.checks["pairs"].values())), default=None)


def _judge_checked_drift(baseline: Run, candidate: Run, checked: Run, opening: str) -> Verdict:
    settings, evidence = checked.config["check"], describe_checks(checked.checks)
    cause = "only by rounding"
    if given := [f"check.{key}={settings[key]:g}" for key in ("rtol", "atol") if settings[key] is not None]:
        cause = f"stay within {' and '.join(given)} at each step"
    elif gap := _first_gradient_gap(baseline, candidate, checked):
        if split := [key for key in SPLITTING_KEYS if baseline.machine[key] != candidate.machine[key]]:
            cause = f"the runs also differ in {', '.join(split)}"
        elif baseline.fingerprint != candidate.fingerprint:
            cause = "within their tolerance"
        else:
            parts = differing_parts(baseline, candidate)
            reason = (
                f"From equal weights and batches, the gradient norms of step 1 are {gap:.2g} of their size apart, "
                "which is beyond rounding. Each part agrees on equal inputs, so look for an effect on other parts, "
                "such as drawing random numbers or changing a global setting."
            )
            return Verdict("different", reason, parts[0] if len(parts) == 1 else None, 1)
    return _equivalent(baseline, candidate, checked, f"{opening}, but {cause}: on equal inputs, {evidence}.")


def _first_gradient_gap(baseline: Run, candidate: Run, checked: Run) -> float | None:
    """Return how far apart the first gradient norms are, if that is beyond rounding. Nothing has piled up by then."""
    expected, found = (float(run.curves.grad_norm[0]) for run in (baseline, candidate))
    trainer, pairs = candidate.config["trainer"], checked.checks["pairs"]
    rounding = HALF_PRECISION_RTOL if trainer["precision"] != "float32" or trainer["tf32"] else CURVE_RTOL
    measured = [pair.get("resolution") or 0 for part, pair in pairs.items() if part != "optimizer"]
    if math.isnan(expected + found) or math.isclose(expected, found, rel_tol=max(rounding, *measured, 0)):
        return None
    return abs(found - expected) / max(expected, found)


def _unsettled(opening: str, attempts: list[Run], settlement: Settlement) -> Verdict:
    problem = "there is no checked run"
    if attempts and (error := attempts[-1].result["error"]):
        problem = f"the checked run failed ({error})"
    elif attempts:
        problem = "the checked run does not repeat and check it up to that step"
    joint = "and" if settlement.drift_step else "but"
    reason = f"{opening}, {joint} {problem}. To settle it, run this and compare again: {settlement.command}"
    return Verdict("unsettled", reason, step=settlement.drift_step, settlement=settlement, command=settlement.command)


def describe_checks(checks: dict[str, Any]) -> str:
    spans = " and ".join(f"{first}-{last}" if first < last else f"{first}" for first, last in checks["steps"])
    sparse = f", one in every {checks['every']}" if checks["every"] > 1 else ""
    counts = []
    for part, pair in checks["pairs"].items():
        in_evaluation = f" and {pair['evaluation_checks']} in evaluation" if pair.get("evaluation_checks") else ""
        exactly = f"{pair['checks']} checks{in_evaluation}, {pair['ties']} ties"
        counts.append(f"{part}: {'in distribution' if 'distribution' in pair else exactly}")
    return f"both sides agree at steps {spans}{sparse} ({'; '.join(counts)})"


def _repeats(checked: Run, candidate: Run, step: int) -> bool:
    # A checked run speaks for the candidate only if it ran the same code. Where it should repeat it, that shows.
    should_repeat = checked.sides == candidate.sides and checked.machine == candidate.machine
    if not should_repeat or not candidate.config["trainer"]["deterministic"] or candidate.machine["device"] != "cpu":
        return True
    return (_first_drift(checked, candidate, _curve_rtol(candidate)) or step + 1) > step


def _curve_rtol(run: Run) -> float:
    # A looser `check.rtol` does not apply: parted curves only call for a checked run, which is the better judge.
    rtol = run.config["check"]["rtol"]
    return CURVE_RTOL if rtol is None else min(float(rtol), CURVE_RTOL)


def _first_drift(a: Run, b: Run, rtol: float) -> int | None:
    n_steps = min(a.n_steps, b.n_steps)
    expected, found = (np.stack([run.curves.loss, run.curves.grad_norm])[:, :n_steps] for run in (a, b))
    if any(SHARDING in run.impls for run in (a, b)) and np.isnan([expected[1], found[1]]).any():
        expected, found = expected[:1], found[:1]  # Fused tables have no gradient.
    close = np.isclose(found, expected, rtol=rtol, atol=CURVE_ATOL * rtol / CURVE_RTOL, equal_nan=True).all(0)
    return None if close.all() else int(close.argmin()) + 1
