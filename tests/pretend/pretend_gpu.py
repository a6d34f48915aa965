"""Tensors that compute on the CPU, but claim to be on a GPU and obey its rules. PRETEND_GPU is cuda or mps.

A flag on a tensor's storage says that it is on the card, and a dispatch mode passes the flag on. Either kind refuses
mixed devices, and has a generator of its own. As CUDA:

- A bad index or probability is a device-side assertion, after which every operation fails.
- Dropout's mask depends on the dtype.
- cuDNN's recurrent layers have no backward pass in evaluation mode.
- Fused attention refuses a mask whose rows are not aligned.
- Products and convolutions round to TF32 where torch's settings allow it.
- A tensor whose elements overlap cannot be pinned.
- Each operation takes one millisecond, as events tell the time.

As MPS it has no float64. It cannot show races, the order of streams, NCCL, or compiled code.
"""

import contextlib
import functools
import math
import os
import re
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils import _python_dispatch
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

KIND = os.environ.get("PRETEND_GPU", "cuda")
GPU, BASE, aten = torch.device(KIND, 0), torch._C.TensorBase, torch.ops.aten
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
MAY_MIX = {aten.copy_, aten._pack_padded_sequence, aten._ctc_loss, aten._ctc_loss_backward, aten.is_set_to, aten.set_}
ASSERTED = r"(?i)(target|index|indices).*out of (bounds|range)|between 0 and 1|probability tensor"

card = SimpleNamespace(asserted=None, n_operations=0, n_waits=0, is_capturing=False, generator=torch.Generator())


def _storage(x):
    with _disable_current_modes():
        return BASE.untyped_storage(BASE._values(x) if x.layout == torch.sparse_coo else x)


def on_gpu(x):
    return x.layout in (torch.strided, torch.sparse_coo) and getattr(_storage(x), "pretends", False)


def mark(x, value=True):
    if value and KIND == "mps" and x.dtype == torch.float64:
        raise TypeError("MPS has no float64")
    if x.layout == torch.sparse_coo:
        with _disable_current_modes():
            BASE.untyped_storage(BASE._indices(x)).pretends = value
    if x.layout in (torch.strided, torch.sparse_coo):
        _storage(x).pretends = value
    return x


