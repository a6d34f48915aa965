"""Finding a script's parameters and buffers, naming them, and following them into a model that resumes."""

import gc
import math
import re
import weakref
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from dataclasses import replace as replaced
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from ...support.fingerprints import Fingerprint, added, chunks, in_float64, noise, of_block
from ...support.step_hooks import replace
from .draws import random_state
from .settings import EDGE, RecorderSettings, WeightPiece

# One parameter as blocks of A's parameters: reading it, pinning it, and passing its first values on.
# A block is all of a parameter, this rank's shard of it, or the part that A holds under another name.

PIN_SHARE, PIN_FLOOR, PINNED_GRADIENT = 0.35, 0.007, 0.03
"""Half-widths of uniform noise. Its rms is 0.2 of each weight, and at least 0.004."""


class Refusal(Exception):
    """A script does something that cannot be followed."""


@dataclass
class Weight:
    name: str
    tensor: Tensor
    pieces: list[WeightPiece]
    copy: Tensor | None = None
    """The model's own parameter, if `tensor` is the optimizer's master copy of it."""
    first: Tensor | None = None
    """Its first values in bfloat16, which is small, and the same whichever dtype the script keeps them in."""
    base: dict[str, Fingerprint] = field(default_factory=dict)
    """Its update is measured from these."""
    version: int = 0
    is_trained: bool = False
    has_optimizer: bool = False
    has_moved: bool = False

    @property
    def replica(self) -> int | None:
        """Which copy of a sharded whole this rank helps to hold. None if it holds all."""
        tensor: Any = self.tensor
        if not is_sharded(tensor):
            return None
        places = zip(tensor.placements, tensor.device_mesh.get_coordinate(), tensor.device_mesh.shape, strict=True)
        number = 0
        for placement, index, size in places:
            number = number * size + index if placement.is_replicate() else number
        return number

    def blocks(self, tensor: Any) -> Iterator[tuple[str, Tensor, int, int]]:
        """Yield views of the weight, or of a tensor like it: A's name for each, and its first row and column there."""
        own: Any = self.tensor
        shape, offset = (*own.shape, 1, 1), [0, 0]
        if is_sharded(own):
            from torch.distributed.tensor._utils import compute_local_shape_and_global_offset as locate

            offset = [*locate(own.shape, own.device_mesh, own.placements)[1], 0, 0]
            if is_sharded(tensor):
                tensor = tensor.redistribute(placements=own.placements).to_local()
            if tensor.shape[2:] != own.shape[2:]:
                raise Refusal(f"its parameter {self.name} is sharded beyond its second axis")
        local = tensor.data.to_dense()
        local = local.reshape(-1, 1) if local.ndim < 2 else local
        for piece in map(WeightPiece._make, self.pieces):
            view, corner = local, []
            for axis in (0, 1):
                low = max(piece.start[axis], offset[axis])
                high = min(piece.start[axis] + piece.size[axis], offset[axis] + local.shape[axis])
                view = view.narrow(axis, min(low - offset[axis], view.shape[axis]), max(high - low, 0))
                corner.append(low - piece.start[axis])
            row, column = reversed(corner) if piece.transposed else corner
            column = (piece.start_in_a[1] + column) * math.prod(shape[2:])
            if view.numel():
                yield piece.name, view.T if piece.transposed else view, piece.start_in_a[0] + row, column

    def fingerprints(self, tensor: Tensor | None = None, scale: float = 1.0) -> dict[str, Fingerprint]:
        found: dict[str, Fingerprint] = {}
        for name, block, row, column in self.blocks(self.tensor if tensor is None else tensor):
            squares, count, *projections = of_block(block, row, column)
            found[name] = added(found.get(name), [squares / scale**2, count, *(x / scale for x in projections)])
        return found

    def outlines(self) -> Iterator[dict[str, Any]]:
        """Yield each block's sums and its part of the first row and column, to pair and judge first values by."""
        for name, block, row, column in self.blocks(self.tensor):
            first_column = (
                block.as_strided(block.shape[:1], block.stride()[:1])[: max(EDGE - row, 0)] if not column else block[:0]
            )
            first_row = block[0].flatten()[: max(EDGE - column, 0)] if not row else block[:0]
            yield {
                "name": name,
                "shape": next(piece[1] for piece in self.pieces if piece[0] == name),
                "fingerprint": of_block(block, row, column),
                "sum": sum(in_float64(chunk).sum().item() for _, chunk in chunks(block)),
                "edges": [[row, _listed(first_column)], [column, _listed(first_row)]],
            }

    def keep_first(self) -> None:
        if self.first is None:
            local = self.tensor.to_local() if is_sharded(self.tensor) else self.tensor  # type: ignore[attr-defined]
            dtype = local.dtype if local.is_complex() else torch.bfloat16
            self.first = torch.empty_like(local, dtype=dtype).copy_(local)  # `to` would count as the script's cast.

    def pin(self, step: int) -> None:
        """Set it to its first values, plus noise that follows from A's name for it and the step."""
        for (block, change), (_, first, *_) in zip(
            self._noises(self.tensor, step), self._chunks(self.first), strict=True
        ):
            first = first.to(block.device, torch.promote_types(first.dtype, torch.float32))
            block.copy_(first.abs().mul_(PIN_SHARE).clamp_(min=PIN_FLOOR).mul_(change) + first)

    def pin_gradient(self, step: int) -> None:
        """Replace the gradient."""
        # Both sides' optimizers then get the same, so that a fault in an update stands out from rounding.
        old = self.tensor.grad
        assert old is not None
        is_odd = old.is_sparse or getattr(old, "placements", None) != getattr(self.tensor, "placements", None)
        gradient = torch.empty_like(self.tensor) if is_odd else old
        for block, change in self._noises(gradient, -step):
            block.copy_(change.mul_(PINNED_GRADIENT))
        if is_odd:
            self.tensor.grad = gradient.to_sparse(old.sparse_dim()) if old.is_sparse else gradient

    def shake(self, size: float, step: int) -> None:
        for block, change in self._noises(self.tensor, f"shake {step}"):
            block.addcmul_(block, change.to(block.dtype), value=size)

    def load(self, saved: dict[str, list[tuple[Tensor, int, int]]]) -> None:
        """Take the values of blocks that A saved, wherever they overlap its own."""
        for name, block, row, column in self.blocks(self.tensor):
            own = block.reshape(len(block), -1).clone()
            for theirs, their_row, their_column in saved.get(name, ()):
                top, left = max(row, their_row), max(column, their_column)
                target, source = own[top - row :, left - column :], theirs[top - their_row :, left - their_column :]
                n_rows, n_columns = map(min, target.shape, source.shape)
                target[:n_rows, :n_columns] = source[:n_rows, :n_columns]
            block.copy_(own.view(block.shape))

    def _chunks(self, tensor: Tensor | None) -> Iterator[tuple[str, Tensor, int, int]]:
        for name, block, row, column in self.blocks(tensor):
            yield from ((name, chunk, row + start, column) for start, chunk in chunks(block))

    def _noises(self, tensor: Tensor, salt: object) -> Iterator[tuple[Tensor, Tensor]]:
        for name, chunk, row, column in self._chunks(tensor):
            yield chunk, noise(zlib.crc32(f"{name} {salt}".encode()) >> 2, chunk, row, column)


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "placements")


