"""From two scripts to a verdict: which modes they are compared in, and what a pass does and does not cover."""

import math
import statistics
from contextlib import suppress
from dataclasses import dataclass, replace

from fastexp.ab.layout import Layout, Outlines, outlines_of, why_no_redraw
from fastexp.ab.processes import Failed, Refused
from fastexp.ab.recorder.settings import Mode, RecorderSettings
from fastexp.ab.rule import SEED_IT, Noise, NoiseLimits, StepJudge
from fastexp.ab.sources import StepSource, Unrecorded
from fastexp.ab.steps import Step
from fastexp.support.errors import listing
from fastexp.verdict import Verdict

# Comparing two scripts in one mode: pairing their parameters, settling their random draws, and measuring noise.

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
class ModeOutcome:
    mode: Mode
    a: list[Step]
    b: list[Step]
    rule: StepJudge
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
    def __init__(self, a: StepSource, b: StepSource) -> None:
        self.a, self.b = a, b
        self.allowed: list[str] = []
        """Dtypes whose rounding B is allowed, beside those that the runs show."""
        self.redrawn: dict[str, None] = {}
        """The parameters whose first values are other draws from the same distribution."""
        self._layout: Layout | None = None

    def compare(self, mode: Mode, n_steps: int, budget_s: float | None = None) -> ModeOutcome:
        """Compare with the mode's draws. If the finding may come from other random numbers, no probe is run."""
        a = self.a.steps(mode, n_steps, budget_s)
        settings = RecorderSettings(mode, sum(step.number is not None for step in a) + (bool(a) and not a[-1].number))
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

    def _start(self, a: list[Step], settings: RecorderSettings) -> tuple[ModeOutcome, RecorderSettings]:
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
            self.a.run(RecorderSettings(mode, max(x.step for x in ours.values()), saves_weights=folder))
            settings = settings._replace(loads_weights=folder)

    def _run_b(self, a: list[Step], settings: RecorderSettings) -> list[Step]:
        """Run B until a step after a difference that is too large for a probe to explain, or in float64 any."""
        seen: list[Step] = []
        rule, stops_at = None, math.inf

        def stop(step: Step) -> bool:
            nonlocal rule, stops_at
            seen.append(step)
            rule = rule or StepJudge(self._limits(settings.mode, a, seen)[0]._replace(has_ties=False))
            found = rule.judge_step(a[len(seen) - 1], step) if len(seen) < min(stops_at, len(a) + 1) else None
            is_clear = settings.mode.n_free or (rule.largest_error > 0.5 and len(seen) == 1)
            if found and found.name == "different" and is_clear:
                stops_at = len(seen) + 1
            return len(seen) >= stops_at

        return self.b.run(settings, stop) if a else []

    def _limits(self, mode: Mode, a: list[Step], b: list[Step]) -> tuple[NoiseLimits, str]:
        dtypes = [*a[-1]["dtypes"], *b[-1]["dtypes"]]
        precision = precision_of(mode, *dtypes, *self.allowed)
        weights = precision_of(mode, *(outline["dtype"] for step in (a[0], b[0]) for outline in step["outlines"] or ()))
        if mode.dtype == "float64" and not mode.n_free:
            return NoiseLimits(FLOAT64_FLOOR_WITH_LEAKS, 20, EPS[weights], True), precision
        limit = 20 if precision in FLOORS else 6
        return NoiseLimits(
            FLOORS.get(precision, EPS[precision]), limit, EPS[weights], precision != "float64"
        ), precision

    def _judge(self, mode: Mode, a: list[Step], b: list[Step], noise: Noise | None = None) -> ModeOutcome:
        limits, precision = self._limits(mode, a, b)
        rule = StepJudge(limits, noise)
        finding = rule.judge(a, b)
        return ModeOutcome(mode, a, b, rule, self._with_doubts(finding) if noise else finding, precision)

    def _judge_start(self, outcome: ModeOutcome, a: list[Step], b: list[Step]) -> tuple[Verdict | None, bool]:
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
        # A difference may come from the check's own assumptions.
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
    # A parameter that only one side has is no difference, unless it is trained.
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


