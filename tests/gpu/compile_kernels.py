"""Compiles, for one architecture and without a GPU, each kernel that real calls launch. Prints their vector loads.

Triton's own binder works out each launch's signature, so what is compiled here is what a card would get. It is a
program of its own because a process that interprets kernels cannot compile them.
"""

import json
import re
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from fastexp.losses.axe_triton import InTriton
from fastexp.losses.sequences import Sentences
from fastexp.optimizers.in_triton import update_table

TARGET, DTYPE = GPUTarget("cuda", int(sys.argv[1]), 32), getattr(torch, sys.argv[2])
vector_loads = {}


def compile_in_place_of_launching(kernel, *args, grid, warmup, **kwargs):
    backend = make_backend(TARGET)
    bound, specialization, options = create_function_from_signature(kernel.signature, kernel.params, backend)(
        *args, **kwargs
    )
    options, signature, constants, attributes = kernel._pack_args(backend, kwargs, bound, specialization, options)
    compiled = triton.compile(ASTSource(kernel, signature, constants, attributes), TARGET, vars(options))
    assert f".target sm_{TARGET.arch}" in compiled.asm["ptx"]
    assert compiled.asm["cubin"]
    found, name = len(re.findall(r"ld\.global[.\w]*\.v[24]", compiled.asm["ptx"])), kernel.fn.__name__
    vector_loads[name] = min(vector_loads.get(name, found), found)


def axe(n_sentences, reduction, *, is_observed):
    logits, targets = torch.zeros(n_sentences, 3, 32_000, dtype=DTYPE), torch.ones(n_sentences, 2, dtype=torch.long)
    lengths = torch.ones(n_sentences, dtype=torch.long)
    form = InTriton(blank=0, delta=1.0, label_smoothing=0.1, validate=False)
    loss, state, _ = form._launch(
        logits, Sentences(targets, lengths, lengths, targets > 0 if is_observed else None), reduction
    )
    form.write_gradient(logits, targets, state, loss.expand(n_sentences), torch.empty_like(logits))


if __name__ == "__main__":
    JITFunction.run = compile_in_place_of_launching
    axe(2, "mean", is_observed=False)
    axe(1, "none", is_observed=True)
    table = torch.zeros(5, 64, dtype=DTYPE)
    for rule in ("sgd", "adagrad", "rowwise_adagrad"):
        update_table(rule, table, table, torch.ones_like(table).to_sparse(1), 0.1, 1e-8)
    print(json.dumps(vector_loads))
