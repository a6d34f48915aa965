"""What the engine asks of each component of a run. Nothing has to inherit from these."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, runtime_checkable

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor
    from torch.nn import Parameter
    from torch.optim import Optimizer


__all__ = [
    "Callback",
    "Dataset",
    "Logger",
    "Loss",
    "Model",
    "Monitor",
    "Prepared",
    "Sampler",
    "Scores",
    "SequenceLoss",
    "Side",
    "Split",
    "StepOutput",
    "Task",
]

Side = Literal["reference", "optimized"]
"""The values of `impl` that a component sees. The engine provides `checked` by building both."""

SKIPPED = "skipped/"
SPLIT_FACTS = ("lengths", "labels", "categories", "block_size")


@dataclass(frozen=True)
class Prepared:
    """What a run records about its data.

    Attributes:
        fingerprint: A digest of the prepared data. Two runs are compared only if theirs are equal.
        splits: The number of items in "train", "val" and, where there is one, "test".
        inputs: A digest of the raw files and the settings. Equal inputs with unequal fingerprints are `different`.
        store: The path of the store.
        time_s: The seconds that building the store took, whenever that was.
        peak_rss_mb: The peak memory of building it, in MiB.
        cached: Whether the store existed already.
        synthetic: Whether this is demo data.
        notes: Warnings for the user, such as what was skipped or held out.
        facts: Other lines for the log.
    """

    fingerprint: str
    splits: dict[str, int]
    inputs: str | None = None
    store: str | None = None
    time_s: float = 0.0
    peak_rss_mb: float = 0.0
    cached: bool = True
    synthetic: bool = False
    notes: list[str] = field(default_factory=list)
    facts: list[str] = field(default_factory=list)


class Split(Protocol):
    """The training, validation or test part of a dataset. It is pickled for loader workers.

    Optional members:
        labels: (N,) the class of each item, for the balanced sampler.
        categories: The category of each label, or (N,) of each item, for the category-balanced sampler.
        lengths: (N,) or (N, K) the lengths of each item, for the token-budget sampler.
        block_size: How many consecutive items are cheap to read together, for the block shuffle.
        prefetching(batches, indices_of, share, lag): Yields the batches, while it fetches the data of later ones.
            `share` is this rank's part of a cache, and a batch is read by the time that `lag` more have been taken.
    """

    def __len__(self) -> int:
        """Return the number of items, N."""

    def read(self, indices: NDArray[np.int64], seeds: NDArray[np.uint64]) -> Any:
        """Return a whole batch: tensors, nested in any tuples, lists or dicts.

        Args:
            indices: (B,) the items to read.
            seeds: (B,) a seed for each row's random augmentation.
        """


@runtime_checkable
class Stream(Protocol):
    """A training split that is read in its own order. `dataset=torch` makes one of an IterableDataset."""

    def open_pass(self, seed: int, epoch: int, lane: int, n_lanes: int) -> Any:
        """Return an iterator over one reader's items, with `state_dict` and `load_state_dict`."""

    def splits_itself(self, n_lanes: int) -> bool:
        """Return whether so many readers get different items."""

    def collate(self, items: list[Any], indices: Sequence[int], seed: int) -> Any:
        """Return the batch."""

    def digest(self, data: Any) -> str:
        """Return a digest of batches."""


