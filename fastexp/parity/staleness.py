"""Detecting a stale cache: a candidate that returns the same output after its inputs have changed."""

from typing import Any

import torch

from fastexp.parity.comparison import Comparison
from fastexp.parity.difference import Difference
from fastexp.parity.judging.outcome import Outcome
from fastexp.parity.running import generators
from fastexp.parity.running.calls import Call, detached, fresh_copy
from fastexp.parity.running.state import Snapshot
from fastexp.parity.running.traces import Trial, kept, outputs_of, quietly, trace
from fastexp.parity.running.variations import changes, variable_inputs
from fastexp.parity.tolerance import EXACT
from fastexp.parity.values import Values, as_tensor, find_difference, same_bits


def find_stale_output(comparison: Comparison, call: Call, trial: Trial, untouched: Snapshot) -> Outcome:
    """Change the inputs in place, one at a time. `untouched` is the candidate's state before its first call.

    Only outputs that stay the same bit for bit are judged, since the candidate need not be right on the new values.
    """
    candidate, own = comparison.candidate, detached(fresh_copy(call), gradients=False)
    paths = variable_inputs(own, masks=True)

    def outputs() -> Values:
        with generators.forked(), torch.no_grad(), quietly():
            return {place: kept(leaf) for place, leaf in outputs_of(candidate, own, trial).items()}

    def disagreement(found: Values) -> Difference | None:
        with quietly():
            expected = trace(comparison.reference, own, trial)
        found = {place: found.get(place, leaf) for place, leaf in expected.values.items()}
        evidence = comparison.evidence(own, trial, expected.values, found, expected.draws)
        difference = comparison.judge(evidence, in_full=False).difference
        candidate.state.restore_for_a_call()
        return difference if difference and difference.kind != "formula" else None

    if not paths:
        return Outcome()
    candidate.state.restore_for_a_call()
    previous = outputs()
    for path in changes(own, paths, 0.75):  # noqa: B007
        latest = outputs()
        frozen = {
            place: leaf for place, leaf in latest.items() if leaf is not None and _equal(leaf, previous.get(place))
        }
        if frozen and (difference := disagreement(frozen)):
            break
        previous = latest
    else:
        return Outcome()

    # The input may just be redundant, like a weight beside its packed copy. Any of three tests shows a stale cache.
    untouched.restore_for_a_call()
    afresh = outputs()
    depends_on_history = any(not _equal(leaf, afresh.get(place)) for place, leaf in frozen.items())
    list(changes(own, paths, 0.6))
    latest = {place: leaf for place, leaf in outputs().items() if place in frozen}
    ignores_all_inputs = all(_equal(leaf, latest.get(place)) for place, leaf in frozen.items())
    if depends_on_history or ignores_all_inputs or not disagreement(latest):
        sentence = f"the candidate remembers its result: {difference.path} stayed the same after {path} had changed"
        return Outcome(difference.reworded(sentence, "stale"))
    return Outcome(notes=[f"The reference's {difference.path} changes with {path}, and the candidate's does not."])


def _equal(a: Any, b: Any) -> bool:
    first, second = as_tensor(a), as_tensor(b)
    return not find_difference("", a, b, EXACT) if first is None or second is None else same_bits(first, second)
