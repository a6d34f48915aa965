"""How often `check_pair` and `assert_close` crash, miss a bug or raise a false alarm, on pairs that are drawn by seed.

Plain torch in float64 says which pairs are right. A draw is repeated if its reference raises, if it should be right
and is not, or if its mutation does not show on the given inputs.
"""

import argparse
import copy
import logging
import math
import random
import sys
import traceback
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks.drawn.pairs import SOURCES, Pair, architecture, mutated, python_reference
from fastexp import check_pair
from fastexp.support.machine import usable_cores

RIGHT_BELOW, WRONG_FROM, SLIGHT_BELOW, PLAINLY_WRONG_FROM = 1e-5, 2e-4, 1e-2, 0.5
MOST_FALSE_ALARMS, MOST_UNSETTLED = 0.005, 0.05


class Score(NamedTuple):
    name: str
    source: str
    error: float
    has_output: bool
    verdict: str
    is_close: bool
    text: str


def results(side: Any, pair: Pair, *, wide: bool, gradients: bool, training: bool | None = None) -> list[Tensor]:
    """What a careful user compares: outputs, gradients under a random upstream gradient, and buffers."""

    def prepare(x: Tensor) -> Tensor:
        x = x.detach().double() if wide and x.is_floating_point() else x.detach().clone()
        return x.requires_grad_(gradients and x.is_floating_point())

    weights, buffers = list[Tensor](), list[Tensor]()
    if isinstance(side, nn.Module):
        side = copy.deepcopy(side).double() if wide else copy.deepcopy(side)
        weights = [weight for _, weight in sorted(side.named_parameters()) if weight.requires_grad]
        buffers = [buffer for _, buffer in sorted(side.named_buffers())]
        if training is not None:
            side.train(training)
    given = tree_map_only(Tensor, prepare, (pair.call.args, pair.call.kwargs))
    args, kwargs = tree_map_only(Tensor, Tensor.clone, given)
    torch.manual_seed(0)
    leaves = tree_leaves(side(*args, **kwargs))
    outputs = [torch.as_tensor(x).to_dense() for x in leaves if isinstance(x, Tensor | int | float)]
    sources = [x for x in (*tree_leaves(given), *weights) if isinstance(x, Tensor) and x.requires_grad and gradients]
    torch.manual_seed(0)
    if sources and (roots := [x for x in outputs if x.requires_grad]):
        torch.autograd.backward(roots, [torch.randn(x.shape).bfloat16().to(x.dtype) for x in roots])
    found = [torch.zeros_like(x) if x.grad is None else x.grad.to_dense() for x in sources]
    return [x.detach() for x in (*outputs, *found, *buffers)]


def error_of(pair: Pair, gradients: bool, training: bool | None = None, *, wide: bool = True) -> float:
    """The largest relative error of any result, in float64 or as given."""
    expected, found = (results(x, pair, wide=wide, gradients=gradients, training=training) for x in pair[1:3])
    expected, found = ([x.to(torch.complex128).flatten() for x in side] for side in (expected, found))
    floor = (1e-6 if wide else 1e-2) * max((float(x[x.isfinite()].norm()) for x in expected), default=0) + 1e-12
    gaps = [(a - b)[(a != b) & ~(a.isnan() & b.isnan())].norm() for a, b in zip(expected, found, strict=True)]
    errors = (gap / (a[a.isfinite()].norm() + floor) for gap, a in zip(gaps, expected, strict=True))
    return max((float(error.nan_to_num(math.inf)) for error in errors), default=0.0)


def can_differentiate(side: Any, pair: Pair) -> bool:
    with suppress(Exception):
        results(side, pair, wide=False, gradients=True)
        return True
    return False


