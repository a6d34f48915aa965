"""Finding a script's parameters and buffers, naming them, and following them into a model that resumes."""

import gc
import re
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import replace as replaced
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from .blocks import Refusal, Weight, is_sharded
from .draws import random_state
from .fingerprints import Fingerprint, in_float64, of_block
from .hooks import replace
from .settings import Piece, Settings

WRAPPERS = re.compile(r"^(module\.)+|\b(_orig_mod|_checkpoint_wrapped_module|_forward_module)(\.|$)")
NEAR = 0.5


class Weights:
    def __init__(self, settings: Settings) -> None:
        self.all: dict[str, Weight] = {}
        self.outlines: list[dict[str, Any]] = []
        """Of those that were met in this step."""
        self._settings = settings
        self._by_id: dict[int, Weight] = {}
        self._models: dict[str, Any] = {}
        """Weak references, by the prefix of their parameters' names."""
        self._modules = weakref.WeakValueDictionary[int, nn.Module]()
        self._optimizers = weakref.WeakValueDictionary[int, Optimizer]()
        self._loaded: set[int] = set()
        self._buffers: dict[str, tuple[Fingerprint, bool]] = {}
        self._reseeded_at = 0
        """A digest of the generator's states that seeding has discarded, since the first module was made."""

    def install(self) -> None:
        """A framework may call only a model's parts, compiled code hides all calls, and nobody calls an average."""
        for name in ("__init__", "__setstate__"):
            replace(nn.Module, name, self._make_module, traceable=True)
        replace(nn.Module, "load_state_dict", self._load_state_dict)
        replace(Optimizer, "add_param_group", self._add_param_group)
        replace(torch, "manual_seed", self._manual_seed)

    def of(self, parameters: Iterable[Tensor]) -> list[Weight]:
        return [self._by_id[id(p)] for p in parameters if id(p) in self._by_id]

    def everything(self) -> list[Tensor]:
        owned = (p for module in list(self._modules.values()) for p in module._parameters.values())
        return [*self._optimized(), *(p for p in owned if type(p) is nn.Parameter and not p.is_meta)]

    def meet(self, parameters: Iterable[Tensor]) -> list[Weight]:
        """Take on those that are new, with all others of the outermost modules that hold them. Returns them."""
        unknown = [p for p in parameters if id(p) not in self._by_id and not is_lazy(p) and p.numel()]
        if not unknown:
            return []
        modules, met = list(self._modules.values()), list[Weight]()
        inner = {id(child) for module in modules for child in module._modules.values()}
        models = sorted((m for m in modules if id(m) not in inner), key=lambda m: len(list(m.parameters())))
        holders = {id(p): model for model in models for p in model.parameters()}
        for model in {id(holders[id(p)]): holders[id(p)] for p in unknown if id(p) in holders}.values():
            met += self._meet_model(model)
        optimized = {id(p) for p in self._optimized()}
        for parameter in (p for p in unknown if id(p) in optimized and id(p) not in holders | self._by_id):
            models_own = (w for w in self.all.values() if w.tensor.requires_grad and id(w.tensor) not in optimized)
            if twin := next((w for w in models_own if _distance(parameter, w.tensor) < 0.01), None):
                twin.copy, twin.tensor, self._by_id[id(parameter)] = twin.tensor, parameter, twin
                twin.base = twin.fingerprints()
            else:
                met.append(self._add(f"parameter {sum(name.startswith('parameter ') for name in self.all)}", parameter))
        return met

    def layer_names(self, module: nn.Module) -> dict[int, str]:
        """By the ids of its layers. Where B is laid out otherwise, only parameters can say what A calls a layer."""
        models = {prefix: model for prefix, known in self._models.items() if (model := known()) is not None}
        names = {id(m): p + WRAPPERS.sub("", name) for p, model in models.items() for name, m in model.named_modules()}
        if self._settings.pieces:
            owned = {id(layer): self.of(layer.parameters(False)) for layer in module.modules()}
            names = {key: own[0].pieces[0][0].rpartition(".")[0] for key, own in owned.items() if own}
        return {key: name.rstrip(".") for key, name in names.items() if key != id(module)}

    def buffers(self, *, everything: bool) -> Iterator[tuple[str, Fingerprint, bool]]:
        """Each with whether it has ever changed. Unless `everything` is asked for, only those that have."""
        for prefix, known in self._models.items():
            for own_name, buffer in known().named_buffers() if known() is not None else ():
                name = prefix + WRAPPERS.sub("", own_name)
                first, has_moved = self._buffers.get(name, (None, False))
                is_plain = type(buffer) is Tensor and buffer.is_floating_point() and not buffer.is_meta
                if is_plain and (everything or has_moved or first is None):
                    now = of_block(torch.atleast_1d(buffer.to_dense()).nan_to_num(0, 0, 0), 0, 0)
                    self._buffers[name] = first or now, has_moved or now != (first or now)
                    yield name, now, self._buffers[name][1]

    def copies(self) -> Iterator[tuple[Weight, Tensor]]:
        """Tensors outside all modules and optimizers that are near a trained weight, as a moving average is."""
        optimizers = list(self._optimizers.values())
        owned = [*self.everything(), *(b for m in list(self._modules.values()) for b in m.buffers(False))]
        owned += [x for optimizer in optimizers for state in optimizer.state.values() for x in state.values()]
        trained = [weight for weight in self.all.values() if weight.is_trained and not is_sharded(weight.tensor)]
        taken = {id(x) for x in [*owned, *(weight.first for weight in self.all.values())]}
        for x in gc.get_objects():
            if type(x) in (Tensor, nn.Parameter) and id(x) not in taken and x.grad_fn is None:
                distances = [_distance(x, weight.tensor) for weight in trained]
                if 0 < min(distances, default=0) < NEAR and x.layout == torch.strided:
                    yield trained[distances.index(min(distances))], x

    def hand_over(self) -> dict[str, Any]:
        """For the next program of the command, which may resume this one's training."""
        bare = {name: vars(replaced(w, tensor=torch.empty(0), copy=None)) for name, w in self.all.items()}
        return {"weights": bare, "buffers": self._buffers, "prefixes": list(self._models)}

    def take_over(self, state: dict[str, Any]) -> None:
        self.all = {name: Weight(**fields) for name, fields in state["weights"].items()}
        self._buffers, self._models = state["buffers"], dict.fromkeys(state["prefixes"], lambda: None)

    def _meet_model(self, model: nn.Module) -> list[Weight]:
        named = [(WRAPPERS.sub("", name), p) for name, p in model.named_parameters(remove_duplicate=False)]
        named = [(name, p) for name, p in named if isinstance(p, nn.Parameter) and not is_lazy(p) and p.numel()]
        prefix = next((prefix for prefix, known in self._models.items() if known() is model), None)
        if prefix is None:
            resumed = [prefix for prefix in self._models if self._resumes(prefix, named)]
            prefix = resumed[0] if resumed else f"model{len(self._models) + 1}." if self._models else ""
            self._models[prefix] = weakref.ref(model)
            for name, parameter in named if resumed else ():
                if weight := self.all.get(prefix + name):
                    self._by_id.pop(id(weight.tensor), None)
                    weight.tensor, self._by_id[id(parameter)] = parameter, weight
        met = []
        for name, parameter in named:
            before = self.all.get(prefix + name)  # Between its steps, FSDP may show gathered copies of its shards.
            if id(parameter) not in self._by_id and not (before and is_sharded(before.tensor)):
                tied = [prefix + other for other, p in named if p is parameter and other != name]
                met.append(self._add(prefix + name, parameter, tied))
        list(self.buffers(everything=False))
        return met

    def _resumes(self, prefix: str, named: list[tuple[str, nn.Parameter]]) -> bool:
        """Whether a new model goes on from the trained weights of an earlier one, and is not just a copy of it."""
        known = [(self.all[prefix + name], p) for name, p in named if prefix + name in self.all]
        trained = [(weight, p) for weight, p in known if weight.is_trained]
        if not trained or not (self._models[prefix]() is None or any(p is trained[0][1] for p in self._optimized())):
            return False
        return all(replaced(weight, tensor=p).fingerprints() == weight.base for weight, p in trained)

    def _add(self, name: str, tensor: Tensor, tied: Iterable[str] = ()) -> Weight:
        if not is_sharded(tensor) and (type(tensor.data) is not Tensor or hasattr(tensor, "_fsdp_flattened")):
            raise Refusal(f"its parameter {name} is of the type {type(tensor).__name__}, which is not supported")
        if tensor.is_meta:
            raise Refusal(f"its parameter {name} is not in memory")
        while name in self.all:  # A layer has been replaced.
            name += "'"
        settings, shape = self._settings, tuple(tensor.shape)
        whole = Piece(name, shape, (0, 0), ((*shape, 1)[0], (*shape, 1, 1)[1]), (0, 0))
        weight = Weight(name, tensor, (settings.pieces or {}).get(name, [whole]))
        self.all[name] = self._by_id[id(tensor)] = weight
        facts = {"is_fixed": not tensor.requires_grad or id(tensor) in self._loaded, "tied": list(tied)}
        facts |= {"replica": weight.replica, "dtype": str(tensor.dtype)[6:]}
        facts["random_state"] = [self._reseeded_at, random_state()]
        self.outlines += [outline | facts for outline in weight.outlines()]
        if settings.saves_weights:
            _save(weight, settings.saves_weights)
        if settings.loads_weights:
            files = {piece[0]: _folder(settings.loads_weights, piece[0]).glob("*") for piece in weight.pieces}
            weight.load({name: [torch.load(file, "cpu") for file in found] for name, found in files.items()})
        return weight

    def _optimized(self) -> list[Tensor]:
        return [p for optimizer in list(self._optimizers.values()) for p in parameters_of(optimizer)]

    def _make_module(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
        original(module, *args, **kwargs)
        if not torch.compiler.is_compiling():
            self._modules[id(module)] = module

    def _add_param_group(self, original: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        self._optimizers[id(optimizer)] = optimizer

    def _manual_seed(self, original: Any, seed: Any) -> Any:
        if self._modules:
            self._reseeded_at = hash((self._reseeded_at, random_state()))
        return original(seed)

    def _load_state_dict(self, original: Any, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        keys = original(module, *args, **kwargs)
        self._loaded |= {id(weight) for name, weight in module.named_parameters() if name not in keys.missing_keys}
        return keys


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _save(weight: Weight, root: str) -> None:
    for name, block, *corner in weight.blocks(weight.tensor):
        folder, partial = _folder(root, name), Path(root, uuid4().hex)  # Several ranks may write the same block.
        folder.mkdir(exist_ok=True)
        torch.save([block.reshape(len(block), -1).clone(), *corner], partial)
        partial.replace(folder / f"{corner}")


def _folder(root: str, name: str) -> Path:
    return Path(root, name.replace("/", "|"))


def _distance(tensor: Tensor, weight: Tensor) -> float:
    """Relative to the weight's norm, from a sample of the elements."""
    if tensor.is_nested or tensor.shape != weight.shape or tensor.layout != torch.strided or tensor.is_meta:
        return torch.inf
    a, b = (in_float64(torch.atleast_1d(x.detach())[:64]).cpu() for x in (tensor, weight))
    return float(((a - b).norm() / b.norm().clamp_min(1e-30)).nan_to_num(torch.inf))