class Rules(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        is_asked = kwargs.get("device") is not None and kwargs["device"].type == KIND
        if is_asked:
            kwargs["device"] = torch.device("cpu")
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        there = [on_gpu(x) for x in tensors]
        if not is_asked and not any(there):
            return op(*args, **kwargs)
        if any(there) and op.overloadpacket not in MAY_MIX:
            _refuse_mixed(op, args, kwargs, tensors, there)
        if card.asserted:
            raise RuntimeError(f"device-side assert, earlier in {card.asserted}")
        card.n_operations += 1
        try:
            with _own_generator() if torch.Tag.nondeterministic_seeded in op.tags else contextlib.nullcontext():
                result = _as_cuda(op, args, kwargs) if KIND == "cuda" else op(*args, **kwargs)
        except (IndexError, RuntimeError) as error:
            if KIND == "cuda" and re.search(ASSERTED, str(error)):
                card.asserted = op
            raise
        for x in tree_leaves(result) if not op._schema.is_mutable else ():
            if isinstance(x, Tensor):
                mark(x)
        if op.overloadpacket is aten._pack_padded_sequence:
            mark(result[1], False)  # The batch sizes stay on the host.
        return result


def _refuse_mixed(op, args, kwargs, tensors, there):
    free = {id(x) for x in args[1] if x is not None} if op.overloadpacket in INDEXING and there[0] else ()
    for x, is_there in zip(tensors, there, strict=True):
        if not is_there and x.ndim and x.numel() and id(x) not in free:
            raise RuntimeError(f"{op} got tensors on two devices, {GPU} and cpu")
    if op._schema.is_mutable and isinstance(args[0], Tensor) and not there[0] and "out" not in kwargs:
        raise RuntimeError(f"{op} writes {GPU} values to a tensor on the cpu")
    if isinstance(kwargs.get("generator"), torch.Generator):
        raise RuntimeError(f"{op} got a generator for the cpu")


@contextlib.contextmanager
def _own_generator():
    hosts = torch.get_rng_state()
    torch.set_rng_state(card.generator.get_state())
    try:
        yield
    finally:
        card.generator.set_state(torch.get_rng_state())
        torch.set_rng_state(hosts)


def _as_cuda(op, args, kwargs):
    if op is aten.native_dropout.default:
        x, p, _ = args
        mask = torch.empty(x.shape, dtype=torch.float32).uniform_().flatten().roll(x.itemsize).view(x.shape) >= p
        return x * mask / (1 - p), mask
    is_product = op.overloadpacket in (aten.mm, aten.bmm, aten.addmm)
    settings = torch.backends.cuda.matmul if is_product else torch.backends.cudnn.conv
    if (is_product or op.overloadpacket is aten.convolution) and settings.fp32_precision == "tf32":
        args = [_in_tf32(x) if isinstance(x, Tensor) and x.dtype == torch.float32 else x for x in args]
    return op(*args, **kwargs)


def _in_tf32(x):
    return ((x.contiguous().view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)


@contextlib.contextmanager
def _without_other_modes():
    with _disable_current_modes(), Rules():
        yield


# Functions that choose another kernel on CUDA.


def _dropout(original, x, p, train):
    is_fused = on_gpu(x) and train and 0 < p < 1 and x.numel()
    return torch.native_dropout(x, p, train)[0] if is_fused else original(x, p, train)


def _recur(original, x, *args):
    outputs = original(x, *args)
    is_training = [flag for flag in args if isinstance(flag, bool)][1]
    if on_gpu(x) and torch.backends.cudnn.enabled and not is_training and outputs[0].requires_grad:

        def refuse(_):
            raise RuntimeError("cudnn RNN backward can only be called in training mode")

        outputs[0].register_hook(refuse)
    return outputs


def _read_bias(bias):
    if any(stride % 8 for stride in bias.stride()[:-1]):
        raise RuntimeError("attn_bias is not correctly aligned")
    return bias.clone()


def _attend(original, query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    if not on_gpu(query) or query.dtype == torch.float64 or not torch.backends.cuda.mem_efficient_sdp_enabled():
        return _attend_plainly(original, query, key, value, attn_mask, dropout_p, is_causal, torch.float32, options)
    if attn_mask is not None:
        if attn_mask.dtype == torch.bool:
            attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(~attn_mask, -math.inf)
        length = key.shape[-2]
        aligned = F.pad(attn_mask, (0, -length % 8))[..., :length]
        attn_mask = torch.ops.pretend.read_bias(aligned.expand(*query.shape[:-1], length).detach())
    return _attend_plainly(original, query, key, value, attn_mask, dropout_p, is_causal, query.dtype, options)


def _attend_plainly(original, query, key, value, mask, dropout_p, is_causal, least_dtype, options):
    if not dropout_p or not on_gpu(query):
        return original(query, key, value, mask, dropout_p, is_causal, **options)
    one_hot = torch.eye(key.shape[-2], device=GPU, dtype=value.dtype).expand(*value.shape[:-1], -1)
    weights = original(query, key, one_hot, mask, 0.0, is_causal, **options)
    weights = weights.to(torch.promote_types(weights.dtype, least_dtype))
    return torch.native_dropout(weights, dropout_p, True)[0].to(value.dtype) @ value


def _pin(x):
    if any(stride == 0 and size > 1 for size, stride in zip(x.shape, x.stride(), strict=True)):
        raise RuntimeError("more than one element of the written-to tensor refers to a single memory location")
    return x


# Where a tensor is, and how it gets there.


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, up):
        ctx.up = up
        with _disable_current_modes():
            return mark(x.clone(), up)

    @staticmethod
    def backward(ctx, gradient):
        return _Move.apply(gradient, not ctx.up), None


def _wants(device):
    return isinstance(device, int) or (device is not None and torch.device(device).type == KIND)


def _to(x, *args, copy=False, **kwargs):
    other = args[0] if args and isinstance(args[0], Tensor) else None
    if other is not None:
        device, dtype, form = other.device, other.dtype, None
    else:
        device, dtype, _, form = torch._C._nn._parse_to(*args, **kwargs) if args or kwargs else (None,) * 4
    if device is not None and device.type not in ("cpu", KIND):
        return BASE.to(x, *args, **kwargs)
    up = on_gpu(x) if device is None else _wants(device)
    if not up and on_gpu(x):
        x, copy = _Move.apply(x, False), False
    x = BASE.to(x, dtype or x.dtype, copy=copy, **({"memory_format": form} if form else {}))
    return _Move.apply(x, True) if up and not on_gpu(x) else x


def _factory(original, inherits):
    @functools.wraps(original)
    def make(*args, **kwargs):
        device, needs_gradient = kwargs.get("device"), kwargs.pop("requires_grad", False)
        if device is not None and not _wants(device) and torch.device(device).type != "cpu":
            return original(*args, **kwargs)
        up = _wants(device) if device is not None else inherits and isinstance(args[0], Tensor) and on_gpu(args[0])
        with _own_generator() if up and not inherits else contextlib.nullcontext():
            made = original(*args, **kwargs | ({"device": "cpu"} if device is not None else {}))
        if isinstance(made, Tensor) and (device is not None or up) and up != on_gpu(made):
            made = _Move.apply(made, up)
        return made.requires_grad_() if needs_gradient else made

    return make


def _numpy(x, *, force=False):
    if on_gpu(x) and not force:
        raise TypeError(f"can't convert {GPU} device type tensor to numpy")
    with _disable_current_modes():
        return BASE.numpy(x.detach().clone() if on_gpu(x) else x, force=force)


def _tolist(x):
    with _disable_current_modes():
        return BASE.tolist(x)


def _wait(*_):
    card.n_waits += 1


def _nothing(*_, **__):
    pass


class _Queue:
    """A stream or an event."""

    def __init__(self, *_, **__):
        self.record()

    def record(self, *_):
        self.time_ms = card.n_operations

    def record_event(self, event=None):
        event = event or _Queue()
        event.record()
        return event

    def elapsed_time(self, end):
        return end.time_ms - self.time_ms

    def query(self):
        return True

    def is_capturing(self):
        return card.is_capturing

    synchronize, wait_stream = _wait, _nothing


def _wrap(owner, name, patch):
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: patch(original, *args, **kwargs)))


