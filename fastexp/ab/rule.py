"""Whether a step of B differs from A's by more than the probes do, and at which stage it first does."""

import math
import statistics
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from fastexp.ab.gaps import Gap, Kind, Measured, Place
from fastexp.report.verdicts import Verdict

COARSE_LIMIT, FINE_LIMIT, UPDATE_LIMIT, HALF_PRECISION_LIMIT = 30.0, 20.0, 10.0, 8.0
WINDOW, LOOK_AHEAD = 16, 4
"""A probe may happen to land close to A. So its median over these steps, of which some come later, is a floor."""
SUBTLE = 0.01
"""Outputs further apart than this, with equal gradients, are in another form, such as logits for log-probabilities."""
TIE_SIZE, TIE_SPACING = 0.05, 20
"""Rounding can flip a ReLU that both probes missed. That moves the gradient alone, a little and seldom."""
IF_RANDOM = "Turn dropout and other noise off in both, or check that part with fastexp.check_distribution"


class Excess(NamedTuple):
    place: Place
    gap: Gap
    times: float
    """Of what is allowed."""
    n_others: int

    def __str__(self) -> str:
        extent = f"is off by {self.gap.error / self.gap.size:.2g} of its norm" if self.gap.size else "is zero only in A"
        if math.isinf(self.gap.error):
            return "is not finite in B"
        return f"{extent}, {self.times:,.0f} times what rounding could explain" if self.times >= 1.5 else extent

    @property
    def subject(self) -> str:
        return self.place.name + (f" (and {self.n_others:,} more)" if self.n_others else "")


