"""Whether B's steps differ from A's by more than rounding explains, and at which stage they first do."""

import math
import statistics
from collections import defaultdict
from typing import Any, NamedTuple

from fastexp.ab.steps import ZERO, Fingerprint, Step, StepPlace
from fastexp.verdict import Verdict

Noise = list[dict[StepPlace, float]]
"""For each step, how far a probe's tensors were from A's."""
FORMS = [("output", "output"), ("centred", "centred"), ("sigmoid", "output"), ("output", "sigmoid")]
WINDOW = 8
"""A probe may happen to land close to A. So its median over so many steps on either side counts too."""
TIE_SIZE, TIE_STEPS = 0.05, 6
"""Rounding can flip a ReLU that the probe did not. That moves the gradient a little, at few of the next steps."""
HALF_FLOOR, VANISHING = 1e-4, 1e-3
"""The gradient of a bias before a batch norm vanishes in a float32 A and its probe, but not in half precision."""
SEED_IT = "Seed every generator that it makes, such as np.random.default_rng()."
UNREPEATABLE_IN_FLOAT64 = 0.02
"""No rounding moves a gradient in float64 by this share of its norm."""
SETTINGS_RTOL = 1e-6
"""A learning rate may be kept in a float32 tensor."""


class NoiseLimits(NamedTuple):
    floor: float
    """A relative error that needs no probe to be excused."""
    times_noise: float
    weights_eps: float
    """An update is rounded along with its weight."""
    has_ties: bool


class StepGap(NamedTuple):
    place: StepPlace
    a: Fingerprint
    b: Fingerprint
    size: float
    """The norm of A's tensor."""
    scale: float
    """That, with a little of the others': a gradient that is zero in theory holds their rounding."""
    error: float
    allowed: float

    def __str__(self) -> str:
        if math.isinf(self.error) or not self.size:
            return "is not finite in B" if self.size else "is zero only in A"
        a, b = self.a.projections, self.b.projections
        ratio = sum(x * y for x, y in zip(a, b, strict=True)) / sum(x * x for x in a)
        is_scalar = self.a.n == 1 and not self.place.phase  # Any number is a multiple of another.
        if (is_scalar and ratio) or math.dist(b, [ratio * x for x in a]) > 1e-3 * math.dist(a, b):
            return f"is off by {self.error / self.size:.2g} of its norm"
        return f"is {_ratio(ratio)} A's" if ratio else "is zero only in B"


