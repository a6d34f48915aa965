"""From the rounds of a lockstep run to a verdict, with what it covers and what it does not."""

import math
import statistics
import time
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from fastexp.ab.gaps import Measured, measure
from fastexp.ab.layout import Link
from fastexp.ab.lockstep import Lockstep, Round
from fastexp.ab.processes import Failed, Refused, Script, Workspace
from fastexp.ab.rule import Rule
from fastexp.parity.values import coarsest, dtype_name
from fastexp.report.verdicts import Verdict
from fastexp.support.errors import listing
from fastexp.support.terminal import progress

MOST_STEPS, FEWEST_STEPS, BUDGET_S = 200, 20, 120.0
"""Unless the user says how many steps to check."""
AS_WRITTEN_SHARE, AS_WRITTEN_STEPS = 0.25, 5
MOST_BLIND = 0.2
INITIAL_SIGMAS, FEWEST_VALUES = 6.0, 4


@dataclass
class Side:
    """What the report and the timed runs need to know of a script."""

    losses: list[float] = field(default_factory=list)
    ticks: list[int] = field(default_factory=list)
    """How many backward passes and optimizer steps had run by the end of each step."""
    evaluates: list[bool] = field(default_factory=list)
    n_parameters: int = 0
    n_ranks: int = 1
    error: str | None = None


def check(
    scripts: tuple[Script, Script], space: Workspace, n_steps: int | None, precision: torch.dtype
) -> tuple[Verdict, tuple[Side, Side]]:
    """First in float32, where small faults show, and then as written if either script asks for less precision."""
    first = _Pass(scripts, space, precision, in_float32=True)
    verdict = first.run(n_steps)
    if not first.lower_precisions:
        return verdict, first.sides
    lower = coarsest(first.lower_precisions)
    verdict = replace(verdict, reason=f"With {dtype_name(lower)} turned off: {verdict.reason}")
    if not verdict.passed:
        return verdict, first.sides

    n_checked = len(first.sides[0].losses)
    second = _Pass(scripts, space, coarsest([precision, lower]), in_float32=False)
    written = second.run(min(max(int(AS_WRITTEN_SHARE * n_checked), AS_WRITTEN_STEPS), n_checked), is_brief=True)
    for side, other in zip(first.sides, second.sides, strict=True):
        side.error = other.error
    name = "equivalent" if written.passed and written.name != verdict.name else written.name
    return replace(written, name=name, reason=f"{verdict.reason} As written: {written.reason}"), first.sides


