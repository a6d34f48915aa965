"""Comparing two scripts in one mode: pairing their parameters, settling their random draws, and measuring noise."""

import math
from dataclasses import dataclass, replace

from fastexp.ab.layout import Layout, Outlines, outlines_of, why_no_redraw
from fastexp.ab.processes import Refused
from fastexp.ab.recorder.settings import Mode, Settings
from fastexp.ab.rule import Limits, Noise, Rule
from fastexp.ab.sources import Source, Unrecorded
from fastexp.ab.steps import Step
from fastexp.report.verdicts import Verdict
from fastexp.support.errors import listing

EPS = {"float64": 2.0**-52, "float32": 2.0**-23, "tfloat32": 2.0**-10, "float16": 2.0**-10, "bfloat16": 2.0**-7}
FLOORS = {"float64": 1e-10, "float32": 5e-5}
FLIPPING_ULPS = 100
"""In float32 and float64, a probe moves each weight up to so far. It then flips most ReLUs that B's rounding flips."""
FLOAT64_FLOOR_WITH_LEAKS = 1e-6
WHAT_A_STEP_IS = (
    "A step is a backward pass, and then a change to a module's parameters. The script must run in a Python that gets "
    "this environment's PYTHONPATH."
)


@dataclass
class Outcome:
    mode: Mode
    a: list[Step]
    b: list[Step]
    rule: Rule
    finding: Verdict | None
    precision: str
    is_at_start: bool = False
    """The finding is about which parameters there are, or their first values."""

    @property
    def at_finding(self) -> tuple[Step, Step]:
        k = min((self.finding and self.finding.step) or 1, len(self.a), len(self.b)) - 1
        return self.a[k], self.b[k]

    @property
    def draws_differ(self) -> bool:
        """Whether other random numbers could explain the finding."""
        if not self.finding or self.is_at_start or self.finding.component in ("settings", "update"):
            return False
        a, b = self.at_finding
        if a["n_workers"] != b["n_workers"] and self.finding.component in ("data", "evaluation"):
            return True
        facts = [[(rank.get("drawn"), rank.get("random_state")) for rank in step.ranks] for step in (a, b)]
        # On a GPU, dropout's masks also depend on the dtype.
        is_unlike = facts[0] != facts[1] or a["dtypes"] != b["dtypes"] or a["compiles"] != b["compiles"]
        return is_unlike and any(step["drawing"] or (step["drawn"] or {}).get("dropouts") for step in (a, b))


def probe_of(mode: Mode, precision: str) -> Mode:
    if mode.dtype == "float64" and not mode.n_free:
        return mode._replace(shake=EPS["float32"])
    return mode._replace(shake=EPS[precision] * (FLIPPING_ULPS if precision in FLOORS else 0.5))


def precision_of(mode: Mode, *dtypes: str) -> str:
    return mode.dtype or max(["float32", *(name for name in dtypes if name in EPS)], key=EPS.__getitem__)


