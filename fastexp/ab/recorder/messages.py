"""What a recorder and the command say to each other. A recorder waits for the answer to each message."""

import io
import os
from multiprocessing.connection import Client, Connection
from typing import Any, Literal, TypedDict

import torch
from torch import Tensor

Tensors = dict[str, Tensor]
SketchKey = tuple[str, str, str, int, tuple[int, ...]]
"""The phase, "input", "target" or "output", the module's first parameter, the tensor's number, and a row's shape."""


class Step(TypedDict):
    """All that was seen from the end of one update to the end of the next."""

    rank: int
    n_ranks: int
    loss: float
    """Summed over the backward passes, without a GradScaler's scale. 0 if there was none."""
    unclipped: Tensors
    """After the backward passes, or as they went into torch's clipping."""
    gradients: Tensors
    """As they went into the update."""
    updates: Tensors
    """Of the parameters that changed."""
    weights: Tensors
    """Their new values, from the side that leads."""
    buffers: Tensors
    """The small ones."""
    changed_buffers: list[str]
    settings: dict[str, dict[str, Any]]
    """Of each parameter's group in its optimizer. Empty if the update was by hand."""
    sketches: dict[SketchKey, Tensor]
    draws: dict[str, int]
    """A digest of the random generators' states, for each phase in whose forward passes they moved."""
    clips: bool
    overflowed: bool
    lower_precision: str | None
    """The dtype of any autocast, or float16 for TF32, whether or not it was turned off."""
    n_workers: int
    n_ticks: int
    """Backward passes and optimizer steps so far."""


class Message(TypedDict, total=False):
    kind: Literal["weights", "gradients", "step", "end", "times", "refusal"]
    tensors: Tensors
    """The weights of parameters that are new. In an answer, A's weights or gradients."""
    fixed: list[str]
    """Those of the new parameters that are frozen or were loaded, and so are no random start."""
    random_state: int
    names: list[str]
    """Of the parameters whose gradients an optimizer is about to use."""
    shake: float
    """In an answer: the relative size by which a probe moves each element. Its sign reverses the directions."""
    step: Step
    times: list[float]
    pid: int
    device: str
    peak_device_mb: float
    reason: str


def send(connection: Connection, message: Message) -> None:
    torch.save(message, buffer := io.BytesIO())
    connection.send_bytes(buffer.getbuffer())


def receive(connection: Connection) -> Message:
    message: Message = torch.load(io.BytesIO(connection.recv_bytes()), weights_only=True)
    return message


class Channel:
    """It connects when it is first used, so that launchers and loader workers never do."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._connection: Connection | None = None
        self._pid: int | None = None

    @property
    def is_used(self) -> bool:
        return self._pid == os.getpid()

    @property
    def is_inherited(self) -> bool:
        return self._pid not in (None, os.getpid())

    def ask(self, message: Message) -> Message:
        try:
            if self._connection is None:
                self._connection, self._pid = Client(self._address), os.getpid()
            send(self._connection, message)
            return receive(self._connection)
        except (EOFError, OSError):  # The comparison is over. The script must not go on, or handle this by saving.
            os._exit(1)