def _on_the_host(original, *args, **kwargs):
    """Call one of autocast's functions for the CPU, where the card computes."""
    kwargs = {name: "cpu" if name == "device_type" else value for name, value in kwargs.items()}
    return original(*("cpu" if value == KIND else value for value in args), **kwargs)


def _install_tensors():
    Tensor.device = property(lambda x: GPU if on_gpu(x) else BASE.device.__get__(x))
    Tensor.is_cpu = property(lambda x: x.device.type == "cpu")
    setattr(Tensor, f"is_{KIND}", property(on_gpu))
    Tensor.to, Tensor.numpy, Tensor.tolist = _to, _numpy, _tolist
    Tensor.cpu, Tensor.cuda = lambda x: x.to("cpu"), lambda x, *_, **__: x.to(GPU)
    Tensor.pin_memory, Tensor.record_stream = _pin, _nothing
    _wrap(Tensor, "__deepcopy__", lambda original, x, memo: mark(original(x, memo), on_gpu(x)))
    names = {f.__name__ for f in _device_constructors()} | {n for n in dir(torch) if n.endswith("_like")}
    for name in names - {"is_tensor_like"}:
        if hasattr(torch, name):
            setattr(torch, name, _factory(getattr(torch, name), name.endswith("_like") or name == "as_tensor"))
    for name in ("new_tensor", "new_empty", "new_zeros", "new_ones", "new_full"):
        setattr(Tensor, name, _factory(getattr(BASE, name), True))
    for owner, name in [(torch.autocast, "__init__"), (torch, "is_autocast_enabled"), (torch, "get_autocast_dtype")]:
        _wrap(owner, name, _on_the_host)


def _install_cuda():
    vars(torch.cuda).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        is_bf16_supported=lambda *_: True,
        is_current_stream_capturing=lambda: card.is_capturing,
        device_count=lambda: 1,
        current_device=lambda: 0,
        get_device_name=lambda *_: "pretended",
        get_device_properties=lambda *_: SimpleNamespace(total_memory=80 << 30),
        set_device=_nothing,
        reset_peak_memory_stats=_nothing,
        memory_allocated=lambda *_: 0,
        max_memory_allocated=lambda *_: 0,
        manual_seed_all=card.generator.manual_seed,
        get_rng_state_all=lambda: [card.generator.get_state()],
        set_rng_state_all=lambda states: card.generator.set_state(states[0]),
        Stream=_Queue,
        Event=_Queue,
        current_stream=_Queue,
        stream=contextlib.nullcontext,
        device_of=contextlib.nullcontext,
    )
    # A CUDA build of torch would ask the driver.
    torch.backends.cudnn.is_acceptable, torch.accelerator.current_stream = lambda _: False, _Queue
    torch.library.define("pretend::read_bias", "(Tensor bias) -> Tensor")
    torch.library.impl("pretend::read_bias", "CPU", _read_bias)
    _wrap(F, "scaled_dot_product_attention", _attend)
    for owner in (torch, torch._VF):
        _wrap(owner, "dropout", _dropout)
    for name in ("gru", "lstm"):
        _wrap(torch._VF, name, _recur)


def install():
    import torch._dynamo  # It takes stock of torch's functions, and asks for the card.

    _install_tensors()
    vars(getattr(torch, KIND)).update(
        synchronize=_wait,
        manual_seed=card.generator.manual_seed,
        get_rng_state=lambda *_: card.generator.get_state(),
        set_rng_state=lambda state, *_: card.generator.set_state(state),
    )
    torch.accelerator.synchronize = _wait
    if KIND == "cuda":
        _install_cuda()
    else:
        torch.backends.mps.is_available = lambda: True
    _python_dispatch._disable_current_modes = _without_other_modes
    Rules().__enter__()