def _listed(edge: Tensor) -> list[float]:
    return [float(f"{x:.6g}") for x in in_float64(edge).flatten().tolist()]


WRAPPERS = re.compile(r"^(module\.)+|\b(_orig_mod|_checkpoint_wrapped_module|_forward_module)(\.|$)")
NEAR = 0.5


class ScriptWeights:
    def __init__(self, settings: RecorderSettings) -> None:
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
        # A framework may call only a model's parts, compiled code hides all calls, and nobody calls an average.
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
        """Return the model's layer names by their ids."""
        # Where B is laid out otherwise, only parameters can say what A calls a layer.
        models = {prefix: model for prefix, known in self._models.items() if (model := known()) is not None}
        names = {id(m): p + WRAPPERS.sub("", name) for p, model in models.items() for name, m in model.named_modules()}
        if self._settings.pieces:
            owned = {id(layer): self.of(layer.parameters(False)) for layer in module.modules()}
            names = {key: own[0].pieces[0][0].rpartition(".")[0] for key, own in owned.items() if own}
        return {key: name.rstrip(".") for key, name in names.items() if key != id(module)}

    def buffers(self, *, everything: bool) -> Iterator[tuple[str, Fingerprint, bool]]:
        """Yield each buffer with whether it has ever changed."""
        # Unless `everything` is asked for, only those that have.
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
        """Yield tensors outside all modules and optimizers that are near a trained weight, as a moving average is."""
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
        """Return the state for the next program of the command, which may resume this one's training."""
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
        """Return whether a new model goes on from an earlier one's trained weights, and is not just a copy of it."""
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
        whole = WeightPiece(name, shape, (0, 0), ((*shape, 1)[0], (*shape, 1, 1)[1]), (0, 0))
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
