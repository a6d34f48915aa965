"""Reporting each training step, and taking the weights and gradients that come in answer."""

import atexit
import sys
import weakref
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any, Literal

import torch
import torch._inductor.config
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from .hooks import StepHooks, replace, watch_clipping, watch_modules
from .messages import Step, Tensors
from .precision import Precision
from .settings import Settings
from .sketches import Sketches, random_state, targets_of, tensors_in
from .weights import Weights, on_host

SETTINGS = ("lr", "weight_decay", "betas", "eps", "momentum", "dampening", "alpha", "nesterov", "amsgrad", "maximize")


@dataclass
class _Seen:
    """Of the step in progress."""

    loss: float = 0.0
    unclipped: Tensors = field(default_factory=dict)
    clipped: Tensors = field(default_factory=dict)
    gradients: Tensors = field(default_factory=dict)
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)
    sketches: Sketches = field(default_factory=Sketches)
    draws: dict[str, int] = field(default_factory=dict)
    has_forward: bool = False
    has_backward: bool = False
    has_update: bool = False


class Recorder(StepHooks):
    """A step ends at the next forward or backward pass, so that it includes all optimizers and any edits by hand."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._weights, self._precision, self._seen = Weights(), Precision(settings.in_float32), _Seen()
        self._optimizers = weakref.WeakValueDictionary[int, Optimizer]()  # In the order of their making.
        self._loaded: set[int] = set()
        self._n_workers, self._place = 0, (0, 1)

    def install(self) -> None:
        super().install()
        self._precision.install()
        self._weights.watch_new_modules()
        watch_modules(self._before_forward)
        watch_clipping(self._before_clipping, self._after_clipping)
        replace(Optimizer, "add_param_group", self._add_param_group)
        replace(nn.Module, "load_state_dict", self._load_state_dict)
        replace(DataLoader, "__iter__", self._iterate_loader)
        torch._inductor.config.fallback_random = True  # Compiled dropout then draws what eager dropout does.
        atexit.register(self._end_script)

    def _before_forward(self, module: nn.Module, arguments: Any) -> Callable[[Any], None] | None:
        if self.is_busy or (first := next(module.parameters(), None)) is None:
            return None
        self._end_step_if_updated()
        self._meet(module.parameters())
        seen, phase = self._seen, "training" if torch.is_grad_enabled() else "evaluation"
        name, state = self._weights.names.get(id(first), ""), random_state()
        seen.has_forward |= phase == "training"
        seen.sketches.add(phase, "input", name, [x for x in tensors_in(arguments) if x.grad_fn is None])

        def after(output: Any) -> None:
            self._meet(module.parameters())  # A lazy module has them only now.
            seen.sketches.add(phase, "output", name, list(tensors_in(output)))
            if (moved := random_state()) != state:
                seen.draws[phase] = zlib.crc32(f"{state} {moved}".encode(), seen.draws.get(phase, 0))

        return after

    def before_backward(self, tensors: Any) -> None:
        self._end_step_if_updated()
        self._meet_all()
        for loss in [tensors] if isinstance(tensors, Tensor) else tensors:
            if isinstance(loss, Tensor) and loss.numel() == 1:
                self._seen.loss += loss.item() / self._precision.scale
                self._seen.sketches.add("training", "target", "", targets_of(loss))

    def after_backward(self) -> None:
        self._note_place()
        self._seen.has_backward = True
        self._seen.unclipped, self._seen.clipped = self._gradients(self._weights.parameters.values()), {}

    def _before_clipping(self) -> None:
        if not self._seen.clipped:
            self._seen.unclipped = self._gradients(self._weights.parameters.values())

    def _after_clipping(self) -> None:
        self._seen.clipped = self._gradients(self._weights.parameters.values())

    def before_update(self, optimizer: Optimizer) -> None:
        self._meet_all()
        self._meet(_parameters_of(optimizer))
        self._note_place()
        scale = float(getattr(optimizer, "grad_scale", None) or 1)  # A fused optimizer unscales for itself.
        gradients = self._gradients(_parameters_of(optimizer), scale)
        self._seen.gradients |= gradients
        if not self._seen.has_backward:  # They come from torch.autograd.grad.
            self._seen.unclipped = gradients | self._seen.unclipped
        for group in optimizer.param_groups:
            settings = {key: _plain(group[key]) for key in SETTINGS if key in group}
            self._seen.settings |= {self._weights.names[id(p)]: settings for p in group["params"] if p.grad is not None}
        answer = self.channel.ask({"kind": "gradients", "names": list(gradients)})
        self._weights.overwrite_gradients(answer, scale)

    def after_update(self, optimizer: Optimizer) -> None:
        self._seen.has_update = True
        # Compiled code may hide every forward pass. The next weights must then be in place before it starts.
        waiting = (p for other in self._optimizers.values() for p in _parameters_of(other) if p.grad is not None)
        if not self._seen.has_forward and all(self._weights.names.get(id(p)) in self._seen.gradients for p in waiting):
            self._report("step")

    def _note_place(self) -> None:
        """The script may have left its process group by the time that its last step is reported."""
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            self._place = torch.distributed.get_rank(), torch.distributed.get_world_size()

    def _gradients(self, parameters: Iterable[Tensor], scale: float | None = None) -> Tensors:
        return {
            self._weights.names[id(p)]: on_host(p.grad, widened=True).div_(scale or self._precision.scale_of(p))
            for p in parameters
            if p.grad is not None
        }

    def _meet_all(self) -> None:
        if not self._seen.has_backward and not self._seen.has_update:
            self._meet(p for optimizer in self._optimizers.values() for p in _parameters_of(optimizer))
            self._meet(self._weights.of_all_modules())

    def _meet(self, parameters: Iterable[Tensor]) -> None:
        if not (met := self._weights.meet(parameters)):
            return
        if reason := self._refusal(met):
            self.channel.ask({"kind": "refusal", "reason": reason})
        self._precision.look_at_tf32()
        tensors = {name: on_host(weight) for name, weight in met.items()}
        fixed = [name for name, weight in met.items() if not weight.requires_grad or id(weight) in self._loaded]
        answer = self.channel.ask(
            {"kind": "weights", "tensors": tensors, "fixed": fixed, "random_state": random_state()}
        )
        self._weights.overwrite(answer)

    def _refusal(self, met: Tensors) -> str | None:
        for name, weight in met.items():
            if type(weight.data) is not Tensor or weight.is_meta or hasattr(weight, "_fsdp_flattened"):
                return f"its parameter {name} is sharded, quantised or not in memory, which is not supported"
        script = Path(getattr(sys.modules["__main__"], "__file__", None) or "")
        if self.settings.moved and script.is_relative_to(tree := self.settings.moved[0]):
            own = Path(self.settings.moved[1], script.relative_to(tree))
            if not script.is_relative_to(sys.prefix) and not (own.exists() and own.samefile(script)):
                return f"it runs the working tree's {script.name}, and not the revision's. Give a relative path"
        return None

    def _end_step_if_updated(self) -> None:
        if self._seen.has_update or (self._seen.has_backward and self._weights.have_changed()):
            self._report("step")

    def _end_script(self) -> None:
        if self.channel.is_used:
            self._end_step_if_updated()
            self._report("end")

    def _report(self, kind: Literal["step", "end"]) -> None:
        seen, self._seen = self._seen, _Seen()
        updates, (buffers, changed_buffers) = self._weights.take_updates(), self._weights.take_buffers()
        # A parameter that is updated by hand has the gradient of the last backward pass, or of any clipping.
        by_hand = {name: x for name, x in (seen.clipped or seen.unclipped).items() if name in updates}
        step = Step(
            rank=self._place[0],
            n_ranks=self._place[1],
            loss=seen.loss,
            unclipped=seen.unclipped,
            gradients=by_hand | seen.gradients,
            updates=updates,
            weights={name: on_host(self._weights.parameters[name]) for name in updates if self.settings.leads},
            buffers=buffers,
            changed_buffers=changed_buffers,
            settings=seen.settings,
            sketches=seen.sketches.joined(),
            draws=seen.draws,
            clips=bool(seen.clipped),
            overflowed=self._precision.overflowed,
            lower_precision=self._precision.lower,
            n_workers=self._n_workers,
            n_ticks=self.n_ticks,
        )
        self._weights.overwrite(self.channel.ask({"kind": kind, "step": step}))

    def _add_param_group(self, original: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        self._optimizers[id(optimizer)] = optimizer

    def _load_state_dict(self, original: Any, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        keys = original(module, *args, **kwargs)
        self._loaded |= {id(weight) for name, weight in module.named_parameters() if name not in keys.missing_keys}
        return keys

    def _iterate_loader(self, original: Any, loader: DataLoader[Any]) -> Any:
        self._n_workers = max(self._n_workers, loader.num_workers)
        return original(loader)


def _parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return list(map(_plain, value))
    return float(value) if isinstance(value, Real | Tensor) else None
