"""Bringing batches to the device."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastexp.engine.device import Device
from fastexp.engine.draws import Draw
from fastexp.engine.loader import Batches
from fastexp.engine.shares import Share
from fastexp.support.trees import map_leaves


class Delivery(NamedTuple):
    draw: Draw
    counts: Mapping[str, int]
    """Of this rank's shares, taken on the host, where that waits for nothing."""
    shares: list[tuple[Share, Any]]


class Feed(Iterator[Delivery]):
    """For a GPU, `prefetch` reads the next batch, pins it and copies it on a stream of its own, all during a step.

    No thread does this, since reading a batch seeds the global generators.
    """

    def __init__(self, batches: Iterator[Batches], count: Callable[[Any], Mapping[str, int]], device: Device) -> None:
        self._batches, self._count, self._device = batches, count, device
        self._copies = torch.cuda.Stream() if device.is_cuda else None
        self._ready: Delivery | Exception | None = None

    def __next__(self) -> Delivery:
        ready, self._ready = self._ready or self._fetch(), None
        if isinstance(ready, Exception):
            raise ready
        if self._copies is not None:
            torch.cuda.current_stream().wait_stream(self._copies)
        return ready

    def prefetch(self) -> None:
        """The end of the batches, or a failure, is kept until the step that it belongs to."""
        if self._copies is not None:
            try:
                self._ready = self._fetch()
            except Exception as error:
                self._ready = error

    def _fetch(self) -> Delivery:
        (draw, shares), counts = next(self._batches), Counter[str]()
        for _, batch in shares:
            counts.update(self._count(batch))
        if self._copies is not None:
            shares = [(share, map_leaves(Tensor, self._copy, batch)) for share, batch in shares]
        return Delivery(draw, counts, shares)

    def _copy(self, tensor: Tensor) -> Tensor:
        if not tensor.is_cpu or tensor.is_sparse:
            return tensor.to(self._device.where)
        with torch.cuda.stream(self._copies):
            copy = tensor.pin_memory().to(self._device.where, non_blocking=True)
        copy.record_stream(torch.cuda.current_stream())  # Or the next copy could take its memory too early.
        return copy
