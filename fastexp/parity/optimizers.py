"""`check_optimizers`: two optimizers' updates and state, step by step on equal weights and gradients."""

import inspect
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fastexp.parity.arithmetic import Arithmetic
from fastexp.parity.comparison import Judge
from fastexp.parity.costs import Costs, Progress, measure
from fastexp.parity.result import PairResult, allowed_gaps
from fastexp.parity.rounding import Evidence, Outcome, Rerun
from fastexp.parity.sides import Call, Side, Snapshot, forked_generators, mutable_parts
from fastexp.parity.traces import Trial, kept, quietly
from fastexp.parity.values import Difference, Gap, Place, Tolerance, Values, coarsest, flatten
from fastexp.support.errors import ArgumentError, check_range, describe_fault, listing
from fastexp.support.memory import MIB

Maker = Callable[[list[nn.Parameter]], Any]
Gradients = list[Tensor | None]

BUDGET_S, MIN_STEPS = 30.0, 12
SCALES = (1e-2, 1e-2, 1e-2, 1e-2, 1.0, 1e-2, 1e-4, 0.0, 1e-2, 1e-2, 30.0, *[1e-2] * 14)
"""Of the gradients, step by step and then again. Spikes reach clipping, and what follows them a running maximum."""
RATE_FALLS_AT = 10
FULL_EVERY = 51
"""One step in this many gets the measured rule in full. The others get it only for what fails a cheap screen."""


def check_optimizers(
    make_reference: Maker,
    make_candidate: Maker,
    model: nn.Module | Iterable[Tensor],
    *,
    n_steps: int = 200,
    rtol: float | None = None,
    atol: float | None = None,
    seed: int = 0,
    time_s: float = 1.0,
    allow: Iterable[str] = (),
) -> PairResult:
    """Test whether two optimizers make the same updates and keep the same state, and measure a step of each.

    Each gets a copy of the model's parameters, and the same random gradients. Errors are judged against the update,
    which the weights would dwarf. The model is not called, and not changed.

    Args:
        make_reference, make_candidate: Each takes a list of parameters, and returns an optimizer for them.
        model: A module, or its parameters.
        n_steps: How many steps to compare. If they do not fit in 30 seconds, the result is `unsettled`.
        rtol, atol: A fixed tolerance, as for `check_pair`.
        seed: Of the gradients.
        time_s: Roughly how many seconds to spend on timing. 0 skips measuring time and memory.
        allow: As for `check_pair`.

    Returns:
        A `PairResult`, which is truthy only for a pass. Its peak memory includes the optimizer's state.
    """
    for name, value in {"rtol": rtol, "atol": atol, "seed": seed, "time_s": time_s}.items():
        check_range(name, value, at_least=0)
    check_range("n_steps", n_steps, at_least=1)
    (weights, sparse), allowed = _trained_weights(model), allowed_gaps(allow)
    with forked_generators(), torch.inference_mode(False):
        sides = _Stepper("make_reference", make_reference, weights), _Stepper("make_candidate", make_candidate, weights)
        check = _OptimizerCheck(sides, Judge(Tolerance(rtol, atol), learns=True))
        gradients = _random_gradients(weights, sparse, seed)
        result = check.run(gradients, n_steps)
        if time_s and not (result.difference and result.difference.kind == "exception"):
            result.costs = _measure(sides, next(_random_gradients(weights, sparse, seed)), time_s)
    return replace(result, allowed=allowed)


def take_step(
    optimizer: Any, parameters: Mapping[str, Tensor], gradients: Gradients, mode: Arithmetic | None
) -> Values:
    """Take one step on copies of the gradients. Returns each parameter's update, and its state afterwards."""
    before = [parameter.detach().clone() for parameter in parameters.values()]
    for parameter, gradient in zip(parameters.values(), gradients, strict=True):
        parameter.grad = None if gradient is None else gradient.to(parameter.dtype, copy=True)
    with forked_generators(), mode.applied() if mode else nullcontext():
        optimizer.step()
    values: Values = {}
    for (name, parameter), weight in zip(parameters.items(), before, strict=True):
        values[Place("update", name)] = parameter.detach() - weight
        values |= _state_of(optimizer, name, parameter)
    return values


def step_evidence(
    reruns: tuple[Rerun, Rerun], expected: Values, found: Values, weights: Mapping[str, Tensor]
) -> Evidence:
    # An update is judged, and not the weights. But it carries their rounding.
    judged = {name: w.cpu() if w.is_mps else w for name, w in weights.items()}  # As `as_tensor` gives them.
    floors = {Place("update", name): w.abs() * (torch.finfo(w.dtype).eps / 2) for name, w in judged.items()}
    return Evidence(expected, found, *reruns, coarsest(w.dtype.to_real() for w in weights.values()), floors=floors)


def _state_of(optimizer: Any, name: str, parameter: Tensor) -> Values:
    state = getattr(optimizer, "state", None)
    return flatten("state", f"the state of {name}", state.get(parameter, {})) if isinstance(state, Mapping) else {}


