"""Writing a record of each training step, and pinning the weights after it."""

import base64
import multiprocessing.util
import os
import sys
import threading
from array import array
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any

import torch
import torch._inductor.config
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from ...support.fingerprints import Fingerprint, added
from ...support.step_hooks import StepHooks, replace, unseen, watch_modules
from .draws import Draws, random_state
from .fingerprints import Fingerprints, ModelCall, targets_of, tensors_in
from .precision import Precision
from .settings import LAST_STEP_FILE, RecorderSettings, run_folder, write_record
from .weights import Refusal, ScriptWeights, Weight, parameters_of

SETTINGS = ("lr", "weight_decay", "betas", "eps", "momentum", "dampening", "alpha", "nesterov", "amsgrad", "maximize")
CLIPPERS = {"clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_"}
ByWeight = dict[str, dict[str, Fingerprint]]


@dataclass
class _Step:
    facts: dict[str, Any] = field(default_factory=lambda: {"loss": 0.0, "settings": {}, "drawing": {}, "frozen": []})
    fingerprints: Fingerprints = field(default_factory=dict)
    calls: list[ModelCall] = field(default_factory=list)
    unclipped: ByWeight = field(default_factory=dict)
    clipped: ByWeight = field(default_factory=dict)
    gradients: ByWeight = field(default_factory=dict)
    updates: ByWeight = field(default_factory=dict)
    has_backward: bool = False


