"""`check_pair`: whether two callables agree, how much faster one is, and how much memory it saves."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any, get_args

import torch

from fastexp.parity.comparison import WEIGHTS_RAN, Comparison
from fastexp.parity.costs import measure
from fastexp.parity.difference import Difference, Place, Role
from fastexp.parity.divergence import first_divergence
from fastexp.parity.exploring.search import Search, shapes_of
from fastexp.parity.exploring.source import source_of_test
from fastexp.parity.judging.judge import TIE_SHARE, TIES_BY_CHANCE, Judge, too_many_ties
from fastexp.parity.judging.outcome import Outcome
from fastexp.parity.loaders import compare_sources, is_source
from fastexp.parity.result import PairResult
from fastexp.parity.running import generators
from fastexp.parity.running.calls import Call, cases, first_and_all, named_inputs, needs_gradient
from fastexp.parity.running.traces import Trial, quietly, trace
from fastexp.parity.running.weights import Choice, match_weights
from fastexp.parity.staleness import find_stale_output
from fastexp.parity.survey import InputGradients, check_functions, surveyed
from fastexp.parity.tolerance import Tolerance
from fastexp.parity.values import as_tensor, dtype_name
from fastexp.parity.variants import Mode, Timelines, Variant, extra_variants, modes
from fastexp.support.errors import ArgumentError, check_choice, check_range, describe_fault, listing

THOROUGH_CASES = 8
"""The first cases are timed and run in every variant. Later ones run once per mode, with the cheap screen first."""
STRIDES = ("strided", "expanded")
"""Upstream gradients that every backward pass must accept. An exception in another extra variant is only a note."""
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
) -> PairResult:
    """Test whether two functions or modules compute the same result, and measure the time and memory of each.

    Outputs, gradients and side effects are compared in training and evaluation mode, with and without gradients. Under
    `torch.no_grad()`, only inference is checked and timed. Modules and inputs are left as they were.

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

    Returns:
        A `PairResult`, which is falsy if the two differ. Print it for an explanation.
    """
    for name, value in {"rtol": rtol, "atol": atol, "time_s": time_s, "explore": explore}.items():
        check_range(name, value, at_least=0)
    check_choice("weights", weights, get_args(Choice))
    if precision is not None and not (isinstance(precision, torch.dtype) and precision.is_floating_point):
        raise ArgumentError(f"precision must be a floating dtype, such as torch.bfloat16, not {precision!r}.")
    declared = getattr(candidate, "tolerance", None)
    tolerance = Tolerance(rtol, atol).otherwise(declared if isinstance(declared, Tolerance) else Tolerance())

    if is_source(reference) and is_source(candidate):
        if not isinstance(inputs, tuple) or inputs or explore:
            raise ArgumentError("Datasets and loaders have no inputs to take or to explore. Give () as the inputs.")
        check_functions(select=select)
        return compare_sources((reference, candidate), tolerance, select, precision, time_s)

    check_functions(reference=reference, candidate=candidate, select=select)
    first, calls = first_and_all(cases(inputs, reference))
    trial = Trial(torch.is_grad_enabled(), inference_mode=torch.is_inference_mode_enabled(), select=select)
    with surveyed((reference, candidate), first, trial) as sides:
        check = _Check(Comparison(*sides, match_weights(*sides, weights), Judge(tolerance), precision), trial)
        result = check.run(calls, time_s)
        if explore and result and (failing := check.explore(first, EXPLORE_S if explore is True else explore)):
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
        self._own = Variant(self._modes[0])
        if any(side.is_traced for side in self._sides) and self._modes[-1].training is not None:
            self._result.not_compared.append("switching between training and evaluation mode, since a module is traced")
            self._modes = [mode for mode in self._modes if mode.training is None]

    def run(self, calls: Iterable[Call], time_s: float) -> PairResult:
        result, timed, warm = self._result, list[Call](), [side.state for side in self._sides]
        for given in calls:
            result.n_cases += 1
            self._timelines.start(self._own)
            call = self._inputs.choose(given)
            if result.n_cases <= THOROUGH_CASES:
                timed.append(call)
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
        as_given = self._not_finite(example)

        def accepts(call: Call) -> bool:
            try:
                return self._not_finite(call) <= as_given
            except Exception:
                return False

        def compare(call: Call) -> Difference | None:
            difference = self._afresh()._check_case(call, is_thorough=False, is_derived=True).difference
            return None if difference and difference.kind == "unrepeatable" else difference

        def only_round(call: Call) -> bool:
            return self._afresh()._comparison.only_round(call, self._trial)

        with quietly():
            found = Search(example, accepts, compare, only_round).run(budget_s)
        if found.failure:
            recipe, call, difference = found.failure
            (shrunk := self._afresh())._check_case(call, is_thorough=False, is_derived=True)
            sentence = f"the given cases agree, but not one {recipe}. Shrunk to {shapes_of(call)}, {difference}"
            result.difference, result.first_divergence = difference.reworded(sentence), shrunk._result.first_divergence
            result.n_cases, result.resolution, result.notes = result.n_cases + found.n_compared, {}, []
            return call
        result.n_cases += found.n_compared
        result.notes.append(str(found))
        if not found.n_compared:
            result.not_compared.append("any derived case")
        return None

    def _afresh(self) -> "_Check":
        """Another check, from the state in which this one began."""
        self._sides[0].state, self._sides[1].state = self._start
        return _Check(self._comparison, self._trial)

    def _not_finite(self, call: Call) -> set[Role]:
        """Which of the reference's results have NaN or infinity. A derived case that adds to them counts as refused."""
        self._sides[0].state = self._start[0]
        with quietly():
            run = trace(self._sides[0], call, self._trial)
        values = run.values | {Place("gradient", name): x for name, x in (run.gradients or {}).items()}
        return {place.role for place, x in values.items() if (t := as_tensor(x)) is not None and not t.isfinite().all()}

    def _check_case(self, call: Call, *, is_thorough: bool, is_derived: bool = False) -> Outcome:
        weights, total = self._comparison.weights, Outcome()
        if self._trial.gradients and weights.frozen:
            return Outcome(Difference.of_frozen(weights.frozen[0]))
        names = [path for path, leaf in named_inputs(call).items() if needs_gradient(leaf)]
        names += ["the parameters"] if weights.trained else []
        if self._trial.gradients:
            self._result.gradients_of = list(dict.fromkeys([*self._result.gradients_of, *names]))

        variants = list(map(Variant, self._modes))
        if is_thorough:
            differentiates, has_state = self._trial.gradients and bool(names), any(s.has_state for s in self._sides)
            variants += extra_variants(self._modes, differentiates=differentiates, has_state=has_state)
        elif is_derived:  # An odd size may leave a tail unwritten.
            variants.append(Variant(self._modes[0], poisoned=True))
        for variant in variants:
            outcome = self._check_variant(call, variant, in_full=is_thorough and not variant.is_extra)
            total.absorb(self._interpret(outcome, call, variant))
            if total.difference:
                return total
        if is_thorough and not total.changes_inputs:
            self._timelines.start(inference := Variant(Mode(gradients=False)))
            with suppress(Exception):  # A side may refuse the changed values, which were not the user's.
                total.absorb(find_stale_output(self._comparison, call, inference.trial(self._trial), self._start[1]))
        return total

    def _check_variant(self, call: Call, variant: Variant, *, in_full: bool) -> Outcome:
        """Compare one variant. If the reference raises, skip the variant, unless it is the call as the user gave it."""
        has_history = False
        try:
            has_history = self._timelines.start(variant)
            with nullcontext() if variant == self._own else quietly():
                trial = variant.trial(self._trial)
                outcome = self._comparison.compare(call, trial, in_full=in_full, poisoned=variant.poisoned)
        except Exception as error:
            where = f"where the reference raises a {type(error).__name__}"
            if variant.is_extra:
                return Outcome()
            if has_history:  # For example, a cache may hold the previous call's graph.
                self._result.not_compared.append(f"state that lasts from one case to the next, {where}")
                self._timelines.forget(variant.mode)
                return self._check_variant(call, variant, in_full=in_full)
            if variant == self._own:
                raise
            self._result.not_compared.append(f"what happens {variant.describe(self._trial)}, {where}")
            return Outcome()
        if variant.is_extra:  # Drop the resolution: with a constant upstream gradient, a result may be pure noise.
            return Outcome(outcome.difference, reuses_output=outcome.reuses_output)
        if not outcome.difference:
            self._timelines.keep(variant.mode)
        return outcome

    def _interpret(self, outcome: Outcome, call: Call, variant: Variant) -> Outcome:
        """Excuse differences that are expected in a variant the user did not ask for. Add context to the others."""
        if not (difference := outcome.difference):
            return outcome
        when = variant.describe(self._trial)
        if difference.kind == "exception" and variant.is_extra and variant.backward not in STRIDES:
            note = f"Only the candidate raises a {difference.found} {when}."
            return Outcome(notes=[] if variant.poisoned else [note])
        if variant.mode.training and difference.kind == "random":
            self._result.not_compared.append("training mode, where the random draws differ")
            return Outcome()
        if variant.mode.training and self._comparison.weights.unmatched:
            self._result.not_compared.append("training mode, where the sides differ, as a converted model may")
            return Outcome()

        if variant.mode.training:
            outcome.notes.append("If the candidate is for inference only, call check_pair under torch.no_grad().")
        if variant == self._own and difference.role == "gradient" and self._inputs.was_added(difference.path):
            outcome.notes.append("If that input's gradient does not matter, set requires_grad on those whose does.")
        self._result.first_divergence = first_divergence(self._comparison, call, variant.trial(self._trial), difference)
        outcome.difference = difference.reworded(f"{when}, {difference}") if when else difference
        return outcome

    def _summarise(self) -> None:
        result, outcome, weights = self._result, self._outcome, self._comparison.weights
        if weights.relation in WEIGHTS_RAN:
            result.conditions.append(WEIGHTS_RAN[weights.relation])
        if outcome.precision:
            result.conditions.append(f"at the precision of {dtype_name(outcome.precision)}")
        if outcome.is_vacuous:
            result.not_compared.append("any result, since the reference's output is empty, None or all NaN")
        if outcome.swamped:
            result.not_compared.append(
                f"{listing([*map(str, outcome.swamped)], 4)}, where rounding error exceeds the values"
            )
        trained = {name for side in self._sides for name, weight in side.parameters().items() if weight.requires_grad}
        if not self._trial.gradients:
            result.conditions.append("for inference only")
        elif lone := [name for name in weights.unmatched if name in trained]:
            result.not_compared.append(f"the gradients of {listing(lone, 4)}, which have no counterpart")
        result.not_compared = list(dict.fromkeys([*result.not_compared, *self._inputs.not_compared]))
        if not result.difference:
            result.resolution = {str(role): size for role, size in outcome.resolution.items()}
            result.notes += self._inputs.notes
            if outcome.reuses_output:
                result.notes.append(
                    "The candidate reuses its output's memory, so each call overwrites the last result."
                )
            if outcome.changes_inputs:
                result.notes.append("Both sides change their inputs, in the same way.")
            if outcome.formulas_agree:
                result.notes.append("The sides also agree in float64, so they have the same formula.")

    def _measure(self, calls: list[Call], time_s: float) -> None:
        with generators.forked():
            for vary in (True, False):
                try:
                    costs = measure(self._sides, calls, self._trial, time_s, vary=vary)
                    of_all = f" of {self._result.n_cases:,}" if self._result.n_cases > len(calls) else ""
                    self._result.costs = replace(costs, timed=costs.timed + of_all)
                    return
                except Exception as error:
                    reason = describe_fault(error)
        self._result.notes.append(f"Time and memory were not measured, since a repeated call raised {reason}")