class Dataset(Protocol):
    """Prepares data and opens its splits. `fastexp.datasets.StoredDataset` implements most of this.

    The constructor receives `cache_dir`, `cache_gb`, `cluster` and `threads` if it has arguments of those names. The
    keys `path`, `store` and any that end in `_path` are treated as paths: they are saved as absolute paths, and may
    change on resume.

    Attributes:
        split_facts: Which optional members of `Split` the training split has. A sampler receives those that it names.

    Optional members:
        export(folder): Writes the prepared data in another format, for `python -m fastexp.prepare export=DIR`.
        publish(url): Uploads the prepared data, for `python -m fastexp.prepare publish=URL`.
        digest_items(limit_s): For a dataset whose fingerprint covers only a sample. It returns a digest of every item,
            or None if it cannot do so in that time. A repeated sweep reuses a finished job only if this is unchanged.
        find_store_difference(reference): For a pair whose two stores need not be bit-identical. Given the reference
            dataset, it returns a sentence that says how they differ, or None.
        lazy_arguments: A class attribute: the arguments that receive a function which builds their `_target_`.
        has_store: A class attribute. If false, `impl=checked` compares only batches, also for pairs nested in it.
        open_input(source): Returns a `Split` of the input of `python -m fastexp.predict`, for `Task.predict_split`.
            `source` is a path, or the object that a YAML file describes. The constructor must then read no data.
        tolerance, backend_used: As for `Loss`. Batches are compared exactly unless there is a `tolerance`.
    """

    split_facts: Collection[str]

    def is_prepared(self) -> bool:
        """Return whether `prepare` has nothing to build. If it has, it runs and is measured in a process of its own."""

    def prepare(self) -> Prepared:
        """Build the store or find it, and describe it."""

    def open(self, split: str) -> Split:
        """Return the split "train", "val" or "test"."""

    @property
    def info(self) -> Mapping[str, Any]:
        """Plain values and NumPy arrays that the model, loss, sampler and task may ask for by argument name.

        Checkpoints hold them, so that prediction needs no data.
        """


class Sampler(Protocol):
    """Yields the batch indices of an epoch. They must depend only on the seed and the epoch.

    The constructor receives `n_items`, `seed` and the dataset's `split_facts` if it has arguments of those names.
    """

    def __len__(self) -> int:
        """Return the number of batches in an epoch."""

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch, counted from 0."""

    def __iter__(self) -> Iterator[Sequence[int]]:
        """Yield the indices of each global batch. The engine cuts them up for ranks and accumulation."""


class Loss(Protocol):
    """An `nn.Module`, or any callable, that returns the mean loss of a batch as a scalar tensor.

    Its task decides what it is called with. The constructor receives `seed`, `head` and the entries of the dataset's
    `info` if it has arguments of those names. An argument named `impl` makes it an implementation pair.

    Optional members:
        head: A class attribute: which of the task's `heads` the loss needs. The default is the first.
        tolerance: A `fastexp.parity.Tolerance` for `impl=checked`, in place of the measured rule.
        backend_used: The name of the backend that ran, which is recorded in result.json.
        stats: A dict of scalars about the last call, which the clips task logs.
    """

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        """Return the mean loss, of shape ()."""


class SequenceLoss(Protocol):
    """The `Loss` of `dataset=translation`. `fastexp.losses.AXELoss` has every optional member.

    `head` is "tokens_and_blanks" (the default), "tokens" (one position for each target, and no blanks) or
    "upsampled_tokens" (more positions than targets, decoded as CTC is).

    Optional members:
        observed: A keyword of `forward`: (B, M) bool, the positions whose targets the model was shown. A loss that has
            `align` receives it only with `task.inputs=observed`.
        projection: A keyword of `forward`: the output layer. `logits` are then the hidden states, (B, M, D).
        fused: True, False or "auto": whether to pass `projection`. "auto" passes it on the CPU.
        align(logits, targets, input_lengths, target_lengths): Returns the best alignment, whose `tokens` (B, M) are
            what glancing reveals at each position. Without it, position k is given target k.
    """

    def __call__(self, logits: Tensor, targets: Tensor, input_lengths: Tensor, target_lengths: Tensor) -> Tensor:
        """Return the loss per target token, of shape ().

        Args:
            logits: (B, M, V) unnormalised scores for M positions and V tokens.
            targets: (B, N) token ids, padded with the dataset's `pad`.
            input_lengths: (B,) the real positions of each sentence.
            target_lengths: (B,) the real targets of each sentence.
        """


class Model(Protocol):
    """An `nn.Module`. Its task decides what it is called with.

    The constructor receives `seed`, `head`, `pretrained` (whether `init_from` is set) and the entries of the dataset's
    `info` if it has arguments of those names. An argument named `impl` makes it an implementation pair. One named
    `sharded_tables` receives whether TorchRec will shard the model's tables; such a model must also build on `meta`.

    Optional members:
        heads: A class attribute: the heads that it can be built with. Without it, any head is accepted.
        fits_loss(loss_class): A static method that says whether a loss of the right head can train it.
        as_reference(tensors): For a pair whose two sides lay out their weights differently. It maps a dict of the
            optimized side's weights or gradients, by name, to the reference's names and shapes.
        tolerance, backend_used: As for `Loss`.
        projection: For translation, the output layer, which a fused loss takes over.
    """

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Return the output for the head that the model was built with."""