class ScriptRecorder(StepHooks):
    """A step is closed by the first forward or backward pass after an update, so that it includes all optimizers.

    It is written at the next pass with gradients. By then the script has made its own edits to the weights, and has
    taken back any that it swapped in for evaluation.
    """

    def __init__(self, settings: RecorderSettings) -> None:
        super().__init__()
        self._settings, self._mode, self._weights = settings, settings.mode, ScriptWeights(settings)
        self._draws = Draws(self._mode.draws, self._phase)
        self._precision = Precision(self._mode.dtype, self._draws, lambda: bool(self._call) or self.is_busy)
        self._step, self._number = _Step(), 1
        self._closed: _Step | None = None
        self._call: ModelCall | None = None
        self._pid: int | None = None
        self._n_workers, self._compiles = 0, False

    def install(self) -> None:
        super().install()
        for part in (self._precision, self._weights):
            part.install()
        self._draws.install(is_eager=bool(self._mode.dtype))
        watch_modules(self._before_forward, lambda: bool(self._mode.dtype) or not self._compiles)
        for module in (nn.utils, nn.utils.clip_grad):
            for name in CLIPPERS & vars(module).keys():
                replace(module, name, self._clip)
        replace(DataLoader, "__iter__", self._iterate_loader)
        replace(torch, "compile", self._compile, traceable=True)
        replace(torch.jit._trace, "_check_trace", self._check_trace)
        replace(os, "_exit", self._exit)
        torch._inductor.config.fallback_random = True  # Compiled dropout then draws what eager dropout does.

    def _phase(self) -> str | None:
        return "backward" if self.in_backward else "forward" if self._call else None

    def _before_forward(self, module: nn.Module, args: Any, kwargs: Any) -> Callable[[Any], None] | None:
        if self.is_busy or torch._C._get_tracing_state() or torch._C._are_functorch_transforms_active():
            return None
        if outer := self._call:
            return (lambda output: _add_layer(outer, module, output)) if id(module) in outer.layers else None
        if next(module.parameters(), None) is None:
            return None
        # Reentrant checkpointing runs a layer inside an autograd function, where both kinds of gradient are off.
        is_recomputed = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
        has_gradients = torch.is_grad_enabled() or is_recomputed
        with unseen():
            self._advance(has_gradients)
            self._meet(module.parameters())
            self._precision.follow_tf32()
            layers, state = self._weights.layer_names(module), random_state()
            weights = self._weights.of(module.parameters())
            name = min((piece[0] for weight in weights for piece in weight.pieces), default="")  # Alike in any layout.
            if name not in self._step.facts["frozen"] and not any(
                w.tensor.requires_grad or w.has_moved or w.is_trained for w in weights
            ):
                self._step.facts["frozen"].append(name)
            call = self._call = ModelCall(name, layers, is_recomputed)
            for label, tensor in (*tensors_in(args), *tensors_in(kwargs)):
                if tensor.grad_fn is None:
                    call.add("input", call.name, label, tensor)

        def after(output: Any) -> None:
            self._call = None
            with unseen():
                self._meet(module.parameters())  # A lazy module has them only now.
                call.add_outputs(output)
                call.has_drawn = random_state() != state
            self._step.calls.append(call)
            if not has_gradients:  # A long evaluation must not pile up.
                self._add_calls([self._step.calls.pop()])

        return after

    def before_backward(self, tensors: Any) -> None:
        self._advance(has_gradients=True)
        if not self._step.has_backward:
            self._meet(self._weights.everything(), is_late=not self._step.calls)
        self._precision.follow_tf32()
        for loss in [tensors] if isinstance(tensors, Tensor) else tensors:
            if isinstance(loss, Tensor) and loss.numel() == 1:
                self._step.facts["loss"] += loss.item() / self._precision.scale
                self._step.calls.append(call := ModelCall("", {}, is_training=True))
                for k, target in enumerate(targets_of(loss)):
                    call.add("target", "", str(k), target)

    def after_backward(self) -> None:
        self._step.has_backward = True
        self._step.unclipped, self._step.clipped = self._gradients(self._weights.all.values(), of_model=True), {}

    def _clip(self, original: Any, parameters: Any, *args: Any, **kwargs: Any) -> Any:
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        weights = self._weights.of(parameters)
        of_model = any(weight.copy is parameters[0] for weight in weights[:1])
        with unseen():
            self._step.unclipped |= self._gradients((w for w in weights if w.name not in self._step.clipped), of_model)
        norm = original(parameters, *args, **kwargs)
        with unseen():
            self._step.clipped |= self._gradients(weights, of_model)
        return norm

    def before_update(self, optimizer: Optimizer) -> None:
        if not self._step.has_backward and not self.in_backward:  # The gradients come from torch.autograd.grad.
            self._meet(self._weights.everything())
        self._meet(parameters_of(optimizer))
        for group in optimizer.param_groups:
            settings = {key: _plain(group[key]) for key in SETTINGS if key in group}
            weights = [weight for weight in self._weights.of(group["params"]) if weight.tensor.grad is not None]
            self._step.gradients |= self._gradients(weights)
            for weight in weights:
                weight.keep_first()
                weight.is_trained = weight.has_optimizer = True
                self._step.facts["settings"] |= {piece[0]: settings for piece in weight.pieces}
                if not self._mode.n_free and not isinstance(optimizer, torch.optim.LBFGS):
                    weight.pin_gradient(self._number)

    def after_update(self, optimizer: Optimizer) -> None:
        """Pinning comes at once, so that whatever the script derives from its weights follows the pinned ones."""
        for weight in self._weights.of(parameters_of(optimizer)):
            if weight.is_trained:
                self._add_update(self._step, weight, weight.fingerprints())
                self._pin(weight)

    def _advance(self, has_gradients: bool) -> None:
        """Close the step if it has updated any weight, and write it if the next one has begun."""
        if self._pid is None:
            self._begin()
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            self._refuse("it captures its step in a CUDA graph, whose replays cannot be seen. Compare it without that")
        step = self._step
        for name, gradient in step.unclipped.items():
            weight = self._weights.all[name]
            if not weight.has_optimizer and _differ(now := weight.fingerprints(), weight.base):
                weight.is_trained = step.facts["by_hand"] = True
                step.gradients[name] = step.clipped.get(name, gradient)
                self._add_update(step, weight, now)
                self._pin(weight)
        if step.updates:
            if self._closed:
                self._write(self._closed)
            self._closed, self._step = self._close(), _Step()
            self._number += 1
        if self._closed and has_gradients:
            self._write(self._closed)

    def _close(self) -> _Step:
        step, precision, weights = self._step, self._precision, self._weights
        self._add_calls(step.calls)
        last = run_folder() / LAST_STEP_FILE
        is_last = self._number >= (int(last.readlink().name) if last.is_symlink() else self._settings.n_steps)
        step.facts |= {
            "number": self._number,
            "is_last": is_last,
            "n_ticks": self.n_ticks,
            "drawn": asdict(self._draws.take()),
            "random_state": random_state(),
            "clips": bool(step.clipped),
            "overflowed": precision.overflowed,
            "constants": sorted(precision.constants),
            "outlines": weights.outlines,
        }
        precision.overflowed, precision.constants, weights.outlines = False, set(), []
        self._add_untrained(step, everything=is_last or self._number == 1)
        return step

    def _add_untrained(self, step: _Step, *, everything: bool) -> None:
        # What is frozen is read at the first and the last step. What has been seen to move is read at each.
        step.facts["moved"] = []
        for name, fingerprint, has_moved in self._weights.buffers(everything=everything):
            step.fingerprints["buffer", name, "", ""] = fingerprint
            step.facts["moved"] += [name] * has_moved
        for weight in self._weights.all.values():
            is_due = everything or weight.has_moved or weight.tensor._version != weight.version
            if is_due and not weight.is_trained and weight.tensor.numel():
                now, weight.version = weight.fingerprints(), weight.tensor._version
                weight.has_moved |= _differ(now, weight.base)
                self._add(step, "average", _change(now, weight.base))
        for weight, tensor in self._weights.copies() if everything and self._number > 1 else ():
            self._add(step, "copy", weight.fingerprints(tensor))

    def _write(self, step: _Step) -> None:
        self._closed = None
        for name in step.updates if "number" in step.facts else ():
            weight = self._weights.all[name]
            if _differ(now := weight.fingerprints(), weight.base):
                step.facts["by_hand"] = True
                self._add_update(step, weight, now)
        kinds = {"unclipped": step.gradients | step.unclipped, "gradient": step.gradients, "update": step.updates}
        for kind, by_weight in kinds.items():
            for fingerprints in by_weight.values():
                self._add(step, kind, fingerprints)
        numbers = array("d", (x for fingerprint in step.fingerprints.values() for x in fingerprint))
        shards = {
            piece[0]: w.replica for w in self._weights.all.values() if w.replica is not None for piece in w.pieces
        }
        record = step.facts | {"places": list(step.fingerprints), "numbers": base64.b64encode(numbers).decode()}
        record |= {"shards": shards, "n_ranks": self.n_ranks, "n_workers": self._n_workers, "compiles": self._compiles}
        record |= {"dtypes": sorted(self._precision.used), "casts": sorted(self._precision.casts)}
        write_record(self.rank, record | {"reads_memory": self._precision.reads_memory})
        if step.facts.get("is_last") and self._pid:
            threading.Event().wait()  # The script must not go on, or save. It is killed once all ranks are here.

    def _add(self, step: _Step, kind: str, fingerprints: dict[str, Fingerprint]) -> None:
        for name, fingerprint in fingerprints.items():
            step.fingerprints[kind, name, "", ""] = added(step.fingerprints.get((kind, name, "", "")), fingerprint)

    def _add_calls(self, calls: list[ModelCall]) -> None:
        for call in calls:
            call.add_to(self._step.fingerprints)
            if call.has_drawn:
                self._step.facts["drawing"]["training" if call.is_training else "evaluation"] = True

    def _add_update(self, step: _Step, weight: Weight, now: dict[str, Fingerprint]) -> None:
        step.updates[weight.name] = _change(now, weight.base, step.updates.get(weight.name))
        weight.base = now

    def _pin(self, weight: Weight) -> None:
        is_pinned = self._number >= self._mode.n_free
        if is_pinned:
            weight.keep_first()
            weight.pin(self._number)
        if self._mode.shake:
            weight.shake(self._mode.shake, self._number)
        if is_pinned or self._mode.shake:
            weight.base = weight.fingerprints()

    def _gradients(self, weights: Iterable[Weight], of_model: bool = False) -> ByWeight:
        holders = ((w, w.copy if of_model and w.copy is not None else w.tensor) for w in weights)
        return {w.name: w.fingerprints(x.grad, self._precision.scale_of(x)) for w, x in holders if x.grad is not None}

    def _meet(self, parameters: Iterable[Tensor], *, is_late: bool = False) -> None:
        try:
            met = self._weights.meet(parameters)
        except Refusal as refusal:
            self._refuse(str(refusal))
        for weight in met:
            self._precision.note(weight.name, weight.tensor)
            if weight.tensor.requires_grad:
                weight.keep_first()
            if self._mode.shake and weight.tensor.is_floating_point():
                weight.shake(self._mode.shake, 0)
            weight.base, weight.version = weight.fingerprints(), weight.tensor._version
        if met and is_late and self._settings.loads_weights:  # Compiled code has hidden a pass on B's own weights.
            self._precision.overflowed = True

    def _refuse(self, reason: str) -> None:
        write_record(self.rank, {"refusal": reason})
        threading.Event().wait()

    def _begin(self) -> None:
        """Start recording, in a process that trains, unlike a launcher."""
        # It goes on from where an earlier program has ended.
        self._pid = os.getpid()
        multiprocessing.util.Finalize(None, self._end, exitpriority=0)  # Unlike atexit, it runs in a forked rank too.
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            self.rank, self.n_ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
        if (path := run_folder() / f"{self.rank}.state").exists():
            state = torch.load(path, weights_only=True)
            self._number, self._step.fingerprints = state["number"], state["fingerprints"]
            self._weights.take_over(state)
        script, moved = Path(getattr(sys.modules["__main__"], "__file__", None) or ""), self._settings.moved
        if moved and script.is_relative_to(moved[0]) and not script.is_relative_to(sys.prefix):
            own = Path(moved[1], script.relative_to(moved[0]))
            if not (own.is_symlink() or own.parent.resolve() == script.parent):
                reason = f"it runs the working tree's {script.name}, and not the revision's. Give a relative path"
                write_record(self.rank, {"refusal": reason})

    def _end(self) -> None:
        if self._pid != os.getpid():
            return None
        if error := getattr(sys, "last_value", None):  # A pipe or a shell script may hide the exit status.
            return write_record(self.rank, {"crash": f"{type(error).__name__}: {error}"})
        with unseen():
            self._pid = 0
            self._advance(has_gradients=True)
            if self._number > 1:
                self._add_calls(self._step.calls)
                state = {"number": self._number, "fingerprints": self._step.fingerprints}
                torch.save(state | self._weights.hand_over(), run_folder() / f"{self.rank}.state")
                self._add_untrained(self._step, everything=True)
                self._write(self._step)
        return None

    def _exit(self, original: Any, status: int) -> None:
        if not status:
            self._end()
        original(status)

    def _compile(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self._compiles |= not kwargs.get("disable")
        return original(*args, **kwargs)

    def _check_trace(self, original: Any, *args: Any, **kwargs: Any) -> None:
        """Tracing runs the model once more without gradients, which is no evaluation."""
        was_busy, self.in_update = self.in_update, True
        try:
            original(*args, **kwargs)
        finally:
            self.in_update = was_busy

    def _iterate_loader(self, original: Any, loader: DataLoader[Any]) -> Any:
        self._n_workers = max(self._n_workers, loader.num_workers)
        return original(loader)


def _add_layer(call: ModelCall, layer: nn.Module, output: Any) -> None:
    with unseen():
        for _, tensor in list(tensors_in(output))[:1]:
            call.add("layer", call.layers[id(layer)], "", tensor)


def _differ(now: dict[str, Fingerprint], before: dict[str, Fingerprint]) -> bool:
    return now != before and repr(now) != repr(before)  # NaN is not equal to itself.


def _change(
    now: dict[str, Fingerprint], before: dict[str, Fingerprint], earlier: dict[str, Fingerprint] | None = None
) -> dict[str, Fingerprint]:
    """Return the projections of the change, added to earlier ones. The sum of squares stays the weight's own."""
    changes = {name: [x - y for x, y in zip(now[name][2:], before[name][2:], strict=True)] for name in now}
    return {name: [*now[name][:2], *added(earlier and earlier[name][2:], changes[name])] for name in now}  # type: ignore[arg-type]


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return list(map(_plain, value))
    return float(value) if isinstance(value, Real | Tensor) else None