class Rule:
    """Judges the steps in order, each a few steps after it was added."""

    def __init__(self) -> None:
        self.is_half = False
        """Whether the probes' moves are those of half precision."""
        self.n_steps = self.n_blind = self.n_evaluations = 0
        self.n_swamped = self.n_lost = 0
        """Steps whose update is below what rounding could explain, and those in which most of B's is off."""
        self.resolutions = deque[float](maxlen=1000)
        self.is_exact = True
        self.notes: dict[str, None] = {}
        self._window, self._waiting = deque[Measured](maxlen=WINDOW), deque[Measured]()
        self._other_form: set[Place] = set()
        self._agreeing: set[tuple[str, int]] = set()
        self._trained: set[str] = set()
        self._tie: Verdict | None = None

    def add(self, step: Measured) -> Verdict | None:
        self._window.append(step)
        self._waiting.append(step)
        return self._judge(self._waiting.popleft()) if len(self._waiting) > LOOK_AHEAD else None

    def finish(self) -> Verdict | None:
        while self._waiting:
            if verdict := self._judge(self._waiting.popleft()):
                return verdict
        return self._tie if self.n_steps < TIE_SPACING // 2 else None

    def _judge(self, step: Measured) -> Verdict | None:
        self.is_exact &= not any(gap.error for gap in step.gaps.values())
        if gradients := step.of("gradient"):
            size = _total(gap.size for gap in gradients.values())
            allowed = self._limit * _total(self._noise(place, gap) for place, gap in gradients.items())
            if not math.isfinite(size) or (size and not allowed < size):
                self.n_blind += 1
            elif size:
                self.resolutions.append(allowed / size)
        if updates := step.of("update"):
            size = _total(gap.size for gap in updates.values())
            self.n_swamped += UPDATE_LIMIT * _total(self._noise(place, gap) for place, gap in updates.items()) > size
            self.n_lost += _total(gap.error for gap in updates.values()) > size / 2
        if step.of("gradient") or updates:
            self.n_steps += 1
        verdict = self._judge_gradients(step) or self._judge_update(step) or self._judge_evaluation(step)
        # Evaluation came before the step. If it draws on one side only, it shifts all later draws on that side.
        a, b = ("evaluation" in draws for draws in step.draws)
        if verdict and a != b and step.of("output", "evaluation"):
            return self._judge_draws(step, "evaluation")
        return verdict

    def _judge_gradients(self, step: Measured) -> Verdict | None:
        final, unclipped = self._worst(step, "gradient"), self._worst(step, "unclipped")
        # Clipping can make a gradient that is too large equal to the right one.
        gradient = final or (unclipped if all(step.clips) else None)
        output = self._output(step)
        if not gradient and not self._is_subtle_change(step, output):
            self._note_what_does_not_matter(step)
            return None
        if verdict := self._judge_data(step) or self._judge_draws(step, "training"):
            return verdict
        if output:
            return _different(step, "forward", f"the forward pass differs: {_output_name(output.place)} {output}")
        if self._worst(step, "loss"):
            return _different(
                step, "loss", "the loss differs: it is {1:.7g} in B, but {0:.7g} in A".format(*step.losses)
            )
        if not unclipped:
            who = f" Only {'AB'[step.clips[1]]} calls torch's clipping" if sum(step.clips) == 1 else ""
            sentence = "the gradients agree after the backward pass, but not after clipping"
            return _different(
                step, "clipping", f"{sentence}: that of {final and final.subject} {final}.{who}".rstrip(".")
            )
        verdict = _different(step, "gradient", f"the gradient of {unclipped.subject} {unclipped}")
        return self._unless_a_tie(step, verdict)

    def _judge_data(self, step: Measured) -> Verdict | None:
        inputs, targets = self._worst(step, "input"), self._worst(step, "target")
        counts = [n_rows for n_rows in step.unequal("input").values() if all(n_rows)]
        if not (inputs or targets or counts):
            return None
        what = "the model's inputs differ" if inputs else "the loss's targets differ"
        if counts and not inputs:
            what = "the model gets {1:,} rows in B, but {0:,} in A".format(*counts[0])
        elif inputs and step.n_workers[0] != step.n_workers[1]:
            workers = "A has {} loader workers and B {}".format(*step.n_workers)
            advice = "Each worker draws its own random numbers. Use equal counts, or seed each item by its index"
            return _unsettled(step, "data", f"{what}, and {workers}. {advice}")
        return _different(step, "data", f"the data differs: {what}")

    def _judge_draws(self, step: Measured, phase: str) -> Verdict | None:
        a, b = (draws.get(phase) for draws in step.draws)
        stage, where = ("forward", "the forward pass") if phase == "training" else ("evaluation", "evaluation")
        if a == b:
            return None
        if a is None or b is None:
            return _different(step, stage, f"{where} differs, and only {'AB'[a is None]} draws random numbers in it")
        return _unsettled(step, stage, f"{where} differs, but A and B draw other random numbers in it. {IF_RANDOM}")

    def _output(self, step: Measured) -> Excess | None:
        outputs = {place: gap for place, gap in step.of("output").items() if place not in self._other_form}
        if self.is_half:
            return _worst(outputs, {place: self._limit * self._noise(place, gap) for place, gap in outputs.items()})
        return _worst(outputs, {place: FINE_LIMIT * self._noise(place, gap, "fine") for place, gap in outputs.items()})

    def _is_subtle_change(self, step: Measured, output: Excess | None) -> bool:
        """A flipped ReLU makes the probes' gradients jump, but not their outputs, which therefore show more."""
        if output is None or self.is_half or output.gap.error > SUBTLE * output.gap.size:
            return False
        gradients = step.of("gradient")
        allowed = FINE_LIMIT * _total(self._noise(place, gap, "fine") for place, gap in gradients.items())
        return _total(gap.error for gap in gradients.values()) > allowed

    def _note_what_does_not_matter(self, step: Measured) -> None:
        for place, gap in step.of("output").items():
            if gap.error > max(self._limit * self._noise(place, gap), 0 if self.is_half else SUBTLE * gap.size):
                self._other_form.add(place)
                self.notes["The models' outputs differ, though the gradients do not."] = None
            elif gap.error <= self._limit * self._noise(place, gap):
                self._agreeing.add((place.name, place.number))
        self._trained |= {place.name for place in (*step.of("output"), *step.unequal("output"))}
        if self._worst(step, "loss"):
            self.notes["The losses differ, though the gradients do not."] = None

    def _unless_a_tie(self, step: Measured, verdict: Verdict) -> Verdict | None:
        gaps = step.of("unclipped").values()
        if self.is_half or not _total(gap.error for gap in gaps) <= TIE_SIZE * _total(gap.size for gap in gaps):
            return verdict
        if self._tie and step.number - (self._tie.step or 0) < TIE_SPACING:
            return self._tie
        self._tie = verdict
        self.notes[f"At step {step.number} alone the gradient differed a little, as when rounding flips a ReLU."] = None
        return None

    def _judge_update(self, step: Measured) -> Verdict | None:
        if step.is_by_hand and self._tie and self._tie.step == step.number:
            return None
        if update := self._worst(step, "update", limit=self._limit if step.is_by_hand else UPDATE_LIMIT):
            cause = f". In the optimizer, {step.other_setting}" if step.other_setting else ""
            return _different(
                step, "update", f"the gradients agree, but the update of {update.subject} {update}{cause}"
            )
        if step.other_setting:
            return _different(step, "settings", f"the optimizer's settings differ: {step.other_setting}")
        return None

    def _judge_evaluation(self, step: Measured) -> Verdict | None:
        if buffer := self._worst(step, "buffer"):
            return _different(step, "evaluation", f"the buffer {buffer.subject}, which evaluation uses, {buffer}")
        if step.unequal("input", "evaluation"):
            self.notes["Some evaluation was not compared, since only one side does it, or on other rows."] = None
            return None
        if self._worst(step, "input", "evaluation"):
            if step.n_workers[0] == step.n_workers[1]:
                return _different(step, "evaluation", "training agrees, but evaluation gets other inputs")
            self.notes["Some evaluation was not compared, since other loader workers give it other inputs."] = None
            return None
        if (output := self._worst(step, "output", "evaluation")) is None:
            self.n_evaluations += bool(step.of("output", "evaluation"))
            return None
        if output.place.name in self._trained and (output.place.name, output.place.number) not in self._agreeing:
            self.notes["Evaluation's outputs differ, but may be in another form, since training's do not match."] = None
            return None
        sentence = f"training agrees, but in evaluation {_output_name(output.place)} {output}"
        return self._judge_draws(step, "evaluation") or _different(step, "evaluation", sentence)

    @property
    def _limit(self) -> float:
        return HALF_PRECISION_LIMIT if self.is_half else COARSE_LIMIT

    def _worst(self, step: Measured, kind: Kind, phase: str = "training", limit: float | None = None) -> Excess | None:
        gaps = step.of(kind, phase)
        return _worst(gaps, {place: (limit or self._limit) * self._noise(place, gap) for place, gap in gaps.items()})

    def _noise(self, place: Place, gap: Gap, probe: str = "coarse") -> float:
        known = (other.gaps[place] for other in self._window if place in other.gaps)
        shares = [getattr(other, probe) / other.size for other in known if 0 < other.size < math.inf]
        usual = statistics.median_low(shares) * gap.size if shares and gap.size else 0.0
        return float(max(getattr(gap, probe), usual, gap.floor if probe == "coarse" else 0.0))


def _worst(gaps: dict[Place, Gap], allowed: dict[Place, float]) -> Excess | None:
    beyond = {
        p: gap.error / allowed[p] if allowed[p] else math.inf for p, gap in gaps.items() if gap.error > allowed[p]
    }
    if not beyond:
        return None
    place = max(beyond, key=beyond.__getitem__)
    return Excess(place, gaps[place], min(beyond[place], 1e9), len(beyond) - 1)


def _output_name(place: Place) -> str:
    return f"output {place.number + 1} of the module that holds {place.name}"


def _total(norms: Iterable[float]) -> float:
    return math.hypot(*norms)


def _different(step: Measured, stage: str, sentence: str) -> Verdict:
    return Verdict("different", f"At step {step.number:,}, on equal weights, {sentence}.", stage, step.number)


def _unsettled(step: Measured, stage: str, sentence: str) -> Verdict:
    return Verdict("unsettled", f"At step {step.number:,}, {sentence}.", stage, step.number)
