"""Drawing a pair that should be right, and making a wrong one of it by mutation."""

import copy
import math
import random
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torch._decomp import decomposition_table
from torch.testing._internal.common_methods_invocations import op_db, python_ref_db
from torch.testing._internal.common_modules import module_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_unflatten
from transformers.models.auto import modeling_auto

from benchmarks.rewrites import scaled_gradient
from fastexp import Call

ARCHITECTURES = [
    *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items(),
    *modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES.items(),
]
SMALL = {
    256: "vocab_size",
    64: "intermediate_size ffn_dim d_ff hidden_dim encoder_ffn_dim decoder_ffn_dim moe_intermediate_size",
    32: "hidden_size d_model embedding_size",
    16: "head_dim",
    4: "num_experts num_local_experts n_routed_experts",
    2: "num_hidden_layers decoder_layers num_attention_heads decoder_attention_heads num_key_value_heads "
    "num_experts_per_tok",
    0: "pad_token_id",
}
MOST_PARAMETERS = 1_000_000


class Pair(NamedTuple):
    name: str
    reference: Any
    candidate: Any
    call: Call


class Decomposing(TorchDispatchMode):
    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = decomposition_table.get(operation, operation)(*args, **kwargs or {})
        return operation(*args, **kwargs or {}) if result is NotImplemented else result


def python_reference(chance: random.Random, dtype: torch.dtype) -> Pair:
    info = chance.choice(python_ref_db)
    return Pair(info.name, info.torch_opinfo.op, info.op, _sample(info, chance, dtype))


def decomposition(chance: random.Random, dtype: torch.dtype) -> Pair:
    info = chance.choice(op_db)

    def decomposed(*args: Any, **kwargs: Any) -> Any:
        with Decomposing():
            return info.op(*args, **kwargs)

    return Pair(info.full_name, info.op, decomposed, _sample(info, chance, dtype))


def module(chance: random.Random, dtype: torch.dtype) -> Pair:
    info, training = chance.choice(module_db), chance.random() < 0.5
    sample = chance.choice(list(info.module_inputs_func(info, "cpu", dtype, False, training)))
    call = Call(*sample.forward_input.args, **sample.forward_input.kwargs)
    reference = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs).to(dtype)
    reference.train(training)(*copy.deepcopy(call.args), **call.kwargs)  # A lazy module is initialised by that.
    reference.zero_grad()
    candidate, form = copy.deepcopy(reference), chance.choice(["copied", "copied", "scripted", "exported"])
    if form == "scripted":
        candidate = torch.jit.script(candidate)
    if form == "exported":
        candidate = torch.export.export(candidate, call.args, call.kwargs).module()
    return Pair(f"{info.name}, {form}", reference, candidate, call)


def architecture(chance: random.Random, dtype: torch.dtype) -> Pair:
    """Eager attention against SDPA, or against activation checkpointing."""
    name, class_name = chance.choice(ARCHITECTURES)
    kind, usual = getattr(transformers, class_name), transformers.AutoConfig.for_model(name)
    sizes = {key: size for size, keys in SMALL.items() for key in keys.split() if hasattr(usual, key)}

    def build(attention: str) -> Any:
        return kind(transformers.AutoConfig.for_model(name, **sizes, attn_implementation=attention))

    with torch.device("meta"):
        if build("eager").num_parameters() > MOST_PARAMETERS:
            raise ValueError("It does not shrink.")
    form = "sdpa" if kind._supports_sdpa and chance.random() < 0.6 else "checkpointing"
    reference, candidate = build("eager"), build("sdpa" if form == "sdpa" else "eager")
    candidate.load_state_dict(reference.state_dict())
    ids = torch.randint(3, 256, (2, 12))
    call = Call(input_ids=ids, labels=ids)
    if form == "checkpointing":
        candidate.gradient_checkpointing_enable({"use_reentrant": False})
        call.kwargs["use_cache"] = False  # Checkpointing turns the cache off.
    return Pair(f"{name}, {form}", reference.to(dtype).eval(), candidate.to(dtype).eval(), call)


SOURCES = {python_reference: 0.36, decomposition: 0.32, module: 0.22, architecture: 0.1}


def _sample(info: Any, chance: random.Random, dtype: torch.dtype) -> Call:
    if "empty" in info.name or "jiterator" in info.name or dtype not in info.supported_dtypes("cpu"):
        raise ValueError("It has no result to compare here.")
    sample = chance.choice(list(info.sample_inputs("cpu", dtype, set_seed=False)))
    return Call(sample.input, *sample.args, **sample.kwargs)


def _last_scaled(x: Tensor, size: float) -> Tensor:
    factors = torch.ones(x.numel(), dtype=torch.float64).index_fill_(0, torch.tensor(-1), 1 + size * x.numel() ** 0.5)
    return (x * factors.view(x.shape)).to(x.dtype)


MUTATIONS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "scaled": lambda x, size: x * (1 + size),
    "shifted": lambda x, size: x + size,
    "bent": lambda x, size: x + size * x.tanh().square(),
    "leaking": lambda x, size: x + size * x.roll(1),
    "wrong in one element": _last_scaled,
    "with a scaled gradient": lambda x, size: scaled_gradient(x, 1 + size),
    "with a detached term": lambda x, size: x.lerp(x.detach(), size),
    "detached": lambda x, size: x.detach(),
}


def mutated(pair: Pair, chance: random.Random, *, slightly: bool) -> Pair:
    """One tensor goes wrong: an input of the candidate, or an output of it or of one of its layers."""
    name, k = chance.choice(list(MUTATIONS)), chance.randrange(1000)
    size = math.exp(chance.uniform(*map(math.log, (2e-4, 1e-2) if slightly else (1e-2, 0.5))))

    def change(tree: Any) -> Any:
        leaves, structure = tree_flatten(tree)
        floats = [n for n, x in enumerate(leaves) if isinstance(x, Tensor) and x.is_floating_point() and x.numel()]
        if floats:
            n = floats[k % len(floats)]
            leaves[n] = MUTATIONS[name](leaves[n], size)
        return tree_unflatten(leaves, structure)

    candidate, where = pair.candidate, chance.choice(["input", "output"])
    if isinstance(candidate, nn.Module):
        where, layer = chance.choice(list(candidate.named_modules()))
        layer.register_forward_hook(lambda module, args, output: change(output))
    else:
        candidate = partial(_with_change, candidate, change, where)
    return pair._replace(name=f"{pair.name}: {where or 'output'} {name} ({size:.1g})", candidate=candidate)


def _with_change(function: Any, change: Any, where: str, /, *args: Any, **kwargs: Any) -> Any:
    return function(*change(args), **kwargs) if where == "input" else change(function(*args, **kwargs))