class Logger(Protocol):
    """Sends a run's metrics to an experiment tracker. Only the first rank has one.

    The constructor receives `folder` (the run's), `config` (a dict by dotted keys) and `first_step` (above 1 in a
    resumed run) if it has arguments of those names.
    """

    def log(self, step: int, values: Mapping[str, float]) -> None:
        """Record values such as "train/loss", "val/accuracy" and "test/accuracy". A step may be logged twice."""

    def close(self, finished: bool) -> None:
        """End the tracker's run. `finished` is false if training failed or was interrupted."""


class Callback(Protocol):
    """Runs your code during training, on every rank. It needs only the methods that it uses.

    The constructor receives `model`, `task`, `optimizers`, `folder` (the run's), `rank` and `total_steps` if it has
    arguments of those names.

    Optional members:
        state_dict(), load_state_dict(state): What checkpoints keep of it, so that a resumed run goes on exactly.
    """

    def on_step(self, step: int, values: Mapping[str, Any]) -> None:
        """Follow an update. `values` are those of its line in steps.jsonl, such as "loss" and "lr"."""

    def on_validation(self, step: int, metrics: Mapping[str, float]) -> None:
        """Follow a validation. The model has the weights that train, and not their moving average."""

    def on_end(self) -> None:
        """Follow the last step and its validation."""


class StepOutput(NamedTuple):
    """What a task returns for a training batch.

    Attributes:
        sums: Each weighted term of the loss, summed over the batch, of shape (). The engine divides each by its entry
            in `Task.counts`, added up over micro-batches and ranks.
        stats: Scalars to log.
    """

    sums: Mapping[str, Tensor]
    stats: Mapping[str, Tensor | float]


class Scores(NamedTuple):
    """The metrics of a whole split.

    Attributes:
        values: Each metric by name.
        signatures: For a metric that has variants, a description of the one that was used.
    """

    values: dict[str, float]
    signatures: dict[str, str]


class Monitor(NamedTuple):
    """The validation metric that picks the best checkpoint.

    Attributes:
        metric: Its name in `Scores.values`.
        maximize: Whether higher is better.
    """

    metric: str
    maximize: bool


