"""How often fastexp, torch.testing.assert_close and dynamo's `same` give a wrong verdict on a rewrite.

The peers get what a careful user gives them: outputs, buffers, and gradients under a random upstream gradient, for each
case in turn. `same` also gets the reference's results in float64.
"""

import argparse
import copy
import logging
import sys
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.utils import same

from benchmarks.rewrites import KINDS, Kind, Pair, held_out, tuning  # noqa: F401
from fastexp import check_pair
from fastexp.support.trees import leaves, map_leaves

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
MAX_FALSE_ALARMS = 0.01


def results(side: Callable[..., Any], inputs: Any, *, in_float64: bool = False) -> list[Tensor]:
    def prepare(x: Tensor) -> Tensor:
        is_float = x.is_floating_point()
        return (x.double() if in_float64 and is_float else x).detach().clone().requires_grad_(is_float)

    if isinstance(side, nn.Module):
        side = copy.deepcopy(side).double() if in_float64 else copy.deepcopy(side)
    found: list[Tensor] = []
    for case in inputs if isinstance(inputs, list) else [inputs]:
        torch.manual_seed(0)
        arguments = map_leaves(Tensor, prepare, case)
        outputs = [torch.as_tensor(leaf) for _, leaf in leaves(side(*map_leaves(Tensor, Tensor.clone, arguments)))]
        if roots := [output for output in outputs if output.requires_grad]:
            torch.autograd.backward(roots, [torch.randn(x.shape).bfloat16().to(x.dtype) for x in roots])
        # As in fastexp, an input's gradient counts if it is the first, or if the user asked for it.
        given = [(x, own) for x, own in zip(case, arguments, strict=True) if isinstance(x, Tensor)]
        sources = [own for x, own in given if x.requires_grad] or [own for _, own in given if own.requires_grad][:1]
        sources += side.parameters() if isinstance(side, nn.Module) else []
        found += [*outputs, *(torch.zeros_like(x) if x.grad is None else x.grad.clone() for x in sources)]
    return [x.detach() for x in (*found, *(side.buffers() if isinstance(side, nn.Module) else ()))]


def by_assert_close(pair: Pair) -> bool:
    try:
        torch.testing.assert_close(results(pair[1], pair[2]), results(pair[0], pair[2]), equal_nan=True)
    except (AssertionError, RuntimeError):
        return False
    return True


def by_dynamo(pair: Pair) -> bool:
    expected = results(pair[0], pair[2])
    try:
        exact = results(pair[0], pair[2], in_float64=True)
    except RuntimeError:
        exact = None
    try:
        return bool(same(expected, results(pair[1], pair[2]), exact, equal_nan=True))
    except (AssertionError, RuntimeError):
        return False


def by_fastexp(pair: Pair) -> bool:
    return bool(check_pair(*pair, time_s=0))


CHECKERS = {"fastexp": by_fastexp, "assert_close": by_assert_close, "dynamo's same": by_dynamo}


def score(kind: Kind, seeds: range) -> Counter[str]:
    """The runs, and each checker's wrong verdicts."""
    counts, slips = Counter[str](), Counter[str]()
    for dtype in DTYPES:
        for seed in seeds:
            counts["runs"] += 1
            for name, checker in CHECKERS.items():
                torch.manual_seed(seed)
                if checker(kind.build(dtype)) != kind.is_right:
                    counts[name] += 1
                    slips[str(dtype).removeprefix("torch.")] += name == "fastexp"
    where = f"  fastexp in {dict(+slips)}" if +slips else ""
    wrong = "".join(f"{counts[name]:4}" for name in CHECKERS)
    print(f"{'right' if kind.is_right else 'wrong'}  {kind.name:50}{wrong}{where}", flush=True)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--only", default="", help="the kinds whose names contain this")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore")

    totals = {(held, right): Counter[str]() for held in (False, True) for right in (True, False)}
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    for kind in sorted((kind for kind in KINDS if arguments.only in kind.name), key=lambda kind: kind.is_held_out):
        totals[kind.is_held_out, kind.is_right].update(score(kind, seeds), kinds=1)
    print(f"\n| Set | Wrong verdict | Kinds | Runs | {' | '.join(CHECKERS)} |\n|---|---|{'--:|' * (2 + len(CHECKERS))}")
    for (held, right), counts in totals.items():
        cells = ["Held out" if held else "Tuning", "False alarms" if right else "Misses"]
        print(f"| {' | '.join([*cells, *(str(counts[key]) for key in ('kinds', 'runs', *CHECKERS))])} |")
    alarms, misses = (totals[False, right] + totals[True, right] for right in (True, False))
    sys.exit(bool(misses["fastexp"] or alarms["fastexp"] > MAX_FALSE_ALARMS * alarms["runs"]))


if __name__ == "__main__":
    main()