class _Stepper:
    """An optimizer with its own copy of the weights. A step can be taken again, with other arithmetic."""

    def __init__(self, argument: str, make: Maker, weights: dict[str, Tensor]) -> None:
        if not callable(make):
            raise ArgumentError(
                f"{argument} must take parameters and return an optimizer, not be a {type(make).__name__}."
            )
        self.parameters = {name: nn.Parameter(weight.detach().clone()) for name, weight in weights.items()}
        self.optimizer = make(list(self.parameters.values()))
        if not callable(getattr(self.optimizer, "step", None)):
            raise ArgumentError(f"{argument} returned a {type(self.optimizer).__name__}, which has no step method.")
        if {*map(id, mutable_parts([vars(self.optimizer)]))} & {*map(id, weights.values())}:
            raise ArgumentError(f"{argument} must use the parameters that it is given, and not the model's own.")
        if any(
            p.default is p.empty and p.name == "closure"
            for p in inspect.signature(self.optimizer.step).parameters.values()
        ):
            raise ArgumentError(f"{argument} returned an optimizer that needs a closure, so gradients cannot be given.")

    @property
    def groups(self) -> list[dict[str, Any]]:
        return [group for group in getattr(self.optimizer, "param_groups", []) if group.get("lr") is not None]

    def snapshot(self) -> Snapshot:
        return Snapshot([vars(self.optimizer), *self.parameters.values()], {})

    def rerun(self, gradients: Gradients) -> Rerun:
        """Return a function that takes the next step, each time from where the optimizer stands now."""
        start = self.snapshot()

        def step(arithmetic: Arithmetic | None) -> Values:
            start.restore()
            if arithmetic:
                start.convert(arithmetic.weight)
            values = take_step(self.optimizer, self.parameters, gradients, arithmetic)
            return {place: kept(value) for place, value in values.items()}

        return step

    def tensors(self) -> Values:
        """Return the live weights and state."""
        values: Values = {Place("update", name): parameter for name, parameter in self.parameters.items()}
        for name, parameter in self.parameters.items():
            values |= _state_of(self.optimizer, name, parameter)
        return {place: value for place, value in values.items() if isinstance(value, Tensor)}


class _OptimizerCheck:
    def __init__(self, sides: tuple[_Stepper, _Stepper], judge: Judge) -> None:
        self._sides, self._judge = sides, judge
        self._result, self._outcome = PairResult(unit="step"), Outcome()
        self._shared_state: set[str] = set()
        self._lone_state: set[str] = set()

    def run(self, gradients: Iterator[Gradients], n_steps: int) -> PairResult:
        result, deadline, progress = self._result, time.monotonic() + BUDGET_S, Progress("check_optimizers")
        for step in range(1, n_steps + 1):
            if step > MIN_STEPS and time.monotonic() > deadline:
                remedy = "Pass a smaller model, or a smaller n_steps."
                self._outcome.gaps.append(Gap(f"later steps, after {BUDGET_S:.0f} s", "time_limit", remedy))
                break
            progress(f"step {step} of {n_steps}")
            is_scheduled = step == RATE_FALLS_AT and all(side.groups for side in self._sides)
            for group in (group for side in self._sides for group in side.groups if is_scheduled):
                group["lr"] *= 0.5
            self._outcome.absorb(self._step(next(gradients), in_full=step % FULL_EVERY == 2))
            result.n_cases = step
            if difference := self._outcome.difference:
                when = "after the learning rate in param_groups was halved, " if is_scheduled else ""
                result.difference = difference.reworded(f"{when}{difference}")
                return result
        if missing := self._step([None, *next(gradients)[1:]], may_refuse=True).difference:
            result.difference = missing.reworded(f"when a parameter has no gradient, as a frozen one, {missing}")
            return result
        self._summarise()
        return result

    def _step(self, gradients: Gradients, *, in_full: bool = False, may_refuse: bool = False) -> Outcome:
        reference, candidate = self._sides
        weights = {name: weight.detach().clone() for name, weight in reference.parameters.items()}
        reruns = reference.rerun(gradients), candidate.rerun(gradients)
        try:
            expected = reruns[0](None)
        except Exception:
            if may_refuse:
                return Outcome()
            raise
        try:
            found = reruns[1](None)
        except Exception as error:
            sentence = f"the candidate raised {describe_fault(error)}"
            return Outcome(Difference(sentence, "exception", found=type(error).__name__))

        shared = [place for place in expected if place in found and _are_alike(expected[place], found[place])]
        self._shared_state |= {_key(place) for place in shared if place.role == "state"}
        self._lone_state |= {_key(place) for place in {*expected, *found} - {*shared}}
        shared.sort(key=lambda place: place.role != "update")

        def compared(values: Values) -> Values:
            return {place: values[place] for place in shared if place in values}

        ends = reference.snapshot(), candidate.snapshot()
        again = (lambda mode: compared(reruns[0](mode))), (lambda mode: compared(reruns[1](mode)))
        with quietly():
            outcome = self._judge(step_evidence(again, compared(expected), compared(found), weights), in_full=in_full)
        for end in ends:
            end.restore()
        # The reference goes on from the candidate's numbers, so that rounding error does not accumulate.
        theirs, ours = reference.tensors(), candidate.tensors()
        with torch.no_grad():
            for place in theirs.keys() & ours.keys() & {*shared}:
                theirs[place].copy_(ours[place])
        return outcome

    def _summarise(self) -> None:
        result, outcome = self._result, self._outcome
        state = f", and the state {listing(sorted(self._shared_state))}" if self._shared_state else ""
        result.compared = f"the updates of {len(self._sides[0].parameters):,} parameter(s){state}"
        if lone := sorted(self._lone_state - self._shared_state):
            result.notes.append(f"The state {listing(lone)} has no counterpart, and is tested through the updates.")
        result.not_compared, result.is_exact = outcome.gaps, outcome.is_exact
        result.resolution = {"update": outcome.resolution["update"]} if "update" in outcome.resolution else {}
        result.notes += outcome.notes
        if outcome.formulas_agree:
            result.notes.append("The sides also agree in float64, so they have the same formula.")