class Task(Protocol):
    """An `nn.Module` that connects batches to its `model` and `loss`. `fastexp.datasets.BaseTask` is a start.

    The constructor receives `model`, `loss` (None for prediction), `total_steps`, `seed`, `head` and the entries of the
    dataset's `info` if it has arguments of those names.

    Attributes:
        heads: The kinds of model output that it can train and decode. A loss that declares no `head` gets the first.
            If there are none, any model and loss are accepted, and they receive neither `head` nor `pretrained`.
        headline_metrics: The metrics that are logged and shown in tables. If empty, the monitored one is.
        monitor: The metric that picks the best checkpoint.
        couples_rows: Whether the loss of one row depends on other rows, as a triplet loss does. Gradient accumulation
            is then refused, and the loss receives the rows of all ranks.
        eval_batch_size: The rows in a validation or test batch.

    Optional members:
        sparse_gradients: If true, optimizers that cannot take sparse gradients are refused at the start.
        warm_start_facts: The entries of `info` that must match those of the `init_from` run, such as a vocabulary.
        facts_of_training: The entries of `info` that the splits do not depend on, such as a mean to subtract.
            `fastexp evaluate` keeps the run's, and refuses data that differs in any other.
        check_fit(keys, head, loss_class): A static method that refuses a combination before any data is read.
        examine(read, batches, n_parts): Called once before training, with the indices of the first few batches and
            the number of micro-batches in a step. `read(indices)` returns a batch on the model's device, in which
            each row's augmentation follows from its index.
        is_monitor_blind(): Asked while every validation has given the same score: whether the monitored metric
            would stay so whatever the model predicted. If so, the run stops.
        predict_split(split, output, batch_size): Takes the place of `predict` if the dataset has `open_input`.
        time_inference(batch): Called last, with the first batch of the test or else the validation split. It returns
            speeds by name, of which tables show the first two beside the metrics.
        tune(validate, score): Called after training with the monitored `score`, signed so that higher is better. It
            tries values of its own config keys, calls `validate()` to score each, and returns the keys that it keeps.
    """

    heads: Sequence[str]
    headline_metrics: Sequence[str]
    monitor: Monitor
    couples_rows: bool
    eval_batch_size: int

    def counts(self, batch: Any) -> Mapping[str, float]:
        """Return the denominator of each term of the loss, such as the batch's rows or tokens.

        A count whose name starts with "skipped/" is of items that the batch leaves out. The run reports its total.
        """

    def __call__(self, batch: Any, step: int) -> StepOutput:
        """Run the model and the loss on a training batch. `step` counts from 1. A module implements `forward`."""

    def optimizers(self, make: Callable[[Iterable[Parameter]], Optimizer]) -> list[Optimizer]:
        """Return the optimizers. `make(parameters)` builds the configured one."""

    def infer(self, batch: Any) -> Any:
        """Return what `score` needs from one validation or test batch. It must be picklable."""

    def score(self, inferred: Sequence[Any]) -> Scores:
        """Return the metrics of a whole split, given what `infer` returned for each of its batches, in order."""

    def predict(self, source: Path, output: Path, batch_size: int | None = None) -> None:
        """Read raw input from `source`, and write predictions to `output`."""


Method = Callable[..., Any] | None


class OptionalMembers:
    """A view of a component, or of its class, that gives a declared default for each optional member that it lacks."""

    def __init__(self, part: object) -> None:
        self.part = part

    def __getattribute__(self, name: str) -> Any:
        return getattr(super().__getattribute__("part"), name, getattr(type(self), name))


class PairMembers(OptionalMembers):
    tolerance: Any = None
    backend_used: str | None = None
    equal_in_distribution: bool = False


class DatasetMembers(OptionalMembers):
    split_facts: Collection[str] = SPLIT_FACTS
    has_store: bool = True
    lazy_arguments: Collection[str] = ()
    export: Method = None
    publish: Method = None
    digest_items: Method = None
    find_store_difference: Method = None
    open_input: Method = None


class SplitMembers(OptionalMembers):
    prefetching: Method = None


class LossMembers(OptionalMembers):
    head: str | None = None
    stats: Mapping[str, Any] | None = None
    fused: bool | str = False
    align: Method = None


class ModelMembers(OptionalMembers):
    heads: Collection[str] = ()
    fits_loss: Method = None
    projection: Any = None
    next_logits: Method = None
    as_reference: Method = None


class TaskMembers(OptionalMembers):
    couples_rows: bool = False
    sparse_gradients: bool = False
    warm_start_facts: Collection[str] = ()
    facts_of_training: Collection[str] = ()
    check_fit: Method = None
    examine: Method = None
    is_monitor_blind: Method = None
    time_inference: Method = None
    tune: Method = None


def store_difference(reference: Dataset, candidate: Dataset) -> str | None:
    """Describe how the stores of a dataset's two sides differ, or return None."""
    if reference.prepare().fingerprint == candidate.prepare().fingerprint:
        return None
    find_difference = DatasetMembers(candidate).find_store_difference
    return find_difference(reference) if find_difference else "their stores do not hold equal arrays"