class StepJudge:
    """Judges steps in order. Afterwards, its attributes say how much a pass is worth."""

    def __init__(self, limits: NoiseLimits, noise: Noise | None = None) -> None:
        self.limits, self._noise = limits, noise or []
        self.n_steps = self.n_blind = self.n_skipped = self.n_evaluations = 0
        self.is_exact = True
        self.largest_error = 0.0
        """Relative, at the last step that was judged."""
        self.found_error = 0.0
        self.is_average_off = self.draws_on_one_side = self.is_unrepeatable = False
        self.resolutions: list[float] = []
        self.errors = defaultdict[StepPlace, list[float]](list)
        """Of each gradient and update that is more than noise, relative and by step."""
        self.notes: dict[str, None] = {}
        self._forms: dict[tuple[str, str], list[tuple[str, str]]] = {}
        self._ties: list[Verdict] = []
        self._is_random = False
        """The gradients have differed by more than float64 rounds, so Adam's first updates may have either sign."""

    def judge(self, a_steps: list[Step], b_steps: list[Step]) -> Verdict | None:
        doubt = None
        for found in filter(None, map(self.judge_step, a_steps, b_steps)):
            if found.name == "different":
                return found
            doubt = doubt or found
        return self._ties[0] if 2 * len(self._ties) > self.n_steps else doubt

    def judge_step(self, a: Step, b: Step) -> Verdict | None:
        self._a, self._b, self._number = a, b, a.number or self.n_steps + 1
        if (a.number is None) != (b.number is None):
            ended, other = "AB" if b.number else "BA"
            return self._found("data", f"{ended} has ended, but {other} trains on")
        self._gaps = {kind: self._measure(kind) for kind in ("unclipped", "gradient", "update", "average", "buffer")}
        self.n_steps += a.number is not None
        if a.on_any_rank("overflowed") or b.on_any_rank("overflowed"):
            self.n_skipped += 1
            self._gaps["unclipped"] = self._gaps["gradient"] = []
        elif a.number:
            self._take_stock()
        found = self._judge_gradients() or self._judge_update() or self._judge_buffers() or self._judge_evaluation()
        is_within_scatter = self._is_within_own_scatter()
        self.is_unrepeatable |= is_within_scatter
        if found and found.component != "settings" and is_within_scatter:
            return Verdict("unsettled", f"At step {self._number}, B is no further from A than A's own rerun. {SEED_IT}")
        if found:
            gaps = [*(gap for gaps in self._gaps.values() for gap in gaps), *self._measure("output", "evaluation")]
            self.found_error = max((gap.error / (gap.scale or 1) for gap in gaps if _is_beyond(gap)), default=0)
            self.is_average_off |= bool(self._worst("average") and not self._worst("update"))
        return found

    def _is_within_own_scatter(self) -> bool:
        """Return whether A does not repeat itself here. One rerun then understates some tensor's noise by chance."""
        size, allowed = self._total("size"), self._total("allowed")
        share = 0.5 if self.limits.has_ties else UNREPEATABLE_IN_FLOAT64
        return 0 < share * self.limits.times_noise * size < allowed and self._total("error") <= allowed

    def _take_stock(self) -> None:
        gaps = [gap for gaps in self._gaps.values() for gap in gaps]
        self.is_exact &= self._a.loss == self._b.loss and not any(gap.error for gap in gaps)
        self.largest_error = max((gap.error / gap.scale for gap in gaps if gap.scale), default=0)
        size, allowed = self._total("size"), self._total("allowed")
        self._is_random |= not self.limits.has_ties and bool(self._noise) and self._total("error") > VANISHING * size
        if not math.isfinite(size) or (size and allowed > size * self.limits.times_noise / 2):
            self.n_blind += 1
        elif size:
            self.resolutions.append(allowed / size)
        unclipped = self._gaps["unclipped"] if self._a["clips"] and self._b["clips"] else []  # Clipping hides a factor.
        for gap in (*unclipped, *self._gaps["gradient"], *self._gaps["update"]):
            if gap.size > 0.9 * gap.scale:
                self.errors[gap.place].append(gap.error / gap.size)

    def _judge_gradients(self) -> Verdict | None:
        a, b, final, unclipped = self._a, self._b, self._worst("gradient"), self._worst("unclipped")
        # Clipping can make a gradient that is too large equal to the right one.
        gradient = final or (unclipped if a["clips"] and b["clips"] else None)
        inputs = [gap for gap in self._measure("input") if gap.allowed < gap.error < 0.01 * gap.size]
        if not gradient and not (inputs and self.largest_error > self.limits.floor / 20):
            self._learn_forms()
            return None
        verdict, tolerated = self._locate(gradient), max(TIE_SIZE * self._total("size"), self._total("allowed"))
        if not self.limits.has_ties or not self._total("error") <= tolerated:
            return verdict
        self._ties.append(verdict)
        recent = [tie for tie in self._ties if self._number - (tie.step or 0) < TIE_STEPS]
        self.notes["At a few steps the gradient differed a little, as when rounding flips a ReLU."] = None
        return recent[0] if 2 * len(recent) > TIE_STEPS else None

    def _locate(self, gradient: StepGap | None) -> Verdict:
        # The gradients decide, since a right rewrite may pad otherwise. The rest only says where a fault began.
        a, b = self._a, self._b
        if drawing := self._judge_drawing("evaluation") or self._judge_drawing("training"):
            return drawing
        rows = [(own.n, b.replicas[p][0].n) for p, own in a.of("input", "training").items() if p in b.replicas]
        if unequal := [counts for counts in rows if counts[0] != counts[1]]:
            return self._found("data", "the model gets {1:,.0f} rows in B, but {0:,.0f} in A".format(*unequal[0]))
        outputs = [gap for gap in self._measure("output") if not gap.place.label.endswith("scalar")]
        other = {gap.place[1:]: gap for gap in outputs if not self._agreeing_forms(gap.place)}
        models = {gap.place.name for gap in outputs}
        layers = self._measure("layer") if other or not models else []
        order = {place: k for k, place in enumerate(a.replicas)}
        differing = [gap for gap in (*self._measure("input"), *self._measure("target"), *layers) if _is_beyond(gap)]
        if first := min((*differing, *other.values()), key=lambda gap: order[gap.place], default=None):
            if first.place.kind in ("input", "target"):
                what = "the model's inputs" if first.place.kind == "input" else "the loss's targets"
                return self._found("data", f"the data differs: {what} differ")
            return self._found("forward", f"the forward pass differs: {_output_name(first.place)} {first}")
        unclipped = self._worst("unclipped")
        if loss := next(filter(_is_beyond, self._measure("loss")), None):
            gradient = unclipped or gradient
            sentence = f"the loss differs: it is {b.loss:.9g} in B, but {a.loss:.9g} in A"
            sentence += f". The gradient of {gradient.place.name} {gradient}" if gradient else ""
            doubt = "" if models else ". The models' outputs cannot be compared, so the forward pass may be the cause"
            return self._found("loss", f"{sentence}{self._ranks(loss)}{doubt}")
        if unclipped:  # Ranks that reduce their gradients by hand do so after the backward pass.
            gap = gradient if gradient and self._ranks(gradient) else unclipped
            return self._found("gradient", f"the gradient of {self._subject(gap)}{self._ranks(gap)}")
        assert gradient
        sentence = "the gradients agree after the backward pass, but not when the optimizer gets them: that of "
        sentence += self._subject(gradient)
        if a["clips"] != b["clips"]:
            return self._found("clipping", f"{sentence}. Only {'AB'[b['clips']]} calls torch's clipping")
        return self._found("gradient" if self._ranks(gradient) else "clipping", sentence + self._ranks(gradient))

    def _ranks(self, gap: StepGap) -> str:
        for name, step in (("A", self._a), ("B", self._b)):
            first, *others = step.replicas.get(gap.place._replace(kind="gradient"), [ZERO])
            if any(first.distance(other) > gap.allowed for other in others):
                return f". {name}'s ranks disagree with each other, so their gradients are not synchronised"
        ratio = math.sqrt(gap.b.squares / gap.a.squares) if gap.a.squares and gap.b.squares else 1
        for n_ranks in {len(self._a.ranks), len(self._b.ranks)} - {1}:
            if math.isclose(max(ratio, 1 / ratio), n_ranks, rel_tol=0.01):
                return f". That factor is the number of ranks, {n_ranks}: see whether they are summed or averaged"
        return ""

    def _judge_drawing(self, phase: str) -> Verdict | None:
        a, b = (phase in step["drawing"] for step in (self._a, self._b))
        if a == b or not (self._a.of("output", phase) and self._b.of("output", phase)):
            return None
        self.draws_on_one_side = True
        stage, where = ("forward", "the forward pass") if phase == "training" else ("evaluation", "evaluation")
        return self._found(stage, f"{where} differs, and only {'AB'[b]} draws random numbers in it")

    def _judge_update(self) -> Verdict | None:
        setting = next(filter(None, (_other_setting(self._a["settings"], rank) for rank in self._b.ranks)), None)
        # An update by hand gets no pinned gradient, so it may carry a tie along.
        is_excused = self._is_random or (self._ties and (self._a["by_hand"] or self._b["by_hand"]))
        if (update := self._worst("update") or self._worst("average")) and not is_excused:
            cause = f". In the optimizer, {setting}" if setting else self._ranks(update)
            return self._found("update", f"the gradients agree, but the update of {self._subject(update)}{cause}")
        return self._found("settings", f"the optimizer's settings differ: {setting}") if setting else None

    def _judge_buffers(self) -> Verdict | None:
        if buffer := self._worst("buffer"):
            return self._found("evaluation", f"the buffer {self._subject(buffer)}. Evaluation may use it")
        if self._a["is_last"] or not self._a.number:
            compared = {gap.place.name for gap in self._gaps["buffer"]}
            # A table that is filled on demand, such as "cos_cached", shows in the outputs.
            if lone := [name for name in self._a["moved"] if name not in compared and "cache" not in name]:
                return self._found("evaluation", f"A's buffer {lone[0]} changes, but B has none like it", "unsettled")
            if copy := next(filter(_is_beyond, self._measure("copy")), None):
                self.is_average_off = True
                sentence = f"a moving average of {copy.place.name}, or another copy outside the model, {copy}"
                return self._found("update", f"{sentence}. Let the scripts evaluate it, with more --steps", "unsettled")
            if self._a.of("copy").keys() != self._b.of("copy").keys():
                self.notes["A copy or an average of the weights that only one script keeps was not compared."] = None
        return None

    def _judge_evaluation(self) -> Verdict | None:
        """Evaluation is any call of a model that no gradient flows through."""
        a, b = self._a, self._b
        for model in dict.fromkeys(place.name for step in (a, b) for place in step.of("output", "evaluation")):
            ours, theirs = ({p: x for p, x in s.of("output", "evaluation").items() if p.name == model} for s in (a, b))
            places = [p for p in ours if p in theirs and ours[p].n == theirs[p].n]
            if all(p.label.endswith("scalar") for p in places) and (not places or len(ours) + len(theirs) > 2):
                is_hidden = a["compiles"] != b["compiles"] and self.limits.has_ties
                if is_hidden or model in a["frozen"] + b["frozen"] or self._repeats_training(ours, theirs):
                    continue
                n_rows = [max((x.n for x in side.values()), default=0) for side in (ours, theirs)]
                sentence = "evaluation cannot be compared: it has {1:,.0f} rows in B and {0:,.0f} in A".format(*n_rows)
                shapes = ", in other shapes" if n_rows[0] == n_rows[1] else ""
                return self._found("evaluation", f"{sentence}{shapes}. Evaluate alike in both", "unsettled")
            for place in places:
                known = self._forms.get(place[1:3], FORMS[:1])
                if {*self._agreeing_forms(place)} & {*known, FORMS[0]}:
                    continue
                if drawing := self._judge_drawing("evaluation"):
                    return drawing
                if any(map(_is_beyond, self._measure("input", "evaluation"))):
                    return self._found("evaluation", "training agrees, but evaluation gets other inputs")
                first = next(filter(_is_beyond, self._measure("layer", "evaluation")), None)
                gap = first or self._gap(place, ours[place], theirs[place])
                sentence = f"training agrees, but in evaluation {_output_name(gap.place)} {gap}"
                if not (known or first) and model not in a["frozen"]:
                    return self._found("evaluation", f"{sentence}. It has another form in training too", "unsettled")
                return self._found("evaluation", sentence)
            self.n_evaluations += 1
            self.is_exact &= all(ours[place] == theirs[place] for place in places)
        return None

    def _repeats_training(self, ours: dict[StepPlace, Fingerprint], theirs: dict[StepPlace, Fingerprint]) -> bool:
        """Return whether one side only runs its training rows once more without gradients, as gradient caching does."""

        def explains(place: StepPlace, own: Fingerprint, other: Fingerprint, step: Step) -> bool:
            place = place._replace(phase="training")
            both = other.plus(step.replicas.get(place, [ZERO])[0])
            return both.n == own.n and not _is_beyond(self._gap(place, both, own))

        return any(
            more and fewer.keys() <= more.keys() and all(explains(p, more[p], fewer.get(p, ZERO), step) for p in more)
            for more, fewer, step in ((ours, theirs, self._a), (theirs, ours, self._b))
        )

    def _learn_forms(self) -> None:
        # A rewrite may return logits for probabilities. Evaluation must then agree in the form that training does.
        for place in self._a.of("output", "training").keys() & self._b.replicas.keys():
            forms = self._agreeing_forms(place)
            self._forms[place[1:3]] = FORMS[:1] if FORMS[0] in forms else forms
            if FORMS[0] not in forms:
                self.notes["The models' outputs differ in form, though the gradients agree."] = None
        if any(map(_is_beyond, self._measure("loss"))):
            self.notes["The losses differ, though the gradients do not."] = None

    def _agreeing_forms(self, place: StepPlace) -> list[tuple[str, str]]:
        def agree(ours: StepPlace, theirs: StepPlace) -> bool:
            a, b = self._a.replicas.get(ours), self._b.replicas.get(theirs)
            return bool(a and b and not _is_beyond(self._gap(ours, a[0], b[0])))

        return [form for form in FORMS if agree(*(place._replace(kind=kind) for kind in form))]

    def _measure(self, kind: str, phase: str = "") -> list[StepGap]:
        a, b = self._a.of(kind, phase), self._b.of(kind, phase)
        if kind == "buffer":
            b = _named_as(a, b, self._b["moved"])
            a = {p: x for p, x in a.items() if p.name in (*self._a["moved"], *self._b["moved"])}
        if kind in ("gradient", "update"):  # If a side has a gradient but does not use it, the updates show that.
            unused = {p.name for s in (self._a, self._b) for p in s.of("unclipped") if p.name not in s["settings"]}
            places = [p for p in a | b if kind == "update" or (p in a and p in b) or p.name not in unused]
        else:  # A generator's backward pass gives the critic gradients that nobody uses.
            places = [p for p in a if p in b and a[p].n == b[p].n]
            places = [p for p in places if kind != "unclipped" or p._replace(kind="gradient") in self._a.replicas]
        norms = {p: _size(p, a.get(p, ZERO)) for p in places}
        rms = math.hypot(*norms.values()) / math.sqrt(sum(a.get(p, ZERO).n for p in places) or 1)
        gaps = []
        for place in places:
            # Ranks have their own buffers and unclipped gradients, but must all make the same update.
            is_shared = kind == "update" or (kind == "gradient" and not self._b["by_hand"])
            ours, copies = (
                a.get(place, ZERO),
                self._b.replicas.get(place, [ZERO]) if is_shared else [b.get(place, ZERO)],
            )
            theirs = max(copies, key=ours.distance)
            others = 0.0 if place.phase else rms * math.sqrt(ours.n or theirs.n)
            gaps.append(self._gap(place, ours, theirs, others))
        return gaps

    def _gap(self, place: StepPlace, a: Fingerprint, b: Fingerprint, others: float = 0.0) -> StepGap:
        size, limits = _size(place, a), self.limits
        scale = math.hypot(size, others * (1 if place.kind == "update" else 0.01))
        allowed = limits.floor * scale
        if limits.floor > HALF_FLOOR and size < VANISHING * others:
            allowed = limits.floor * others
        if place.kind in ("update", "average"):
            allowed += 2 * limits.weights_eps * math.sqrt(a.squares or b.squares)
        if place.kind == "buffer":  # It is not pinned, so the rounding of its updates adds up.
            allowed += limits.weights_eps * size * math.sqrt(self._number)
        if self._noise:
            k = min(self._number, len(self._noise)) - 1
            near = [step[place] for step in self._noise[max(k - WINDOW, 0) : k + WINDOW] if place in step]
            noise = max(self._noise[k].get(place, 0), statistics.median_low(near or [0]))
            allowed = max(allowed, limits.times_noise * noise)
        return StepGap(place, a, b, size, scale, a.distance(b), allowed)

    def _worst(self, kind: str) -> StepGap | None:
        return max(filter(_is_beyond, self._gaps[kind]), key=lambda gap: gap.error / (gap.scale or 1), default=None)

    def _total(self, part: str) -> float:
        """Over the whole gradient."""
        return math.hypot(*(getattr(gap, part) for gap in self._gaps["gradient"]))

    def _subject(self, gap: StepGap) -> str:
        n_others = sum(map(_is_beyond, self._gaps[gap.place.kind])) - 1
        return f"{gap.place.name}{f' (and {n_others:,} more)' if n_others else ''} {gap}"

    def _found(self, stage: str, sentence: str, name: Any = "different") -> Verdict:
        return Verdict(name, f"At step {self._number:,}, {sentence}.", stage, self._number)