def draw(chance: random.Random, source: Any, kind: str) -> tuple[Pair, float, bool, bool]:
    """A pair and its error; whether it has gradients, and whether to check it for inference. Raises if it is unfit."""
    torch.manual_seed(chance.getrandbits(32))
    pair = source(chance, chance.choice([torch.float32, torch.bfloat16]))
    offers, gives = (can_differentiate(side, pair) for side in pair[1:3])
    expected, found = (results(side, pair, wide=False, gradients=offers and gives) for side in pair[1:3])
    assert [(x.dtype, x.shape) for x in expected] == [(x.dtype, x.shape) for x in found]
    assert error_of(pair, offers and gives) < RIGHT_BELOW
    assert error_of(pair, offers and gives, wide=False) < PLAINLY_WRONG_FROM  # Such as NaN on one side alone.
    for_inference = not gives and (offers or source is python_reference)  # torch's prims have no backward pass.
    if isinstance(pair.reference, nn.Module):
        errors = [0.0]
        with suppress(Exception):
            errors.append(error_of(pair, offers and gives, not pair.reference.training))
        assert max(errors) < RIGHT_BELOW
    if kind == "right":
        return pair, 0.0, offers and gives, for_inference
    pair = mutated(pair, chance, slightly=kind == "slight")
    results(pair.candidate, pair, wide=False, gradients=offers and gives)
    error = error_of(pair, offers and gives)
    assert error >= WRONG_FROM
    assert (error < SLIGHT_BELOW) == (kind == "slight")
    return pair, error, offers and gives, for_inference


def score(seed: int, number: int) -> Score:
    chance = random.Random(f"{seed} {number}")
    (source,) = chance.choices(list(SOURCES), list(SOURCES.values()))
    kind = "right" if number % 5 < 3 else "slight" if number // 5 % 3 == 0 else "wrong"
    for attempt in count():
        with suppress(Exception):
            pair, error, gradients, for_inference = draw(random.Random(f"{seed} {number} {attempt}"), source, kind)
            break
    expected, found = (results(side, pair, wide=False, gradients=gradients) for side in pair[1:3])
    is_close = False
    with suppress(AssertionError):
        torch.testing.assert_close(found, expected, equal_nan=True)
        is_close = True
    outputs = results(pair.reference, pair, wide=False, gradients=False)
    try:
        with torch.set_grad_enabled(
            not for_inference
        ):  # As the message advises, if the candidate has no backward pass.
            result = check_pair(*pair[1:], time_s=0)
        verdict, text = str(result.verdict), str(result)
    except Exception:
        verdict, text = "crash", traceback.format_exc(limit=-4)
    has_output = any(x.numel() and not x.isnan().all() for x in outputs)
    return Score(f"{number} {pair.name}", source.__name__, error, has_output, verdict, is_close, text)


def _start() -> None:
    torch.set_num_threads(1)
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--checks", type=int, default=1000)
    parser.add_argument("--only", type=int, nargs="+", help="the numbers of the checks to repeat")
    arguments, counts, architectures = parser.parse_args(), Counter[str](), set[str]()
    with ProcessPoolExecutor(usable_cores(), initializer=_start) as pool:
        for own in pool.map(partial(score, arguments.seed), arguments.only or range(arguments.checks)):
            passes, kind = own.verdict in ("identical", "equivalent"), "wrong" if own.error else "right"
            outcome = f"{kind}, {'passed' if passes else own.verdict}"
            outcome += " without an output" * (not own.has_output and outcome == "right, unsettled")
            counts.update(
                [kind, outcome, own.source, f"assert_close: {kind}, {'passed' if own.is_close else 'failed'}"]
            )
            counts["wrong by under 1%"] += 0 < own.error < SLIGHT_BELOW
            counts["right with an output"] += own.has_output and not own.error
            architectures |= {own.name.split()[1]} if own.source == architecture.__name__ else set()
            if outcome not in ("right, passed", "wrong, different", "right, unsettled without an output"):
                print(f"{outcome}: {own.name}. {own.text[:700]}\n", flush=True)
    print(*(f"{n:5} {name}" for name, n in sorted(counts.items())), f"{len(architectures):5} architectures", sep="\n")
    sys.exit(
        bool(counts["right, crash"] + counts["wrong, crash"] + counts["wrong, passed"])
        or counts["right, different"] >= MOST_FALSE_ALARMS * counts["right"] > 0
        or counts["right, unsettled"] >= MOST_UNSETTLED * counts["right with an output"] > 0
    )


if __name__ == "__main__":
    main()