MOST_STEPS, BUDGET_S = 200, 40.0
"""Unless the user says how many steps to check. The budget is for A's steps in float64."""
IN_FLOAT64, AS_WRITTEN, UNPINNED = Mode("float64", n_free=20), Mode(), 1 << 30
FEWEST_WRITTEN, SCALER_STEPS = 5, 16
FAINT, FAINT_WITH_CONSTANTS = 3e-7, 1e-3
"""Smaller differences in float64 may come from a number, or a table of them, that is rounded to float32."""
MOST_BLIND, COARSEST, MOST_LOST = 0.2, 0.05, 0.5


class Check:
    """`run()` gives the verdict. `shown` then holds the steps that the report shows."""

    def __init__(self, a: StepSource, b: StepSource, n_steps: int | None, precision: str | None = None) -> None:
        self.shown: tuple[list[Step], list[Step]] = [], []
        self.failure: Failed | None = None
        self._comparer, self._notes = Comparer(a, b), dict[str, None]()
        self._comparer.allowed += [precision] if precision else []
        self._n_steps, self._budget_s = n_steps or MOST_STEPS, None if n_steps else BUDGET_S

    def run(self) -> Verdict:
        try:
            return self._run()
        except Refused as refusal:
            return Verdict("unsettled", str(refusal))
        except Failed as failure:
            self.failure = failure
            return Verdict("incomparable", str(failure))

    def _run(self) -> Verdict:
        # The short pass as written comes first, so that a plain fault or a crash costs no long run in float64.
        n_written = _n_written(self._n_steps)
        written = self._as_written(AS_WRITTEN, n_written)
        if written.finding and written.is_at_start:
            return written.finding
        if written.rule.n_skipped:
            written = self._as_written(written.mode, min(n_written + SCALER_STEPS, self._n_steps))
        wrong_at = written.finding.step if written.finding and written.finding.name == "different" else None
        wide, obstacle = self._widened(min(wrong_at + 1, self._n_steps) if wrong_at else self._n_steps, written)
        if wide and wide.finding and (wide.finding.name == "different" or not wrong_at):
            return wide.finding
        if wide and wrong_at and wide.precision == "float64" and wide.rule.is_unrepeatable:
            # As written, the limit comes from one rerun, which may have fallen close to A by chance.
            return Verdict("unsettled", f"In float64, B is no further from A than A's own rerun. {SEED_IT}")
        if wide and written.finding:  # Casts by hand show only in float64, and B may round as A does.
            self._comparer.allowed += wide.a[-1]["casts"]
            mode = written.mode
            if wide.mode.draws != "real":  # Equally many draws can fall on other elements, which float64 has seen.
                mode = mode._replace(draws="by_feature" if _has_noise(wide) else "constant")
            if mode != written.mode or precision_of(mode, *wide.a[-1]["casts"], written.precision) != written.precision:
                written = self._as_written(mode, n_written)
            if not written.finding:
                wide, obstacle = self._widened(self._n_steps, written)
            if wide and wide.finding and not written.finding:
                return wide.finding
        if not wide and not written.finding:
            written = self._as_written(written.mode, self._n_steps)
            self._notes[f"{obstacle} So the run as written decides."] = None
        if written.finding:
            agreed = f"The scripts agree in {wide.precision}, but not as written. " if wide else ""
            return replace(written.finding, reason=agreed + written.finding.reason)
        return self._conclude(wide, written)

    def _as_written(self, mode: Mode, n_steps: int) -> ModeOutcome:
        budget_s = self._budget_s and self._budget_s / (1 if n_steps == self._n_steps else 8)
        outcome = self._compare(mode, n_steps, budget_s)
        if outcome.draws_differ and mode.draws == "real":
            outcome = self._compare(mode._replace(draws="constant"), n_steps, budget_s)
        outcome = self._unless_pinning_interferes(outcome, FEWEST_WRITTEN)
        self.shown = outcome.a, outcome.b
        return outcome

    def _widened(self, n_steps: int, written: ModeOutcome) -> tuple[ModeOutcome | None, str]:
        """Compare in float64, or failing that in float32, if the scripts are coarser."""
        # Also say why float64 cannot decide.
        outcome, obstacle = self._in_mode(IN_FLOAT64, n_steps, written)
        if not outcome and written.precision != "float32":
            outcome = self._in_mode(Mode("float32"), n_steps, written)[0]
            self._notes |= {obstacle: None} if outcome else {}
        return outcome, obstacle

    def _in_mode(self, mode: Mode, n_steps: int, written: ModeOutcome) -> tuple[ModeOutcome | None, str]:
        try:
            outcome = self._with_equal_draws(mode, n_steps, has_other_draws=written.mode.draws != "real")
            outcome = self._unless_pinning_interferes(outcome, n_steps)
            if mode == IN_FLOAT64 and _is_faint(outcome):
                outcome = self._compare(outcome.mode._replace(n_free=0), n_steps, self._budget_s)
                self._notes["Numbers that are rounded to float32 outside torch limit how closely they agree."] = None
        except Failed as failure:
            return None, f"Float64 cannot be used: {str(failure).rstrip('.: ')}."
        except Unrecorded:
            return None, "The baseline lacks the run in float64 that B needs."
        if outcome.finding and any(step["reads_memory"] for step in outcome.at_finding):
            return None, "Float64 cannot be used, since a script passes a tensor's address to other code."
        self.shown = outcome.a, outcome.b
        return outcome, ""

    def _with_equal_draws(self, mode: Mode, n_steps: int, has_other_draws: bool) -> ModeOutcome:
        """Real draws come first, since only they show whether masks are replayed, and whether they ever change."""
        real = self._compare(mode, 2 if has_other_draws else n_steps, self._budget_s)
        if has_other_draws and not real.finding:
            real = self._compare(mode, n_steps, self._budget_s)
        if not real.draws_differ:
            return real
        if fault := _fault_in_draws(real):
            return replace(real, finding=fault)
        varied = outcome = self._compare(mode._replace(draws="by_feature"), n_steps, self._budget_s)
        a, b = (_drawn(step) for step in varied.at_finding)
        if varied.finding and a[0] and b[0] and a[0].keys() != b[0].keys():  # The layouts may have other last axes.
            outcome = self._compare(mode._replace(draws="constant"), n_steps, self._budget_s)
            if not outcome.finding and sum(a[0].values()) != sum(b[0].values()):
                return _doubted(varied, "Dropout gets tensors of other widths, as if it had moved across a layer.")
        if outcome.finding and a[1] != b[1] and all(map(any, (a, b))):
            return _doubted(outcome, "The scripts draw by other means. Check that with fastexp.check_distribution.")
        sentence = "The scripts draw other random numbers, so dropout's masks and other noise were not compared: "
        self._notes[f"{sentence}only their rates and places were."] = None
        return outcome

    def _unless_pinning_interferes(self, outcome: ModeOutcome, n_steps: int) -> ModeOutcome:
        # Weights are pinned inside the optimizer's step. So work that has moved into or out of it sees other ones.
        found, mode = outcome.finding, outcome.mode
        if not found or (found.step or 0) < mode.n_free or outcome.is_at_start or found.component == "data":
            return outcome
        is_derived = found.component == "evaluation" or outcome.rule.is_average_off
        if not (is_derived or any(step["by_hand"] for step in (*outcome.a, *outcome.b))):
            return outcome
        with suppress(Unrecorded):
            free = self._compare(mode._replace(n_free=UNPINNED), max(n_steps, found.step or 0), self._budget_s)
            if not free.finding and not free.rule.n_blind and len(free.b) >= (found.step or 0):
                return free
        return outcome

    def _compare(self, mode: Mode, n_steps: int, budget_s: float | None) -> ModeOutcome:
        return self._comparer.compare(mode, n_steps, budget_s)

    def _conclude(self, wide: ModeOutcome | None, written: ModeOutcome) -> Verdict:
        main, outcomes = wide or written, [outcome for outcome in (wide, written) if outcome]
        rule, is_exact = main.rule, all(outcome.rule.is_exact for outcome in outcomes)
        notes = [*self._notes, *rule.notes]
        if doubt := _doubt(written, decides=not wide) or (wide and _doubt(wide, decides=True)):
            return Verdict("unsettled", " ".join([doubt, *self._notes]))
        resolution = min(statistics.median(rule.resolutions), COARSEST)
        steps = f"{'the first' if main.a[-1].number else 'all'} {rule.n_steps:,} steps"
        how = "bit for bit" if is_exact else "within rounding"
        steps += f" in {wide.precision}, and at {written.rule.n_steps:,} as written" if wide else ""
        sentences = [f"B follows A {how} at {steps}."]
        sentences += [f"An error of {resolution:.0e} of the gradient would have been seen."] * (not is_exact)
        if rule.n_steps > main.mode.n_free:
            sentences.append(f"After step {main.mode.n_free or 1}, the weights were moved at random and did not learn.")
        if wide and (wide.a[-1]["compiles"] or wide.b[-1]["compiles"]):
            sentences.append(f"In {wide.precision}, compiled code ran eagerly.")
        if rule.n_evaluations:
            sentences.append(f"Evaluation agrees {rule.n_evaluations:,} time(s).")
        if written.rule.n_skipped:
            sentences.append(f"{written.rule.n_skipped:,} step(s) that overflowed were passed over.")
        if redrawn := [*self._comparer.redrawn]:
            sentences.append(f"B draws other first values for {listing(redrawn, 2)}, and was given A's.")
        seen = {"evaluation": rule.n_evaluations, "clipping": any(step["clips"] for step in main.a)}
        unseen = [name for name, was_seen in (seen | {"later steps": not main.a[-1].number}).items() if not was_seen]
        sentences += [*notes, *[f"Not seen: {', '.join(unseen)}."] * bool(unseen)]
        is_identical = is_exact and all(outcome.mode.draws == "real" for outcome in outcomes)
        return Verdict("identical" if is_identical else "equivalent", " ".join(sentences), resolution=resolution)


