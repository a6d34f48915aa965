"""Compiles every Triton kernel for one architecture, which needs no GPU, and prints their names.

It is a program of its own because a process that interprets kernels cannot compile them.
"""

import sys

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from fastexp.losses.axe.in_triton import kernels as axe
from fastexp.optimizers import in_triton as tables

INDICES = ("ids", "input_lengths", "target_lengths", "places", "targets", "is_valid")
STORED = ("logits", "gradient", "table", "sums", "values")
BLOCKS = {"BLOCK": 4096, "ID_BLOCK": 128}
VARIANTS = [
    (axe.list_ids, {"BLOCK": 1024}),
    *((axe.score_positions, {"SMOOTH": smooth, **BLOCKS}) for smooth in (False, True)),
    (axe.find_paths, {"BLOCK": 128}),
    (axe.write_gradient, BLOCKS),
    *((tables.update_rows, {"RULE": rule, "TILE": 8, "COLUMNS": 64}) for rule in ("sgd", "adagrad", "rowwise_adagrad")),
]


def kind(name, annotation, stored):
    if annotation is int:
        return "i64" if name.endswith("stride") else "i32"
    if annotation is triton.language.tensor:
        special = {"moves": "i8", "rows": "i32"} | dict.fromkeys(INDICES, "i64") | dict.fromkeys(STORED, stored)
        return "*" + special.get(name, "fp64" if stored == "fp64" else "fp32")
    return "constexpr" if name.isupper() else "fp64"


if __name__ == "__main__":
    capability, stored = int(sys.argv[1]), sys.argv[2]
    for kernel, constants in VARIANTS:
        signature = {name: kind(name, kernel.fn.__annotations__[name], stored) for name in kernel.arg_names}
        compiled = triton.compile(ASTSource(kernel, signature, constants), target=GPUTarget("cuda", capability, 32))
        assert f".target sm_{capability}" in compiled.asm["ptx"]
        assert compiled.asm["cubin"]
        print(kernel.fn.__name__)
