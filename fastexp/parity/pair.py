"""`check_pair`: whether two callables agree, how much faster one is, and how much memory it saves."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any, get_args

import torch

from fastexp.parity.comparison import TIE_SHARE, TIES_BY_CHANCE, WEIGHTS_RAN, Comparison, Judge, too_many_ties
from fastexp.parity.costs import Progress, measure
from fastexp.parity.exploring import Search, could_leave_range, shapes_of, source_of_test
from fastexp.parity.loaders import BUDGET_S, compare_sources, is_source
from fastexp.parity.result import PairResult, allowed_gaps
from fastexp.parity.rounding import Outcome
from fastexp.parity.sides import Call, cases, first_and_all, forked_generators, named_inputs, needs_gradient
from fastexp.parity.traces import Trial, ids_to_fix, quietly, rehearse, trace, uses_gpu
from fastexp.parity.values import (
    EXACT,
    Difference,
    Gap,
    GapName,
    Place,
    Role,
    Tolerance,
    as_tensor,
    dtype_name,
    find_difference,
)
from fastexp.parity.variants import (
    FOR_INFERENCE,
    WHICH_MATTER,
    CallMode,
    InputGradients,
    Timelines,
    Update,
    Variant,
    check_functions,
    extra_variants,
    find_stale_output,
    first_divergence,
    modes,
    surveyed,
)
from fastexp.parity.weights import Choice, match_weights
from fastexp.support.errors import ArgumentError, check_choice, check_range, describe_fault, listing

THOROUGH_CASES = 8
"""The first cases are timed and run in every variant. Later ones run once per mode, with the cheap screen first."""
EXPLORE_S = 15.0


def check_pair(
    reference: Any,
    candidate: Any,
    inputs: Call | tuple[Any, ...] | Iterable[Any],
    *,
    rtol: float | None = None,
    atol: float | None = None,
    time_s: float = 1.0,
    weights: Choice = "auto",
    select: Callable[[Any], Any] | None = None,
    precision: torch.dtype | None = None,
    explore: bool | float = False,
    allow: Iterable[str] = (),
    read_s: float = BUDGET_S,
) -> PairResult:
    """Test whether two functions or modules compute the same result, and measure the time and memory of each.

    Outputs, gradients and side effects are compared in training and evaluation mode, with and without gradients, and
    again after an update of the weights. Under `torch.no_grad()`, only inference is checked and timed. Modules and
    inputs are left as they were.

    Args:
        reference: The function or module that you trust. It may be compiled. A Dataset, a DataLoader or a sampler is
            compared with another item by item, and takes `()` as its `inputs`.
        candidate: The rewrite, which is called with the same arguments.
        inputs: One test case, or an iterable of cases. A case is a tuple of positional arguments, a `Call`, or a dict
            of keyword arguments.
        rtol, atol: A fixed tolerance: tensors agree if norm(candidate - reference) <= rtol * norm(reference) + atol.
            If neither is given, the tolerance is measured from the reference's own rounding error.
        time_s: Roughly how many seconds to spend on timing. 0 skips measuring time and memory.
        weights: "shared" runs both modules on the candidate's parameters, and "own" each on its own. "auto" shares
            them, unless the candidate's are a pruned, quantised or otherwise edited copy of the reference's.
        select: Picks the values to compare from each output, such as the positions that are not padding.
        precision: A lower precision that the candidate may use, such as `torch.bfloat16` for a move to autocast.
        explore: Whether to try inputs derived from the first case too: other sizes, strides and scales, duplicates and
            padding. True allows 15 seconds for that, and a number so many seconds.
        allow: The gaps that you accept, by the names that an `unsettled` result prints.
        read_s: How many seconds to read two datasets or loaders for, at most.

    Returns:
        A `PairResult`, which is truthy only for a pass. Print it for an explanation.
    """
    for name, value in {"rtol": rtol, "atol": atol, "time_s": time_s, "explore": explore, "read_s": read_s}.items():
        check_range(name, value, at_least=0)
    check_choice("weights", weights, get_args(Choice))
    if precision is not None and not (isinstance(precision, torch.dtype) and precision.is_floating_point):
        raise ArgumentError(f"precision must be a floating dtype, such as torch.bfloat16, not {precision!r}.")
    allowed = allowed_gaps(allow)
    declared = getattr(candidate, "tolerance", None)
    tolerance = Tolerance(rtol, atol).otherwise(declared if isinstance(declared, Tolerance) else Tolerance())

    if is_source(reference) and is_source(candidate):
        if not isinstance(inputs, tuple) or inputs or explore:
            raise ArgumentError("Datasets and loaders have no inputs to take or to explore. Give () as the inputs.")
        check_functions(select=select)
        result = compare_sources((reference, candidate), tolerance, select, precision, time_s, read_s)
        return replace(result, allowed=allowed)

    check_functions(reference=reference, candidate=candidate, select=select)
    first, calls = first_and_all(cases(inputs, reference))
    trial = Trial(torch.is_grad_enabled(), inference_mode=torch.is_inference_mode_enabled(), select=select)
    with surveyed((reference, candidate), first, trial) as sides:
        check = _Check(Comparison(*sides, match_weights(*sides, weights), Judge(tolerance), precision), trial)
        if check.has_wrong_guess(first):
            matched = match_weights(*sides, weights, guesses=False)
            check = _Check(Comparison(*sides, matched, Judge(tolerance), precision), trial)
        result = check.run(calls, time_s)
        result.allowed = allowed
        if (
            explore
            and not result.difference
            and (failing := check.explore(first, EXPLORE_S if explore is True else explore))
        ):
            functions = {"reference": reference, "candidate": candidate} | ({"select": select} if select else {})
            options = {"rtol": rtol, "atol": atol, "weights": weights, "precision": precision}
            given = {name: value for name, value in options.items() if value not in (None, "auto")}
            result.reproduction = source_of_test(functions, failing, given, gradients=trial.gradients)
    return result


class _Check:
    def __init__(self, comparison: Comparison, trial: Trial) -> None:
        self._comparison, self._trial = comparison, trial
        self._sides = comparison.reference, comparison.candidate
        self._result, self._outcome = PairResult(), Outcome()
        if comparison.weights.relation == "shared":
            comparison.share_weights()
        self._start = [side.state for side in self._sides]
        self._inputs, self._timelines = InputGradients(self._sides, trial), Timelines(self._sides)
        self._modes = modes(self._sides, trial.gradients)
        self._own, self._progress = Variant(self._modes[0]), Progress("check_pair")
        self._has_one_mode = any(side.is_traced for side in self._sides)

    def has_wrong_guess(self, call: Call) -> bool:
        """Return whether a gradient differs whose parameter was paired by its order alone."""
        weights = self._comparison.weights
        if not weights.guessed or weights.relation != "equal":
            return False
        with quietly():
            found = self._afresh()._check_variant(call, self._own, False).difference
        self._sides[0].state, self._sides[1].state = self._start
        return bool(found and found.role == "gradient" and found.path in weights.guessed)

    def run(self, calls: Iterable[Call], time_s: float) -> PairResult:
        result, timed, warm = self._result, list[Call](), [side.state for side in self._sides]
        for given in calls:
            result.n_cases += 1
            self._timelines.start(self._own)
            call = self._inputs.choose(given)
            if result.n_cases <= THOROUGH_CASES:
                timed.append(call)
                fixed = ids_to_fix(self._sides[0], call, self._trial)
                self._trial = replace(self._trial, fixed_ids=self._trial.fixed_ids | fixed)
            outcome = self._check_case(call, is_thorough=result.n_cases <= THOROUGH_CASES)
            self._outcome.absorb(outcome)
            result.n_ties += bool(outcome.tie)
            if outcome.difference:
                break
            self._timelines.next_case()
            if result.n_cases == 1:
                self._timelines.start(self._own)
                warm = [side.state for side in self._sides]
        result.difference, tie = self._outcome.difference, self._outcome.tie
        if tie and not result.difference and result.n_ties > max(TIES_BY_CHANCE, TIE_SHARE * result.n_cases):
            result.difference = too_many_ties(tie, result.n_ties, result.n_cases)
        self._summarise()
        if time_s and not (result.difference and result.difference.kind == "exception"):
            self._sides[0].state, self._sides[1].state = warm
            self._measure(timed, time_s)
        result.notes = list(dict.fromkeys([*self._outcome.notes, *result.notes]))
        return result

    def explore(self, example: Call, budget_s: float) -> Call | None:
        """Add what derived cases show to the result. Returns the smallest that fails, if one does."""
        result, example = self._result, self._inputs.choose(example)
        as_given = self._afresh()._not_finite(example)
        # A kernel of the user's own would read out of bounds, where torch's operations are stopped in time.
        is_safe = [not uses_gpu(side, example) or rehearse(side, example, self._trial) for side in self._sides]
        self._trial = replace(self._trial, is_derived=True)

        def accepts(call: Call) -> bool:
            if not is_safe[0] and could_leave_range(example, call):
                return False
            try:
                return self._afresh()._not_finite(call) <= as_given
            except Exception:
                return False

        def compare(call: Call) -> Difference | None:
            self._progress(f"exploring {shapes_of(call)}")
            outcome = self._afresh()._check_case(call, is_thorough=False, is_derived=True)
            difference = outcome.difference
            if outcome.has_open_noise and not any(gap.name == "noise" for gap in result.not_compared):
                result.not_compared += outcome.essentials().gaps[:1]
            return None if difference and difference.kind == "unrepeatable" else difference

        def only_round(call: Call) -> bool:
            return self._afresh()._comparison.only_round(call, self._trial)

        with quietly():
            found = Search(example, accepts, compare, only_round, tries_new_ids=all(is_safe)).run(budget_s)
        if found.failure:
            recipe, call, difference = found.failure
            (shrunk := self._afresh())._check_case(call, is_thorough=False, is_derived=True)
            sentence = f"the given cases agree, but not one {recipe}. Shrunk to {shapes_of(call)}, {difference}"
            result.difference, result.first_divergence = difference.reworded(sentence), shrunk._result.first_divergence
            result.n_cases, result.resolution, result.notes = result.n_cases + found.n_compared, {}, []
            return call
        result.n_cases, result.is_exact = result.n_cases + found.n_compared, False
        result.notes.append(str(found))
        if not found.n_compared:
            result.not_compared.append(Gap("any derived case", "exploring"))
        return None

    def _afresh(self) -> "_Check":
        """Another check, from the state in which this one began."""
        self._sides[0].state, self._sides[1].state = self._start
        other = _Check(self._comparison, self._trial)
        other._inputs.added = self._inputs.added
        return other

    def _not_finite(self, call: Call) -> set[Role]:
        """Return which of the reference's results have NaN or infinity."""
        # A derived case that adds to them counts as refused.
        with quietly():
            run = trace(self._sides[0], call, replace(self._trial, is_derived=True))
        values = run.values | {Place("gradient", name): x for name, x in (run.gradients or {}).items()}
        return {place.role for place, x in values.items() if (t := as_tensor(x)) is not None and not t.isfinite().all()}

    def _check_case(self, call: Call, *, is_thorough: bool, is_derived: bool = False) -> Outcome:
        weights, total = self._comparison.weights, Outcome()
        if self._trial.gradients and weights.frozen:
            side = "reference" if weights.frozen[0] in weights.trained else "candidate"
            return Outcome(Difference.of_frozen(weights.frozen[0], side))
        names = [path for path, leaf in named_inputs(call).items() if needs_gradient(leaf)]
        names += ["the parameters"] if weights.trained else []
        total.absorb(own := self._check_variant(call, self._own, is_thorough))
        differentiates = self._trial.gradients and self._trial.backward != "none" and bool(names)
        if differentiates:
            self._result.gradients_of = list(dict.fromkeys([*self._result.gradients_of, *names]))
        # Large results in float32 show any fault to the screen, which has learnt their usual error by now.
        in_full = is_thorough and (not own.is_large or own.formulas_agree)
        if own.difference:
            return total
        for variant in self._variants(call, own, differentiates, is_thorough, is_derived):
            repeats_own = variant.mode == self._own.mode and not variant.follows
            outcome = self._check_variant(
                call, variant, in_full and not variant.is_extra, own.digest if repeats_own else None
            )
            total.absorb(outcome)
            if total.difference:
                return total
        if is_thorough and not total.changes_inputs:
            self._timelines.start(inference := Variant(CallMode(gradients=False)))
            with suppress(Exception):  # A side may refuse the changed values, which were not the user's.
                trial = replace(inference.trial(self._trial), is_derived=True)
                total.absorb(find_stale_output(self._comparison, call, trial, self._start[1]))
        if is_thorough and not total.difference:
            total.absorb(self._check_moved(call, own.is_large, in_full))
        return total

    def _variants(
        self, call: Call, own: Outcome, differentiates: bool, is_thorough: bool, is_derived: bool
    ) -> Iterator[Variant]:
        """Yield the variants after the user's own call. Which are needed depends on how the earlier ones went."""
        if self._has_one_mode and (other := self._modes[-1].training) is not None:
            self._modes = [mode for mode in self._modes if mode.training is None]
            if not self._sides[0].is_traced and self._depends_on_mode(call, other):
                self._add_mode_gap(other, "since the candidate is traced in the other")
        yield from map(Variant, self._modes[1:])
        if is_thorough:  # torch's own backward functions take any strides, and run twice.
            has_backward = differentiates and (own.has_own_backward or not own.is_large)
            yield from extra_variants(self._modes, has_backward=has_backward, has_state=self._has_state(own.is_large))
        elif is_derived:  # An odd size may leave a tail unwritten.
            yield Variant(self._modes[0], poisoned=True)

    def _has_state(self, is_large: bool) -> bool:
        return self._timelines.has_changed if is_large else any(side.has_state for side in self._sides)

    def _depends_on_mode(self, call: Call, training: bool) -> bool:
        """Return whether the reference computes or changes anything else in that mode."""
        reference, found = self._sides[0], []
        with quietly(), suppress(Exception):
            for mode in (None, training):
                self._timelines.start(self._own)
                reference.set_mode(mode)
                run = trace(reference, call, self._trial)
                found.append([[*run.values.values()], run.gradients, reference.snapshot().weights()])
            return bool(find_difference("", found[0], found[1], EXACT))
        return True

    def _check_moved(self, call: Call, is_large: bool, in_full: bool) -> Outcome:
        """Compare again after an update in place, from the state that the case has left in each mode."""
        self._sides[0].state, self._sides[1].state = self._start
        update, has_state = Update(self._comparison, call, self._trial), self._has_state(is_large)
        total = Outcome()
        if not update.names:
            return total
        for mode in self._modes:
            if is_large and mode.gradients and mode != self._own.mode:
                continue
            for follows in (mode, None) if has_state and self._trial.gradients else (None,):
                variant = Variant(mode, follows=follows, moved=True)
                self._progress(f"case {self._result.n_cases}, {variant.describe(self._trial)}")
                try:
                    self._timelines.start(variant)
                    update.apply(mode.training, has_state=has_state and not self._has_one_mode)
                    with quietly():
                        found = self._compare(call, variant, in_full and mode == self._own.mode)
                except Exception:  # The reference may refuse a further call, or these weights.
                    continue
                if follows and found.difference and found.difference.kind == "exception":
                    continue  # A cache of fixed size may be full.
                if found.difference and found.difference.kind != "random" and self._stays_finite(call):
                    return self._interpret(Outcome(found.difference), call, variant)
                total.absorb(replace(found.essentials(), difference=None))
                break
        return total

    def _stays_finite(self, call: Call) -> bool:
        """Return whether the moved weights are valid ones, unlike a variance that has become negative."""
        call, moved = self._inputs.without_added(call), self._sides[0].state
        with_moved = self._not_finite(call)
        self._sides[0].state = self._start[0]
        with_first, self._sides[0].state = self._not_finite(call), moved
        return with_moved <= with_first

    def _check_variant(self, call: Call, variant: Variant, in_full: bool, passed: int | None = None) -> Outcome:
        """Compare one variant. If the reference raises, skip the variant, unless it is the call as the user gave it."""
        has_history = False
        self._progress(f"case {self._result.n_cases}, {variant.describe(self._trial) or 'as given'}")
        try:
            has_history = self._timelines.start(variant)
            with nullcontext() if variant == self._own else quietly():
                outcome = self._compare(call, variant, in_full, passed)
        except Exception as error:
            where = f"where the reference raises a {type(error).__name__}"
            if variant.is_extra:
                return Outcome()
            if has_history:  # For example, a cache may hold the previous call's graph.
                gap = Gap(f"state that lasts from one case to the next, {where}", "state", FOR_INFERENCE)
                self._outcome.absorb(Outcome(gaps=[gap]))
                self._timelines.forget(variant.mode)
                return self._check_variant(call, variant, in_full)
            if variant == self._own and self._has_no_backward(call):
                self._trial = replace(self._trial, backward="none")
                return self._check_variant(call, variant, in_full)
            if variant == self._own:
                raise
            if variant.mode.training is not None and variant.mode.gradients == self._trial.gradients:
                self._add_mode_gap(variant.mode.training, where)
            return Outcome()
        if variant.is_extra:
            outcome = outcome.essentials()
        elif not outcome.difference:
            self._timelines.keep(variant.mode)
        return self._interpret(outcome, call, variant)

    def _compare(self, call: Call, variant: Variant, in_full: bool, passed: int | None = None) -> Outcome:
        # The reference may refuse, in some mode or case, the gradients of inputs that only the check asked for.
        compare = partial(self._comparison.compare, in_full=in_full, poisoned=variant.poisoned, passed=passed)
        trial = variant.trial(self._trial)
        try:
            return compare(call, trial)
        except Exception:
            if not self._inputs.added or not self._reference_raises(call, trial):
                raise
        return compare(self._inputs.without_added(call), trial)

    def _reference_raises(self, call: Call, trial: Trial) -> bool:
        with quietly(), suppress(Exception):
            trace(self._sides[0], call, trial)
            return False
        return True

    def _has_no_backward(self, call: Call) -> bool:
        call, forward = self._inputs.without_added(call), replace(self._trial, backward="none")
        return self._reference_raises(call, self._trial) and not self._reference_raises(call, forward)

    def _add_mode_gap(self, training: bool, why: str) -> None:
        name: GapName = "training_mode" if training else "evaluation_mode"
        self._outcome.absorb(Outcome(gaps=[Gap(f"{name.replace('_', ' ')}, {why}", name, FOR_INFERENCE * training)]))

    def _interpret(self, outcome: Outcome, call: Call, variant: Variant) -> Outcome:
        """Excuse what only the check's own extra calls bring about. Add context to any other difference."""
        if not (difference := outcome.difference):
            return outcome
        if difference.kind == "exception" and variant.is_extra:
            # A dispatch mode breaks some code, and a cache of fixed size may be full by a later case. Compiled code
            # refuses `retain_graph` only because its first backward pass here had none.
            is_repeat = variant.follows or variant.backward == "interleaved"
            if variant.poisoned or (is_repeat and self._result.n_cases > 1) or "donated buffers" in str(difference):
                return Outcome()
        if variant.mode.training and difference.kind == "random":
            self._add_mode_gap(True, "where the random draws differ, which fastexp.check_distribution can test")
            return Outcome()

        if variant.moved and self._trial.gradients:
            outcome.notes.append("Look for a stale cache of weights, or a fault that their first values hide.")
        elif variant.mode.training:
            outcome.notes.append(FOR_INFERENCE)
        if variant == self._own and difference.role == "output" and self._comparison.weights.relation == "shared":
            outcome.notes.append('If the parameters mean something else in the candidate, pass weights="own".')
        if variant == self._own and difference.role == "gradient" and difference.path in self._inputs.added:
            outcome.notes.append(WHICH_MATTER)
        self._result.first_divergence = first_divergence(self._comparison, call, variant.trial(self._trial), difference)
        when = variant.describe(self._trial)
        outcome.difference = difference.reworded(f"{when}, {difference}") if when else difference
        return outcome

    def _summarise(self) -> None:
        result, outcome, weights = self._result, self._outcome, self._comparison.weights
        if weights.relation in WEIGHTS_RAN:
            result.conditions.append(WEIGHTS_RAN[weights.relation])
        if outcome.precision:
            result.conditions.append(f"at the precision of {dtype_name(outcome.precision)}")
        if weights.guessed and weights.relation == "shared":
            result.conditions.append("with parameters paired by their order")
        gaps = [*outcome.gaps, *self._inputs.gaps]
        if not outcome.has_result and not result.difference:
            gaps.append(Gap("any result, since the reference's output is empty, None or all NaN", "no_output"))
        trained = {name for side in self._sides for name, weight in side.parameters().items() if weight.requires_grad}
        if not self._trial.gradients:
            result.conditions.append("for inference only")
        elif self._trial.backward == "none":
            result.conditions.append("without a backward pass, since the reference has none")
        elif lone := [name for name in weights.unmatched if name in trained]:
            remedy = f"Give the candidate a method as_reference that maps its parameters. {FOR_INFERENCE}"
            gaps.append(Gap(f"the gradients of {listing(lone, 4)}, which have no counterpart", "parameters", remedy))
        noisy = [gap for gap in gaps if gap.name == "noise"]  # Each call would add its own figure.
        result.not_compared = list(dict.fromkeys(gap for gap in gaps if gap not in noisy[1:]))
        if not result.difference:
            result.resolution = {str(role): size for role, size in outcome.resolution.items()}
            result.notes, result.is_exact = [*result.notes, *self._inputs.notes], outcome.is_exact
            if outcome.changes_inputs:
                result.notes.append("Both sides change their inputs, in the same way.")
            if outcome.formulas_agree:
                result.notes.append("The sides also agree in float64, so they have the same formula.")

    def _measure(self, calls: list[Call], time_s: float) -> None:
        self._progress("timing")
        with forked_generators():
            for vary in (True, False):
                try:
                    costs = measure(self._sides, calls, self._trial, time_s, vary=vary)
                    of_all = f" of {self._result.n_cases:,}" if self._result.n_cases > len(calls) else ""
                    self._result.costs = replace(costs, timed=costs.timed + of_all)
                    return
                except Exception as error:
                    reason = describe_fault(error)
        self._result.notes.append(f"Time and memory were not measured, since a repeated call raised {reason}")