def record_baseline(a: StepSource, n_steps: int | None) -> list[Step]:
    """Run A in each mode that a later B is likely to need, with its probes. Returns its longest run."""
    n_wide, budget_s = n_steps or MOST_STEPS, None if n_steps else BUDGET_S
    first = a.steps(AS_WRITTEN, min(_n_written(n_wide) + SCALER_STEPS, n_wide), budget_s and budget_s / 8)
    if not first:
        raise Refused(f"No training step was seen. {WHAT_A_STEP_IS}")
    draws = any(step["drawing"] or step["n_workers"] for step in first)
    lengths, casts = {}, []
    try:
        wide = a.steps(IN_FLOAT64, n_wide, budget_s)
        lengths[IN_FLOAT64], casts, n_written = len(wide), wide[-1]["casts"], len(first)
    except Failed:
        n_written = len(a.steps(AS_WRITTEN, n_wide, budget_s))
    if draws:
        lengths |= {mode._replace(draws="by_feature"): n for mode, n in lengths.items()}
        lengths[AS_WRITTEN._replace(draws="constant")] = n_written
    lengths[AS_WRITTEN] = n_written
    for mode, n in lengths.items():
        a.steps(mode, n)
        own = precision_of(mode, *first[-1]["dtypes"])
        coarser = {precision_of(mode, own, name) for name in ("float16", "bfloat16", *casts)}
        for precision in sorted({own, *coarser}, key=EPS.__getitem__):
            a.noise(probe_of(mode, precision), n)
    return a.recordings.get(IN_FLOAT64) or a.recordings[AS_WRITTEN]


