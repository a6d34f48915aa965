"""Whether two runs computed the same thing.

Curves alone cannot say: rounding makes correct runs drift apart, by any amount. So curves that stay together pass,
and those that do not are judged by a checked run, which gives both sides equal inputs.
"""

import math
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, Literal

import numpy as np

from fastexp.report.pairing import differing_parts
from fastexp.report.runs import Run, differences
from fastexp.report.settling import Settlement

CURVE_RTOL, CURVE_ATOL = 1e-4, 1e-6
METRIC_RTOL, DOUBTFUL_METRIC_RTOL = 0.01, 0.1


@dataclass(frozen=True)
class Verdict:
    name: Literal["identical", "equivalent", "different", "unsettled", "incomparable"]
    reason: str
    component: str | None = None
    step: int | None = None
    settlement: Settlement | None = None

    @property
    def passed(self) -> bool:
        return self.name in ("identical", "equivalent")


def judge(baseline: Run, candidate: Run, runs: list[Run]) -> Verdict:
    """`runs` are all that are known. The checked ones among them are the evidence."""
    if apart := differences(baseline, candidate):
        return Verdict("incomparable", f"The runs differ in more than impl: {', '.join(apart)}.")

    parts = differing_parts(baseline, candidate)
    groups = {part.split(".")[0] for part in parts}
    checked = [run for run in runs if run.result["checks"] and not differences(run, candidate)]
    for run in checked:
        mismatch = run.result["checks"]["mismatch"]
        if mismatch and (mismatch["component"] in groups or run in (baseline, candidate)):
            component, step = mismatch["component"], mismatch["step"]
            reason = f"On equal inputs, the {component} differs at step {step}: {mismatch['difference']}."
            return Verdict("different", f"{reason} {run.folder.mismatch_file} replays it.", component, step)

    for role, run in [("baseline", baseline), ("candidate", candidate)]:
        if not run.finished:
            error = run.result["error"] or "It is still at work, or died with its command."
            alone = run.result["status"] == "failed" and (baseline.finished or candidate.finished) and parts
            hint = f" The other side finished, so {parts[0]}.impl=checked may show why." if alone else ""
            return Verdict("incomparable", f"The {role}'s status is {run.result['status']}: {error}{hint}")

    if baseline.fingerprint != candidate.fingerprint:
        if "dataset" not in groups:
            return Verdict("incomparable", "The same files were prepared into other data, perhaps by other versions.")
        if "dataset" in parts:  # A pair inside the dataset, such as its features, may agree only within a tolerance.
            return Verdict("different", "From the same files, the dataset's sides built other arrays.", "dataset", 1)

    batches = zip_longest(*([step["batch"] for step in run.steps] for run in (baseline, candidate)))
    if step := next((step for step, (a, b) in enumerate(batches, 1) if a != b), None):
        unrepeatable = (
            "" if "sampler" in groups or baseline.commit != candidate.commit else ", though both runs have the same one"
        )
        return Verdict("different", f"The sampler gave other batches at step {step}{unrepeatable}.", "sampler", step)

    if baseline.fingerprint != candidate.fingerprint:
        return _judge_drift(baseline, candidate, 1, checked, "The two stores differ")

    n_steps = len(candidate.steps)
    same_weights = baseline.result["weights_sha256"] == candidate.result["weights_sha256"]
    if same_weights and parts and (difference := _other_scores(baseline, candidate)):
        return Verdict(
            "different", f"The same weights score {difference}.", parts[0] if len(parts) == 1 else None, n_steps
        )
    if same_weights and np.array_equal(baseline.curve("loss"), candidate.curve("loss")):
        aside = (
            "" if parts or baseline.commit != candidate.commit else " Both runs trained with the same implementations."
        )
        return Verdict("identical", f"The same batches, losses and final weights over {n_steps} steps.{aside}")

    rtol = _curve_rtol(candidate)
    drift = _first_drift(baseline, candidate, rtol)
    if drift is None:
        scores = _other_scores(baseline, candidate, DOUBTFUL_METRIC_RTOL)
        doubt = f" But evaluation is not checked, and the runs score {scores}." if scores else ""
        return Verdict(
            "equivalent", f"Loss and gradient norm agree within {rtol:g} at each of steps 1-{n_steps}.{doubt}"
        )
    return _judge_drift(baseline, candidate, drift, checked, f"The curves drift from step {drift}")