class Comparer:
    def __init__(self, a: Source, b: Source) -> None:
        self.a, self.b = a, b
        self.allowed: list[str] = []
        """Dtypes whose rounding B is allowed, beside those that the runs show."""
        self.redrawn: dict[str, None] = {}
        """The parameters whose first values are other draws from the same distribution."""
        self._layout: Layout | None = None

    def compare(self, mode: Mode, n_steps: int, budget_s: float | None = None) -> Outcome:
        """With the mode's draws. If the finding may come from other random numbers, no probe is run."""
        a = self.a.steps(mode, n_steps, budget_s)
        settings = Settings(mode, sum(step.number is not None for step in a) + (bool(a) and not a[-1].number))
        outcome, settings = self._start(a, settings)
        if not outcome.finding or outcome.is_at_start or outcome.finding.component == "settings":
            return outcome
        if mode.draws == "real" and outcome.draws_differ:
            return outcome
        probe, b = probe_of(mode, outcome.precision), outcome.b
        outcome = self._judge(mode, a, b, self.a.noise(probe, len(b)))
        if not outcome.finding and len(b) < len(a) and not outcome.rule.n_blind:
            outcome = self._judge(mode, a, self.b.run(settings), self.a.noise(probe, len(a)))
        return outcome

    def _start(self, a: list[Step], settings: Settings) -> tuple[Outcome, Settings]:
        """Run B. Run it again if its parameters turn out to need A's layout, or A's first values."""
        mode, ours = settings.mode, outlines_of(a)
        if self._layout:
            settings = settings._replace(pieces=self._layout.pieces)
        while True:
            b = self._run_b(a, settings)
            if not (a and b):
                raise Refused(f"No training step was seen in {'B' if a else 'A'}. {WHAT_A_STEP_IS}")
            if not settings.pieces:
                self._layout = Layout({name: x for name, x in ours.items() if x.step <= len(b)}, outlines_of(b))
                if pieces := self._layout.pieces:
                    settings = settings._replace(pieces=pieces)
                    continue
            outcome = self._judge(mode, a, b)
            finding, needs_weights = self._judge_start(outcome, a[: len(b)], b)
            if finding:
                return replace(outcome, finding=finding, is_at_start=True), settings
            if not needs_weights or settings.loads_weights:
                return replace(outcome, finding=self._with_doubts(outcome.finding)), settings
            if self.a.space is None:
                raise Unrecorded
            folder = str(self.a.space.new_folder())
            self.a.run(Settings(mode, max(x.step for x in ours.values()), saves_weights=folder))
            settings = settings._replace(loads_weights=folder)

    def _run_b(self, a: list[Step], settings: Settings) -> list[Step]:
        """It is stopped one step after a difference that is too large for a probe to explain, or in float64 any."""
        seen: list[Step] = []
        rule, stops_at = None, math.inf

        def stop(step: Step) -> bool:
            nonlocal rule, stops_at
            seen.append(step)
            rule = rule or Rule(self._limits(settings.mode, a, seen)[0]._replace(has_ties=False))
            found = rule.judge_step(a[len(seen) - 1], step) if len(seen) < min(stops_at, len(a) + 1) else None
            is_clear = settings.mode.n_free or (rule.largest_error > 0.5 and len(seen) == 1)
            if found and found.name == "different" and is_clear:
                stops_at = len(seen) + 1
            return len(seen) >= stops_at

        return self.b.run(settings, stop) if a else []

    def _limits(self, mode: Mode, a: list[Step], b: list[Step]) -> tuple[Limits, str]:
        dtypes = [*a[-1]["dtypes"], *b[-1]["dtypes"]]
        precision = precision_of(mode, *dtypes, *self.allowed)
        weights = precision_of(mode, *(outline["dtype"] for step in (a[0], b[0]) for outline in step["outlines"] or ()))
        if mode.dtype == "float64" and not mode.n_free:
            return Limits(FLOAT64_FLOOR_WITH_LEAKS, 20, EPS[weights], True), precision
        limit = 20 if precision in FLOORS else 6
        return Limits(FLOORS.get(precision, EPS[precision]), limit, EPS[weights], precision != "float64"), precision

    def _judge(self, mode: Mode, a: list[Step], b: list[Step], noise: Noise | None = None) -> Outcome:
        limits, precision = self._limits(mode, a, b)
        rule = Rule(limits, noise)
        finding = rule.judge(a, b)
        return Outcome(mode, a, b, rule, self._with_doubts(finding) if noise else finding, precision)

    def _judge_start(self, outcome: Outcome, a: list[Step], b: list[Step]) -> tuple[Verdict | None, bool]:
        """Also returns whether B needs A's first values: other draws from the same distribution are no difference."""
        ours, theirs = outlines_of(a), outlines_of(b)
        if found := _judge_unpaired(ours, theirs, [*a, *b]):
            return found, False
        needs_weights, starts = False, [(next(iter(x.values())).facts["random_state"], list(x)) for x in (ours, theirs)]
        for name, x, y in ((name, x, theirs[name]) for name, x in ours.items() if name in theirs):
            error, size = x.fingerprint.distance(y.fingerprint), math.sqrt(x.fingerprint.squares)
            outcome.rule.is_exact &= not error
            if not error > outcome.rule.limits.floor * size:
                continue
            needs_weights = True
            if error <= max(1e-4, *(EPS[name] for step in (a[0], b[0]) for name in step["casts"]), 0) * size:
                continue
            sentence = why_no_redraw(x, y)
            if not sentence and starts[0] == starts[1] and not (self._layout and self._layout.pieces):
                sentence = "its values differ, though both scripts have drawn the same random numbers"
            if sentence:
                found = Verdict("different", f"When {name} is first seen, {sentence}.", "initialisation", x.step)
                return self._with_doubts(found), False
            if x.facts["is_fixed"] or y.facts["is_fixed"]:
                sentence = f"{name} is frozen or loaded, but has other values in B. Load the same ones in both."
                return Verdict("unsettled", sentence, "initialisation", x.step), False
            self.redrawn[name] = None
        return None, needs_weights

    def _with_doubts(self, found: Verdict | None) -> Verdict | None:
        """A difference may come from the check's own assumptions."""
        guessed = self._layout.guessed if self._layout else []
        if not found or found.name != "different":
            return found
        if found.component == "data" and self.redrawn:
            doubt = "B also draws other first weights, which moves its generator. Seed it again after making the model."
        elif guessed and found.step == 1 and found.component in ("initialisation", "forward", "loss", "gradient"):
            pairs = listing([" with ".join(map(" + ".join, link.names)) for link in guessed], 2)
            doubt = f"But only their order paired {pairs}. Give those equal names or equal first values."
        else:
            return found
        return doubted(found, doubt)


def doubted(found: Verdict, doubt: str) -> Verdict:
    return replace(found, name="unsettled", reason=f"{found.reason} {doubt}")


def _judge_unpaired(ours: Outlines, theirs: Outlines, steps: list[Step]) -> Verdict | None:
    """A parameter that only one side has is no difference, unless it is trained."""
    lone = [[name for name in own if name not in other] for own, other in ((ours, theirs), (theirs, ours))]
    trained = {place.name: step.number for step in steps[::-1] for place in step.of("update")}
    for side, own, others in (("A", lone[0], theirs), ("B", lone[1], ours)):
        names = [name for name in own if name in trained]
        if not names:
            continue
        number, names = trained[names[0]], [name.removeprefix("B's ") for name in names]
        if twin := next((twin for twin, x in others.items() if names[0] in x.facts["tied"]), None):
            return Verdict("different", f"{names[0]} is tied to {twin}, but not in {side}.", "gradient", number)
        if all(lone) or names[0].startswith("parameter "):
            return Verdict("unsettled", f"Neither names, values nor shapes pair {side}'s {listing(names, 4)}.")
        return Verdict("different", f"Only {side} has and trains {listing(names, 4)}.", "gradient", number)
    return None