def _n_written(n_steps: int) -> int:
    return min(max(n_steps // 4, FEWEST_WRITTEN), n_steps)


def _doubt(outcome: ModeOutcome, *, decides: bool) -> str | None:
    """Say why no finding is still no pass."""
    rule, n_steps = outcome.rule, outcome.rule.n_steps
    if rule.n_blind > MOST_BLIND * n_steps and (decides or outcome.precision == "float32"):
        return (
            f"At {rule.n_blind:,} of {n_steps:,} steps, A's gradient is not finite, or its own rerun is too far from "
            f"it to show any fault. {SEED_IT}"
        )
    if not rule.resolutions and (decides or not rule.n_blind):
        return f"In {n_steps:,} step(s), A never had a gradient other than zero, or a loss scaler skipped them all."
    for place, errors in rule.errors.items():
        error = max(statistics.median_low(errors[k : k + 8]) for k in range(max(len(errors) - 7, 1)))
        kind = "update" if place.kind == "update" else "gradient"
        said = f"The {kind} of {place.name} is off by {error:.0%} in B. Rounding in {outcome.precision} could"
        # Half of the limit is kept for an error that rounding happens to cancel, or that the projections understate.
        if decides and error > COARSEST / 2:
            return f"{said} explain that, but errors of 5% would not have been seen."
        if place.kind == "update" and error > MOST_LOST:
            return f"{said} explain that, but B may not learn as A does."
    return None


def _is_faint(outcome: ModeOutcome) -> bool:
    if not outcome.finding or outcome.is_at_start or outcome.finding.component == "settings":
        return False
    sides = (side[: outcome.finding.step] for side in (outcome.a, outcome.b))
    a, b = ({f"{x:.12g}" for step in side for x in step["constants"] or ()} for side in sides)
    return 0 < outcome.rule.found_error < (FAINT if a == b else FAINT_WITH_CONSTANTS)


def _fault_in_draws(real: ModeOutcome) -> Verdict | None:
    """Find a fault in the random draws that no run without random draws would show."""
    assert real.finding
    if real.rule.draws_on_one_side:
        return real.finding
    faults = [
        (
            not all(step["drawn"]["is_replayed"] for step in side),
            len(side) > 1 and 0 != side[0]["drawn"]["digest"] == side[1]["drawn"]["digest"],
        )
        for side in ([step for step in steps[: len(real.b)] if step.number] for steps in (real.a, real.b))
    ]
    sentences = "draws other random numbers when it recomputes its forward pass", "draws the same masks at each step"
    for stage, sentence, in_a, in_b in zip(("gradient", "forward"), sentences, *faults, strict=True):
        if in_a != in_b:
            return Verdict("different", f"Only {'AB'[in_b]} {sentence}.", stage, real.finding.step)
    return None


def _drawn(step: Step) -> tuple[dict[str, int], set[str]]:
    """Return the elements that went through dropout on all ranks, by width; and the other random operations."""
    ranks = [rank["drawn"] for rank in step.ranks if "drawn" in rank]
    widths = {width: sum(own["dropouts"].get(width, 0) for own in ranks) for own in ranks for width in own["dropouts"]}
    return widths, {name for own in ranks for name in own["noises"]}


def _has_noise(outcome: ModeOutcome) -> bool:
    return any(_drawn(step)[1] for step in outcome.a)


def _doubted(outcome: ModeOutcome, doubt: str) -> ModeOutcome:
    assert outcome.finding
    return replace(outcome, finding=doubted(outcome.finding, doubt))