def _are_alike(a: Any, b: Any) -> bool:
    """Return whether two values under one name can mean the same. A quantised or factored moment does not."""
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.shape == b.shape and (a.is_floating_point() == b.is_floating_point() or not a.ndim)
    return a is not None and b is not None


def _key(place: Place) -> str:
    return place.path.rpartition("[")[2].strip("']")


def _trained_weights(model: Any) -> tuple[dict[str, Tensor], set[str]]:
    """Return the trained weights by name, and the names of those whose gradients are sparse."""
    sparse = set[str]()
    if isinstance(model, nn.Module):
        weights: dict[str, Any] = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        tables = [part for part in model.modules() if isinstance(part, nn.Embedding | nn.EmbeddingBag) and part.sparse]
        sparse = {name for name, weight in weights.items() if any(weight is table.weight for table in tables)}
    else:
        given = model if isinstance(model, Iterable) and not isinstance(model, Tensor) else [model]
        weights = {f"parameter {k}": weight for k, weight in enumerate(given)}
    if not weights or not all(isinstance(weight, Tensor) for weight in weights.values()):
        raise ArgumentError("model must be a module with parameters to train, or a list of tensors.")
    return weights, sparse


def _random_gradients(weights: dict[str, Tensor], sparse: set[str], seed: int) -> Iterator[Gradients]:
    """Noise around a fixed direction. A tenth of the elements are so small that an epsilon matters."""
    generator = torch.Generator().manual_seed(seed)

    def uniform(weight: Tensor) -> Tensor:
        return torch.rand(weight.shape, generator=generator)

    def normal(weight: Tensor) -> Tensor:
        dtype = torch.promote_types(weight.dtype, torch.float32)
        return torch.randn(weight.shape, generator=generator, dtype=dtype)

    sizes = {name: torch.where(uniform(w) < 0.1, 1e-6 ** uniform(w), 1) for name, w in weights.items()}
    directions = {name: normal(weight) for name, weight in weights.items()}
    while True:
        for scale in SCALES:
            gradients: Gradients = []
            for name, weight in weights.items():
                gradient = scale * sizes[name] * (normal(weight) + directions[name] / 2)
                gradient = torch.empty_like(weight).copy_(gradient)
                if name in sparse:  # Half as many rows as the table has, some of them twice.
                    rows = torch.randint(len(weight), (1, len(weight) // 2 + 1), generator=generator).to(weight.device)
                    gradient = torch.sparse_coo_tensor(
                        rows, gradient[: rows.numel()], weight.shape, check_invariants=False
                    )
                gradients.append(gradient)
            yield gradients


def _measure(steppers: tuple[_Stepper, _Stepper], gradients: Gradients, time_s: float) -> Costs:
    def side(stepper: _Stepper) -> Side:
        def step(*given: Tensor) -> None:
            for parameter, gradient in zip(stepper.parameters.values(), given, strict=True):
                parameter.grad = gradient
            stepper.optimizer.step()

        return Side(step)

    sides = side(steppers[0]), side(steppers[1])
    costs = measure(sides, [Call(*gradients)], Trial(gradients=False), time_s, vary=False)
    before, after = (peak + _state_mb(stepper) for peak, stepper in zip(costs.peak_mb, steppers, strict=True))
    return replace(costs, peak_mb=(before, after), timed="a step")


def _state_mb(stepper: _Stepper) -> float:
    tensors = (x for x in mutable_parts([vars(stepper.optimizer)]) if isinstance(x, Tensor))
    return sum(x.numel() * x.itemsize for x in tensors if not isinstance(x, nn.Parameter)) / MIB
