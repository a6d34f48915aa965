"""What the engine asks of a dataset, a sampler and a task. Nothing has to inherit from these."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor
    from torch.nn import Parameter
    from torch.optim import Optimizer

__all__ = ["Dataset", "Monitor", "Prepared", "Sampler", "Scores", "Side", "Split", "StepOutput", "Task"]

Side = Literal["reference", "optimized"]
"""The `impl` that a component sees. The engine provides `checked` by building both sides."""

SKIPPED = "skipped/"
"""A task's count whose name starts with this is of what a batch leaves out. The run adds it up and reports it."""


@dataclass(frozen=True)
class Prepared:
    """What a run records about its data."""

    fingerprint: str
    """A digest of the prepared data. Runs are compared only if theirs are equal."""
    splits: dict[str, int]
    """The number of items in "train", "val" and, where there is one, "test"."""
    inputs: str | None = None
    """A digest of the raw files and the settings. Two sides that make other data of equal inputs are different."""
    store: str | None = None
    time_s: float = 0.0
    """What it cost to build the store, whenever that was."""
    peak_rss_mb: float = 0.0
    cached: bool = True
    synthetic: bool = False
    notes: list[str] = field(default_factory=list)
    """Whatever the user must be warned of, such as what was skipped or held out."""
    facts: list[str] = field(default_factory=list)
    """Whatever else is worth a line in the log."""


class Split(Protocol):
    """One part of a dataset. It is pickled for loader workers."""

    def __len__(self) -> int: ...

    def read(self, indices: NDArray[np.int64], seeds: NDArray[np.uint64]) -> Any:
        """A whole batch: tensors, nested in any tuples, lists or dicts. Row k draws its randomness from seeds[k]."""


class Dataset(Protocol):
    """It may also have `export(folder)`, for `prepare export=DIR`.

    One whose two sides' stores need not be equal has `find_store_difference(reference)`: a sentence, or None.
    """

    split_facts: Collection[str]
    """The attributes of the training split that a sampler may ask for: `lengths`, `labels`, `block_size`."""

    def is_prepared(self) -> bool:
        """If not, the engine calls `prepare` in a process of its own first, to measure that apart from training."""

    def prepare(self) -> Prepared:
        """Build the store, or find it."""

    def open(self, split: str) -> Split: ...

    @property
    def info(self) -> Mapping[str, Any]:
        """Facts of the data, as plain values and NumPy arrays. Checkpoints hold them, for prediction."""


class Sampler(Protocol):
    """Global batches of indices. They follow from the seed and the epoch alone."""

    def __len__(self) -> int: ...

    def set_epoch(self, epoch: int) -> None: ...

    def __iter__(self) -> Iterator[Sequence[int]]: ...


class StepOutput(NamedTuple):
    sums: Mapping[str, Tensor]
    """Each weighted term of the loss, summed over the batch. The engine divides by the counts."""
    stats: Mapping[str, Tensor | float]
    """Scalars to log."""


class Scores(NamedTuple):
    values: dict[str, float]
    signatures: dict[str, str]
    """For metrics that have variants, which one this is."""


class Monitor(NamedTuple):
    """The validation metric that picks the best checkpoint."""

    metric: str
    maximize: bool


class Task(Protocol):
    """An `nn.Module` that holds its `model` and `loss` under those names. For prediction it gets no loss.

    It may set `sparse_gradients`, so that optimizers which cannot take those are refused at the start. It may have:

    - `check_fit(keys, head, loss_class)`, a static method that refuses a combination before the data is touched;
    - `tune(validate, score)`, which is called with the final weights and their `score` by the monitor. It tries its own
      keys, each time calling `validate()` for their score, and returns those that it has kept.
    """

    heads: Sequence[str]
    """The model outputs that it can train and decode. A loss that declares no `head` gets the first."""
    headline_metrics: Sequence[str]
    monitor: Monitor
    couples_rows: bool
    """Whether the loss of a row depends on other rows, so that a batch cannot be trained in parts."""
    eval_batch_size: int

    def counts(self, batch: Any) -> Mapping[str, int]:
        """The denominator of each term of the loss."""

    def __call__(self, batch: Any, step: int) -> StepOutput: ...

    def optimizers(self, make: Callable[[Iterable[Parameter]], Optimizer]) -> list[Optimizer]:
        """`make` builds the configured optimizer for some parameters."""

    def infer(self, batch: Any) -> Any:
        """What `score` needs to know of one batch of a validation or test split. It must be picklable."""

    def score(self, inferred: Sequence[Any]) -> Scores:
        """The metrics of a whole split, from `infer` of all its batches in order."""

    def predict(self, source: Path, output: Path, batch_size: int | None = None) -> None:
        """Read raw input, and write the predictions."""