class _Pass:
    def __init__(
        self, scripts: tuple[Script, Script], space: Workspace, precision: torch.dtype, *, in_float32: bool
    ) -> None:
        self.sides = Side(), Side()
        self.lower_precisions: set[torch.dtype] = set()
        self._scripts, self._rule = scripts, Rule()
        self._lockstep = Lockstep(*scripts, space, precision, in_float32=in_float32)
        self._redrawn: list[str] = []
        """The parameters whose initial values are other draws from the same distribution."""
        self._has_clipped = self._has_ended = self._has_overflowed = False

    def run(self, n_steps: int | None, *, is_brief: bool = False) -> Verdict:
        try:
            with self._lockstep:
                verdict = self._follow(n_steps)
        except Refused as refusal:
            verdict = Verdict("unsettled", str(refusal))
        except Failed as failure:
            self.sides[self._scripts.index(failure.script)].error = str(failure)
            verdict = Verdict("incomparable", str(failure))
        # A step that was still waiting to be judged came before whatever ended the run.
        if not (verdict and verdict.step and verdict.step <= self._rule.n_steps):
            verdict = self._rule.finish() or verdict
        return self._with_doubts(verdict) if verdict else self._conclude(is_brief)

    def _follow(self, n_steps: int | None) -> Verdict | None:
        deadline = math.inf
        with progress("Checking", n_steps or MOST_STEPS) as advance:
            for number, found in enumerate(self._lockstep, 1):
                self._rule.is_half = self._lockstep.precision.itemsize < 4
                if any(ranks[0]["overflowed"] for ranks in (found.a, found.b, *found.probes) if ranks):
                    self._has_overflowed = True
                    return None
                if verdict := self._judge_ending(number, found) or self._judge_parameters(number, found):
                    return verdict
                self._has_ended = not found.has_stepped[0]
                if all((found.a, found.b, *found.probes)):
                    measured = measure(number, found, self._lockstep)
                    self._record(found, measured)
                    if verdict := self._rule.add(measured):
                        return verdict
                advance(1, "")
                deadline = min(deadline, time.monotonic() + BUDGET_S)  # It starts once the scripts have.
                is_late = n_steps is None and number >= FEWEST_STEPS and time.monotonic() > deadline
                if number == (n_steps or MOST_STEPS) or is_late:
                    break
        return None

    def _record(self, found: Round, measured: Measured) -> None:
        self._has_clipped |= any(measured.clips)
        for side, ranks, loss in zip(self.sides, (found.a, found.b), measured.losses, strict=True):
            if name := ranks[0]["lower_precision"]:
                self.lower_precisions.add(getattr(torch, name))
            if found.has_stepped[0]:
                side.losses.append(loss)
                side.ticks.append(ranks[0]["n_ticks"])
                side.evaluates.append(any(key[0] == "evaluation" for key in ranks[0]["sketches"]))
                side.n_ranks = len(ranks)
                side.n_parameters = max(side.n_parameters, sum(x.numel() for x in ranks[0]["updates"].values()))

    def _judge_ending(self, number: int, found: Round) -> Verdict | None:
        a, b, *probes = found.has_stepped
        if number == 1 and not (a and b):
            who = "A and B" if a == b else "AB"[a]
            return Verdict(
                "unsettled",
                f"No training step was seen in {who}. A step is a backward pass, and then a change to a module's "
                "parameters. The script must run in a Python that gets this environment's PYTHONPATH.",
            )
        if probes != [a, a]:
            return Verdict(
                "unsettled", f"A does not repeat itself: after step {number - 1:,}, only some of its runs end."
            )
        if a != b:
            sentence = f"{'AB'[a]} ends after step {number - 1:,}, but {'AB'[b]} trains on."
            return Verdict("different", sentence, "data", number)
        return None

    def _judge_parameters(self, number: int, found: Round) -> Verdict | None:
        layout = self._lockstep.layout
        lone = [
            [name for name in {**ranks[0]["gradients"], **ranks[0]["updates"]} if name in unpaired] if ranks else []
            for ranks, unpaired in zip((found.a, found.b), layout.unpaired, strict=True)
        ]
        if any(lone) and all(layout.unpaired):
            both = "A's {} with B's {}".format(*(listing([*side], 4) for side in layout.unpaired))
            return Verdict("unsettled", f"Neither names, values nor shapes pair {both}, so B cannot take A's weights.")
        for name, names in zip("AB", lone, strict=True):
            if names:
                return Verdict("different", f"Only {name} has and trains {listing(names, 4)}.", "gradient", number)
        return next(filter(None, (self._judge_start(number, *met) for met in found.met)), None)

    def _judge_start(self, number: int, link: Link, expected: Tensor, found: Tensor) -> Verdict | None:
        """Other draws from the same distribution are no difference, if B makes its layers in another way."""
        lockstep = self._lockstep
        if expected.dtype == found.dtype and torch.equal(expected, found):
            return None
        self._rule.is_exact = False
        a, b = ((x.abs() if x.is_complex() else x).flatten().double() for x in (expected, found))
        if (a - b).norm() <= max(1e-4, torch.finfo(lockstep.precision).eps) * a.norm():
            return None
        sentence = _why_no_redraw(a, b)
        if not sentence and not lockstep.may_draw_other_weights:
            sentence = "its values differ, though both scripts have drawn the same random numbers"
        if sentence:
            return Verdict("different", f"When {link} is first seen, {sentence}.", "initialisation", number)
        if any(fixed & {*names} for fixed, names in zip(lockstep.fixed, link.names, strict=True)):
            sentence = f"{link} is frozen or loaded, but has other values in B. Load the same ones in both"
            return Verdict("unsettled", f"{sentence}.", "initialisation", number)
        self._redrawn.append(str(link))
        return None

    def _with_doubts(self, verdict: Verdict) -> Verdict:
        """A difference may come from the check's own assumptions."""
        guessed = self._lockstep.layout.guessed
        if verdict.name != "different":
            return verdict
        if verdict.component == "data" and self._redrawn:
            doubt = (
                "B also draws other initial weights, which moves its generator. Seed it again after making the model."
            )
        elif guessed and verdict.step == 1 and verdict.component in ("initialisation", "forward", "loss", "gradient"):
            pairs = listing([f"{link} with {' + '.join(link.names[1])}" for link in guessed], 2)
            doubt = f"But only their order paired {pairs}. Give those equal names or equal initial values."
        else:
            return verdict
        return replace(verdict, name="unsettled", reason=f"{verdict.reason} {doubt}")

    def _conclude(self, is_brief: bool) -> Verdict:
        rule, n_steps = self._rule, len(self.sides[0].losses)
        if self._has_overflowed and not n_steps:
            return Verdict("unsettled", "A GradScaler skipped the first step. Lower its init_scale, or use bfloat16.")
        if rule.n_blind > MOST_BLIND * n_steps:
            return Verdict(
                "unsettled",
                f"At {rule.n_blind:,} of {n_steps:,} steps, A's gradient is not finite, or its own reruns are too far "
                "from it to show any fault. Seed every generator that it makes, such as np.random.default_rng().",
            )
        if 2 * rule.n_lost > n_steps:
            return Verdict(
                "unsettled",
                f"At {rule.n_lost:,} of {n_steps:,} steps, B's update is off by more than half its size. Rounding the "
                f"weights to {dtype_name(self._lockstep.weights_dtype)} explains that, but B may not learn as A does.",
                "update",
            )
        if not rule.resolutions:
            return Verdict("unsettled", f"In {n_steps:,} step(s), A never had a gradient other than zero.")
        steps = f"all {n_steps:,} steps" if self._has_ended else f"the first {n_steps:,} steps"
        sentences = [f"B follows A {'bit for bit' if rule.is_exact else 'within rounding'} at {steps}."]
        if not rule.is_exact:
            sentences.append(
                f"An error of about {statistics.median(rule.resolutions):.0e} of the gradient would have shown."
            )
        if self._has_overflowed:
            sentences.append("The check ended there, since a GradScaler skipped a step.")
        if rule.n_blind:
            sentences.append(f"At {rule.n_blind:,} step(s), rounding would have hidden any fault.")
        if not is_brief:
            sentences += self._coverage()
        return Verdict("identical" if rule.is_exact else "equivalent", " ".join(sentences))

    def _coverage(self) -> list[str]:
        rule, sentences = self._rule, []
        if rule.n_evaluations:
            sentences.append(f"Evaluation agrees {rule.n_evaluations:,} time(s).")
        if 2 * rule.n_swamped > rule.n_steps:
            sentences.append("The updates are too small beside their rounding to show a fault.")
        if self._redrawn:
            sentences.append(f"B draws other initial values for {listing(self._redrawn, 2)}, and was given A's.")
        seen = {"evaluation": rule.n_evaluations, "clipping": self._has_clipped, "later steps": self._has_ended}
        unseen = [name for name, was_seen in seen.items() if not was_seen]
        return [*sentences, *list(rule.notes)[:6], *([f"Not seen: {', '.join(unseen)}."] if unseen else [])]


def _why_no_redraw(a: Tensor, b: Tensor) -> str | None:
    """Why two flat tensors are not independent draws from one distribution."""
    if len(a) < FEWEST_VALUES:  # Too few to tell. But no layer draws its bias beyond 1, or as a round number.
        is_chosen = any(x.abs().max() >= 1 or torch.allclose(x, x.round(decimals=3), 1e-6, 0) for x in (a, b))
        return f"it starts with {b[0]:.4g} in B, but {a[0]:.4g} in A" if is_chosen else None
    spread_a, spread_b, margin = a.std(), b.std(), INITIAL_SIGMAS / math.sqrt(len(a))
    has_other_mean = abs(a.mean() - b.mean()) > margin * math.hypot(spread_a, spread_b)
    if has_other_mean or not abs((spread_b / spread_a).log()) <= 2 * margin:
        ours, theirs = (f"{x.mean():.3g} and {x.std():.3g}" for x in (a, b))
        return f"its mean and spread are {theirs} in B, but {ours} in A"
    if margin < 0.5 and torch.corrcoef(torch.stack([a, b]))[0, 1] > 0.5:
        return f"B's is an altered copy of A's, off by {(a - b).norm() / a.norm():.2g} of its norm"
    return None