def _other_scores(a: Run, b: Run, rtol: float = METRIC_RTOL) -> str | None:
    """No check sees evaluation, but a fault there shows in the metrics. Rounding moves those by far less than this."""
    for name, value in a.result["metrics"].items():
        other = b.result["metrics"].get(name)
        is_headline = name.split("/", 1)[1] in a.result["headline_metrics"]
        if is_headline and None not in (value, other) and not math.isclose(value, other, rel_tol=rtol):
            return f"{name} {value:.4g} on one side and {other:.4g} on the other"
    return None


def _judge_drift(baseline: Run, candidate: Run, drift: int, checked: list[Run], opening: str) -> Verdict:
    parts = differing_parts(baseline, candidate)
    if baseline.commit != candidate.commit and baseline.machine == candidate.machine and not parts:
        if drift == 1:
            return Verdict("different", "The two commits give another loss or gradient at the first step.", step=1)
        advice = (
            "Only a check on equal inputs can tell: make the old and the new code a pair, or use fastexp.check_pair."
        )
        return Verdict("unsettled", f"{opening}, between two commits. {advice}", step=drift)
    if not parts:
        if machine := [key for key, value in baseline.machine.items() if candidate.machine[key] != value]:
            return Verdict("incomparable", f"{opening}, and the runs differ not in impl but in {', '.join(machine)}.")
        return Verdict("unsettled", f"{opening} with the same implementations: the run does not repeat.", step=drift)

    attempts = [run for run in checked if all(run.impls.get(part) == "checked" for part in parts)]
    for run in attempts:
        if run.finished and run.result["checks"]["steps"][0][1] >= drift and _repeats(run, candidate, drift):
            given = [
                f"check.{key}={value:g}" for key in ("rtol", "atol") if (value := run.config["check"][key]) is not None
            ]
            cause = f"stay within {' and '.join(given)} at each step" if given else "only by rounding"
            evidence = describe_checks(run.result["checks"])
            return Verdict("equivalent", f"{opening}, but {cause}: on equal inputs, {evidence}.")

    settlement = Settlement.plan(baseline, candidate, drift)
    problem = "there is no checked run"
    if attempts:
        error = attempts[-1].result["error"]
        problem = (
            f"the checked run failed ({error})"
            if error
            else "the checked run does not repeat and check it up to that step"
        )
    reason = f"{opening}, and {problem}. To settle it, run this and compare again: {settlement.command}"
    return Verdict("unsettled", reason, step=drift, settlement=settlement)


def describe_checks(checks: dict[str, Any]) -> str:
    spans = " and ".join(f"{first}-{last}" if first < last else f"{first}" for first, last in checks["steps"])
    sparse = f", one in every {checks['every']}" if checks["every"] > 1 else ""
    pairs = "; ".join(f"{part}: {pair['checks']} checks, {pair['ties']} ties" for part, pair in checks["pairs"].items())
    return f"both sides agree at steps {spans}{sparse} ({pairs})"


def _repeats(checked: Run, candidate: Run, step: int) -> bool:
    """A checked run speaks for the candidate only if it ran the same code. Where it should repeat it, that shows."""
    should_repeat = checked.sides == candidate.sides and checked.machine == candidate.machine
    if not should_repeat or not candidate.config["trainer"]["deterministic"] or candidate.machine["device"] != "cpu":
        return True
    return (_first_drift(checked, candidate, _curve_rtol(candidate)) or step + 1) > step


def _curve_rtol(run: Run) -> float:
    """A looser `check.rtol` does not apply: parted curves only call for a checked run, which is the better judge."""
    rtol = run.config["check"]["rtol"]
    return CURVE_RTOL if rtol is None else min(float(rtol), CURVE_RTOL)


def _first_drift(a: Run, b: Run, rtol: float) -> int | None:
    n_steps = min(len(a.steps), len(b.steps))
    expected, found = (np.stack([run.curve("loss"), run.curve("grad_norm")])[:, :n_steps] for run in (a, b))
    close = np.isclose(found, expected, rtol=rtol, atol=CURVE_ATOL * rtol / CURVE_RTOL, equal_nan=True).all(0)
    return None if close.all() else int(close.argmin()) + 1