def noise_between(a_steps: list[Step], probe_steps: list[Step]) -> Noise:
    return [
        {
            place: own[0].distance(probe.replicas[place][0])
            for place, own in a.replicas.items()
            if place in probe.replicas
        }
        for a, probe in zip(a_steps, probe_steps, strict=False)
    ]


def _size(place: StepPlace, own: Fingerprint) -> float:
    estimate = own.distance(ZERO)
    if place.kind in ("update", "average"):  # Their sum of squares is the weight's.
        return estimate
    return max(estimate, math.sqrt(own.squares)) if place.phase else math.sqrt(own.squares)


def _named_as(
    a: dict[StepPlace, Fingerprint], b: dict[StepPlace, Fingerprint], moved: list[str]
) -> dict[StepPlace, Fingerprint]:
    """Return B's buffers under A's names. One that was renamed is the next of its kind and size."""
    if a.keys() == b.keys():
        return b
    left, found = [place for place in b if place.name in moved], dict(b)
    for place, own in a.items():
        kind = place.name.rpartition(".")[2]
        if twin := next((other for other in left if other.name.endswith(kind) and b[other].n == own.n), None):
            found[place] = b[twin]
            left.remove(twin)
    return found


def _other_setting(a: dict[str, Any], b: dict[str, Any]) -> str | None:
    for name, ours in a.items():
        theirs = b["settings"].get(name, {})
        for key in (key for key in ours if key in theirs and not _are_close(ours[key], theirs[key])):
            shown = "the learning rate" if key == "lr" else key
            return f"{shown} is {_shown(theirs[key])} in B, but {_shown(ours[key])} in A, for {name}"
    return None


def _are_close(a: Any, b: Any) -> bool:
    if isinstance(a, list) and isinstance(b, list):
        return all(map(_are_close, a, b))
    # Other types mean different things, and only the updates can tell.
    return not (isinstance(a, float) and isinstance(b, float)) or math.isclose(a, b, rel_tol=SETTINGS_RTOL)


def _shown(value: Any) -> str:
    return f"({', '.join(map(_shown, value))})" if isinstance(value, list) else f"{value or 0:.7g}"


def _ratio(ratio: float) -> str:
    if ratio <= 0.5 and abs(1 / ratio - round(1 / ratio)) < 1e-4 and round(1 / ratio) > 1:
        return f"exactly 1/{round(1 / ratio)} of"
    return f"exactly {ratio:.{max(4, 3 - round(math.log10(abs(ratio - 1) or 1)))}g} times"


def _output_name(place: StepPlace) -> str:
    if place.kind == "layer":
        return f"the output of the layer {place.name}"
    return f"output{place.label.partition(' ')[0]} of the model that holds {place.name}"


def _is_beyond(gap: StepGap) -> bool:
    return gap.error > gap.allowed
