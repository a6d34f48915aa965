"""The triplet loss and its miners."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from fastexp.kernels.backends import BackendWithoutTriton, check_backend, choose_backend
from fastexp.kernels.operators import Operator
from fastexp.kernels.tensors import working_dtype
from fastexp.protocols import Side
from fastexp.support.errors import ArgumentError, check_choice, check_range
from fastexp.support.labels import label_array
from fastexp.support.terminal import log

# The input checks of losses over a batch of embeddings.


def check_embeddings(embeddings: Tensor, labels: Any) -> Tensor:
    """Check both shapes, and return the labels as a tensor on the embeddings' device. Integer ones cause no sync."""
    if embeddings.ndim != 2 or not embeddings.is_floating_point() or not embeddings.shape[1]:
        shape = tuple(embeddings.shape)
        raise ArgumentError(f"embeddings must be floats of shape (B, D), not {embeddings.dtype} {shape}.")
    if not isinstance(labels, Tensor) or labels.is_floating_point():
        values = label_array(labels)
        labels = torch.from_numpy(values.astype("float64" if values.dtype.kind == "f" else "int64"))
    if labels.shape != embeddings.shape[:1]:
        raise ArgumentError(f"labels must have shape ({len(embeddings)},), not {tuple(labels.shape)}.")
    checked: Tensor = labels.to(embeddings.device, labels.dtype if labels.is_floating_point() else torch.int64)
    return checked


def pair_masks(labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return two (B, B) masks: whether column j is a positive of row i (same label, j != i), or a negative."""
    negative = labels[:, None] != labels
    return ~negative & ~torch.eye(len(labels), dtype=torch.bool, device=labels.device), negative


# The options and results that all implementations of the triplet loss share.

Mining = Literal["hard", "all", "semihard"]
Distance = Literal["euclidean", "cosine"]
Reduction = Literal["mean", "mean_active", "sum"]


@dataclass(frozen=True)
class TripletOptions:
    mining: Mining
    margin: float | None
    distance: Distance
    reduction: Reduction = "mean"

    def __post_init__(self) -> None:
        check_choice("mining", self.mining, get_args(Mining))
        check_choice("distance", self.distance, get_args(Distance))
        check_range("margin", self.margin, at_least=0)
        check_choice("reduction", self.reduction, get_args(Reduction))

    @property
    def divisor(self) -> int | None:
        """The index in `Result.tally` of the count that divides the summed loss, or None for no division."""
        return {"mean": 0, "mean_active": 1, "sum": None}[self.reduction]


class Triplets(NamedTuple):
    """Equally long vectors of row indices."""

    anchors: Tensor
    positives: Tensor
    negatives: Tensor


class TripletResult(NamedTuple):
    loss: Tensor
    tally: Tensor
    """(4,): the numbers of mined and of active triplets, and the sums of d(a, p) and of d(a, n) over the mined."""

    @classmethod
    def of(cls, total: Tensor, tally: Tensor, rule: TripletOptions) -> "TripletResult":
        return cls(total if rule.divisor is None else total / tally[rule.divisor].clamp(min=1).to(total.dtype), tally)


# The triplet loss in plain torch, under autograd (Schroff et al., 2015; Hermans et al., 2017).

Others = tuple[Tensor, Tensor] | None
"""The embeddings and labels that positives and negatives come from. None is the anchors' own batch."""


def reference_triplet(embeddings: Tensor, labels: Tensor, rule: TripletOptions) -> TripletResult:
    if rule.mining == "hard" and len(labels):
        positives, negatives, mined = _reference_hardest(embeddings.detach(), labels, rule)
        near, far = (_row_distances(embeddings, embeddings[rows], rule) for rows in (positives, negatives))
    else:
        _, _, near, far, mined = _table(embeddings, labels, rule)
    weights = mined.to(near.dtype)
    losses = weights * (F.softplus(near - far, 1, 40) if rule.margin is None else F.relu(near - far + rule.margin))
    with torch.no_grad():
        counts = weights.sum(), (weights if rule.margin is None else losses.sign()).sum()
        tally = torch.stack([*counts, (weights * near).sum(), (weights * far).sum()])
    return TripletResult.of(losses.sum(), tally, rule)


def reference_mine(embeddings: Tensor, labels: Tensor, rule: TripletOptions, others: Others = None) -> Triplets:
    if rule.mining == "hard" and len(labels):
        positives, negatives, mined = _reference_hardest(embeddings, labels, rule, others)
        return Triplets(mined.nonzero()[:, 0], positives[mined], negatives[mined])
    anchors, positives, _, _, mined = _table(embeddings, labels, rule, others)
    pairs, negatives = mined.nonzero(as_tuple=True)
    return Triplets(anchors[pairs], positives[pairs], negatives)


def _reference_hardest(
    embeddings: Tensor, labels: Tensor, rule: TripletOptions, others: Others = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each row's farthest positive and nearest negative, and whether it has both."""
    distances, positive, negative = _compare(embeddings, labels, rule, others)
    near, positives = distances.where(positive, -torch.inf).max(1)
    far, negatives = distances.where(negative, torch.inf).min(1)
    return positives, negatives, (far - near) != torch.inf


def reference_distances(embeddings: Tensor, distance: Distance, others: Tensor | None = None) -> Tensor:
    with torch.autocast(embeddings.device.type, enabled=False):
        if distance == "euclidean":
            return torch.cdist(embeddings, embeddings if others is None else others)
        units = F.normalize(embeddings)
        return 1 - units @ (units if others is None else F.normalize(others)).T


def _row_distances(a: Tensor, b: Tensor, rule: TripletOptions) -> Tensor:
    if rule.distance == "cosine":
        return 1 - (F.normalize(a) * F.normalize(b)).sum(1)
    distances: Tensor = (a - b).norm(dim=1)
    return distances


def _table(embeddings: Tensor, labels: Tensor, rule: TripletOptions, others: Others = None) -> tuple[Tensor, ...]:
    """Return a row for each anchor and positive: those two, d(a, p), each d(a, n), and which columns are mined."""
    distances, positive, negative = _compare(embeddings, labels, rule, others)
    anchors, positives = positive.nonzero(as_tuple=True)
    near, far, mined = distances[anchors, positives, None], distances[anchors], negative[anchors]
    if rule.mining == "semihard":
        gaps = (far - near).detach()
        mined &= (gaps > 0) & (gaps <= (torch.inf if rule.margin is None else rule.margin))
    return anchors, positives, near, far, mined


def _compare(embeddings: Tensor, labels: Tensor, rule: TripletOptions, others: Others) -> tuple[Tensor, Tensor, Tensor]:
    """Return each anchor's distances, and which of them are to positives and to negatives."""
    if others is not None:
        negative = labels[:, None] != others[1]
        return reference_distances(embeddings, rule.distance, others[0]), ~negative, negative
    negative = labels[:, None] != labels
    return reference_distances(embeddings, rule.distance), (~negative).fill_diagonal_(False), negative


# The triplet loss on any device, with no list of triplets and no host synchronisation.
# A distance's slope, the loss's derivative with respect to it, sums over the triplets that use it as d(a, p), minus
# those that use it as d(a, n). With a margin the slopes are triplet counts, which come from sorted rows in O(B² log B).
# The soft-margin loss has to visit all B³ combinations, a few anchors at a time.

BLOCK_ELEMENTS = 1 << 22
N_MEASURED = 32
ROUNDING_ULPS = 4
"""A squared distance within this many ulps of the two rows' squared norms is rounding error, and is set to 0."""


def torch_triplet(embeddings: Tensor, labels: Tensor, rule: TripletOptions) -> TripletResult:
    distances = pairwise_distances(embeddings, rule.distance)
    values, masks = distances.detach(), pair_masks(labels)
    find_slopes = _hardest if rule.mining == "hard" else _soft if rule.margin is None else _counted
    loss, slopes, tally = find_slopes(values, *masks, rule)
    loss = loss + (slopes * (distances - values)).sum()  # The second term is 0, and carries the gradient.
    return TripletResult.of(loss.to(embeddings.dtype), tally, rule)


def torch_mine(embeddings: Tensor, labels: Tensor, rule: TripletOptions) -> Triplets:
    distances, (positive, negative) = pairwise_distances(embeddings, rule.distance), pair_masks(labels)
    if rule.mining == "hard":
        usable, (_, farthest), (_, nearest) = _extremes(distances, positive, negative)
        return Triplets(usable.nonzero()[:, 0], farthest[usable], nearest[usable])
    anchors, positives = positive.nonzero().T
    chosen = negative[anchors]
    if rule.mining == "semihard":
        near, far = distances[anchors, positives, None], distances[anchors]
        chosen &= (far > near) & (far <= near + (torch.inf if rule.margin is None else rule.margin))
    pairs, negatives = chosen.nonzero().T
    return Triplets(anchors[pairs], positives[pairs], negatives)


def pairwise_distances(embeddings: Tensor, distance: Distance) -> Tensor:
    """Return (B, B) distances from one product."""
    # It loses digits on close rows, so each row's nearest are measured again.
    subtract = _between_directions if distance == "cosine" else torch.sub
    # Centring on a row, not the mean, keeps ties between integers exact.
    products: Tensor = _Products.apply(subtract(embeddings, embeddings[:1].detach()))
    lengths = products.diagonal()[:, None] + products.diagonal()
    squares = lengths - 2 * products
    squares = squares.where(squares > ROUNDING_ULPS * torch.finfo(squares.dtype).eps * lengths, 0)
    nearest = squares.topk(min(N_MEASURED, len(embeddings)), largest=False, sorted=False).indices
    squares = squares.scatter(1, nearest, subtract(embeddings[:, None], embeddings[nearest]).square().sum(2))
    if distance == "cosine":
        is_zero = ~embeddings.any(1)  # Half a squared distance equals 1 - cos only between unit rows.
        return (squares + is_zero[:, None] + is_zero) / 2
    coincide = squares == 0
    return squares.masked_fill(coincide, 1).sqrt().masked_fill(coincide, 0)


def _between_directions(a: Tensor, b: Tensor) -> Tensor:
    """Return a / |a| - b / |b|. For close rows it is derived from a - b, which normalising first would round away."""
    length_a, length_b = (torch.linalg.vector_norm(rows, dim=-1, keepdim=True).clamp(min=1e-12) for rows in (a, b))
    gap, units_b = a - b, b / length_b
    longer_by = (gap * (a + b)).sum(-1, keepdim=True) / (length_a + length_b)
    is_close = torch.linalg.vector_norm(gap, dim=-1, keepdim=True) < length_a / 2
    return torch.where(is_close, (gap - units_b * longer_by) / length_a, a / length_a - units_b)


class _Products(torch.autograd.Function):
    """rows @ rows.T, at their own precision even if the backward pass runs under autocast."""

    @staticmethod
    def forward(rows: Tensor) -> Tensor:
        with torch.autocast(rows.device.type, enabled=False):
            return rows @ rows.T

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        with torch.autocast(upstream.device.type, enabled=False):
            return (upstream + upstream.T) @ ctx.saved_tensors[0]


def _extremes(
    distances: Tensor, positive: Tensor, negative: Tensor
) -> tuple[Tensor, tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
    usable = positive.any(1) & negative.any(1)
    return usable, distances.where(positive, -1).max(1), distances.where(negative, torch.inf).min(1)


def _hardest(
    distances: Tensor, positive: Tensor, negative: Tensor, rule: TripletOptions
) -> tuple[Tensor, Tensor, Tensor]:
    usable, (near, farthest), (far, nearest) = _extremes(distances, positive, negative)
    if rule.margin is None:
        losses, slope, active = F.softplus(near - far, threshold=40), (near - far).sigmoid() * usable, usable
    else:
        losses = (near - far + rule.margin).relu()
        slope = active = (losses > 0) & usable
    columns = torch.arange(len(distances), device=distances.device)
    slopes = slope[:, None] * (
        (columns == farthest[:, None]).to(near.dtype) - (columns == nearest[:, None]).to(near.dtype)
    )
    sums = torch.stack([losses, usable, active, near, far]).where(usable, 0).sum(1)
    return sums[0], slopes, sums[1:]


def _counted(
    distances: Tensor, positive: Tensor, negative: Tensor, rule: TripletOptions
) -> tuple[Tensor, Tensor, Tensor]:
    assert rule.margin is not None
    nears, fars = (distances.where(mask, torch.inf).sort(1).values for mask in (positive, negative))

    def triplets_within(reach: float, *, inclusive: bool) -> Tensor:
        """Count, for each pair, the triplets that use it in which d(a, n) < d(a, p) + reach."""
        as_positive = torch.searchsorted(fars, distances + reach, right=inclusive)
        as_negative = positive.sum(1, keepdim=True) - torch.searchsorted(nears + reach, distances, right=not inclusive)
        return as_positive * positive + as_negative * negative

    active = triplets_within(rule.margin, inclusive=False)
    if rule.mining == "all":
        mined = negative.sum(1, keepdim=True) * positive + positive.sum(1, keepdim=True) * negative
    else:
        too_hard = triplets_within(0, inclusive=True)
        active, mined = (active - too_hard).relu(), triplets_within(rule.margin, inclusive=True) - too_hard
    slopes, n_active = active.where(positive, -active), (active * positive).sum()
    loss = (
        (slopes * distances + rule.margin * (active * positive).to(distances.dtype)).sum(1).sum()
    )  # Most of it cancels within a row.
    return loss, slopes, _tally(distances, positive, mined, n_active)


def _soft(distances: Tensor, positive: Tensor, negative: Tensor, rule: TripletOptions) -> tuple[Tensor, Tensor, Tensor]:
    loss, slopes, counts = distances.new_zeros(()), [], []
    step = max(BLOCK_ELEMENTS // len(distances) ** 2, 1)
    for rows, positives, negatives in zip(*(x.split(step) for x in (distances, positive, negative)), strict=True):
        gaps, mined = rows[:, :, None] - rows[:, None], positives[:, :, None] & negatives[:, None]
        if rule.mining == "semihard":
            mined &= gaps < 0
        gaps.masked_fill_(~mined, -torch.inf)
        loss += F.softplus(gaps, threshold=40).sum()
        slopes.append(gaps.sigmoid_().sum(2) - gaps.sum(1))
        counts.append(mined.sum(2) + mined.sum(1))
    mined = torch.cat(counts)
    return loss, torch.cat(slopes), _tally(distances, positive, mined, (mined * positive).sum())


def _tally(distances: Tensor, positive: Tensor, mined: Tensor, n_active: Tensor) -> Tensor:
    weighted = mined * distances
    return torch.stack([(mined * positive).sum(), n_active, (weighted * positive).sum(), (weighted * ~positive).sum()])


# Warnings for the two silent failures of triplet training: collapsed embeddings, and batches with no triplet.

COLLAPSED_BELOW = 1e-3
"""The mean Euclidean distance that counts as collapse. The matching cosine distance is half its square."""


class Watch:
    """Logs each warning once. On a GPU the statistics are copied asynchronously, and checked in a later call."""

    def __init__(self) -> None:
        self._warned: set[str] = set()
        self._pending: tuple[Tensor, torch.cuda.Event] | None = None

    def __reduce__(self) -> tuple[type["Watch"], tuple[()]]:
        return Watch, ()

    def see(self, tally: Tensor, rule: TripletOptions) -> None:
        if not tally.is_cuda:
            self._judge(tally, rule)
        elif self._pending is None or self._pending[1].query():
            if self._pending is not None:
                self._judge(self._pending[0], rule)
            self._pending = tally.to("cpu", non_blocking=True), torch.cuda.current_stream(tally.device).record_event()

    def _judge(self, tally: Tensor, rule: TripletOptions) -> None:
        n_mined, _, near, far = tally.tolist()
        limit = COLLAPSED_BELOW**2 / 2 if rule.distance == "cosine" else COLLAPSED_BELOW
        if n_mined == 0 and rule.mining == "semihard":
            self._warn("A batch has no semi-hard triplet: its classes are far apart, collapsed, or lack pairs.")
        elif n_mined == 0:
            self._warn(
                "A batch has no triplet, so its loss is 0. A triplet needs two items of one label and one of another, "
                "which a balanced sampler provides."
            )
        elif max(near, far) / n_mined < limit:
            self._warn(
                "The embeddings have collapsed: positives and negatives alike are at a distance near 0. "
                "Try a lower learning rate, or mining all or semihard triplets."
            )

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning(message)


def triplet_loss(
    embeddings: Tensor,
    labels: Any,
    *,
    margin: float | None = 0.2,
    mining: Mining = "hard",
    distance: Distance = "euclidean",
    reduction: Reduction = "mean",
    impl: Side = "optimized",
    backend: BackendWithoutTriton = "auto",
) -> Tensor:
    """Compute the triplet loss over the triplets mined from a batch.

    A triplet is an anchor a, another row p with the same label, and a row n with a different label. With
    z = d(a, p) - d(a, n), it costs max(0, z + margin).

    Args:
        embeddings: (B, D) floats. They are not normalised for the Euclidean distance.
        labels: (B,) integers, floats or strings.
        margin: The margin. None selects the soft-margin loss, log(1 + exp(z)).
        mining: "hard" takes each anchor's farthest positive and nearest negative, with ties going to the first row.
            "semihard" takes the triplets with 0 < -z <= margin, or all with 0 < -z if it is None. "all" takes all.
        distance: "euclidean", or "cosine" for 1 - cos.
        reduction: "mean" over the mined triplets, "mean_active" over those with a nonzero loss, or "sum".
        impl: "reference" is plain torch on `cdist`, which loses digits on rows that are close together. "optimized"
            does not, and needs no table of triplets.
        backend: The optimized implementation's: "numba", "torch", or "auto" for numba on the CPU and torch elsewhere.

    Returns:
        A scalar: 0 if the batch has no triplet, and NaN if an embedding is not finite. Half precision is computed, and
        returned, in float32.
    """
    chosen = choose_backend(impl, backend, embeddings.device, BackendWithoutTriton)
    return _triplet(embeddings, labels, TripletOptions(mining, margin, distance, reduction), impl, chosen).loss


@torch.no_grad()
def mine_triplets(
    embeddings: Tensor,
    labels: Any,
    *,
    mining: Mining = "hard",
    margin: float | None = 0.2,
    distance: Distance = "euclidean",
    impl: Side = "optimized",
    backend: BackendWithoutTriton = "auto",
) -> Triplets:
    """List the triplets that `triplet_loss` would use with the same arguments.

    Returns:
        `anchors`, `positives` and `negatives`: equally long int64 vectors of row indices, sorted in that order.
    """
    rule, labels = TripletOptions(mining, margin, distance), check_embeddings(embeddings, labels)
    chosen = choose_backend(impl, backend, embeddings.device, BackendWithoutTriton)
    if not (finite := embeddings.isfinite().all(1)).all():
        raise ArgumentError(f"embeddings[{int(finite.byte().argmin())}] is not finite, so it has no distances.")
    points = embeddings.to(working_dtype(embeddings))
    if impl == "reference" or not len(labels):
        return reference_mine(points, labels, rule)
    if chosen == "numba" and mining == "hard":
        from fastexp.losses import triplet_numba

        return triplet_numba.mine_hardest(_rows(points, rule), labels, rule, points.dtype)
    return torch_mine(points, labels, rule)


class TripletLoss(nn.Module):
    """The triplet loss as a module. Its arguments are those of `triplet_loss`.

    It logs a warning the first time that the embeddings collapse, and the first time that a batch has no triplet.
    Under `torch.compile` it cannot, and `stats` shows both.
    """

    head = "embedding"

    def __init__(
        self,
        *,
        margin: float | None = 0.2,
        mining: Mining = "hard",
        distance: Distance = "euclidean",
        reduction: Reduction = "mean",
        impl: Side = "optimized",
        backend: BackendWithoutTriton = "auto",
    ) -> None:
        super().__init__()
        check_backend(impl, backend, BackendWithoutTriton)
        self.rule = TripletOptions(mining, margin, distance, reduction)
        self.impl = impl
        self.backend = backend
        self.backend_used: str | None = None
        self._tally = torch.zeros(4)
        self._watch = Watch()

    @property
    def stats(self) -> dict[str, Tensor]:
        """The last call's number of triplets, fraction with a nonzero loss, and mean d(a, p) and d(a, n)."""
        means = self._tally[1:] / self._tally[0].clamp(min=1)
        names = ("active_share", "positive_distance", "negative_distance")
        return {"triplets": self._tally[0], **dict(zip(names, means, strict=True))}

    def forward(self, embeddings: Tensor, labels: Any, indices_tuple: None = None) -> Tensor:
        """Return the scalar loss of (B, D) embeddings with (B,) labels. pytorch-metric-learning passes the third."""
        if indices_tuple is not None:
            raise ArgumentError("indices_tuple must be None, since this loss mines its own triplets. Use no miner.")
        self.backend_used = choose_backend(self.impl, self.backend, embeddings.device, BackendWithoutTriton)
        loss, self._tally = _triplet(embeddings, labels, self.rule, self.impl, self.backend_used)
        if not torch.compiler.is_compiling():
            self._watch.see(self._tally, self.rule)
        return loss


def _triplet(embeddings: Tensor, labels: Any, rule: TripletOptions, impl: Side, backend: str) -> TripletResult:
    labels, points = check_embeddings(embeddings, labels), embeddings.to(working_dtype(embeddings))
    if backend == "numba" and len(labels):
        options = rule.mining, None if rule.margin is None else float(rule.margin), rule.distance, rule.reduction
        return TripletResult(*IN_NUMBA(_rows(points, rule), labels, points.dtype, *options)[:2])
    compute = reference_triplet if impl == "reference" or not len(labels) else torch_triplet
    loss, tally = compute(points, labels, rule)
    return TripletResult(loss + (points * 0).sum(), tally)  # NaN for a non-finite row, even if it is in no triplet.


def _rows(embeddings: Tensor, rule: TripletOptions) -> Tensor:
    """Normalise in float64 for the cosine distance. In float32, nearly parallel rows would round to equal ones."""
    return F.normalize(embeddings.double()) if rule.distance == "cosine" else embeddings


def _in_numba(rows: Tensor, labels: Tensor, dtype: torch.dtype, *options: Any) -> tuple[Tensor, Tensor, Tensor]:
    from fastexp.losses import triplet_numba  # A GPU run need not load numba.

    return triplet_numba.triplet(rows, labels, TripletOptions(*options), dtype)


def _fake(rows: Tensor, labels: Tensor, dtype: torch.dtype, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return (
        rows.new_empty((), dtype=dtype),
        rows.new_empty(4, dtype=torch.float64),
        rows.new_empty(rows.shape, dtype=dtype),
    )


IN_NUMBA = Operator(
    "triplet",
    "(Tensor rows, Tensor labels, ScalarType dtype, str mining, float? margin, str distance, str reduction)"
    " -> (Tensor loss, Tensor tally, Tensor gradient)",
    _in_numba,
    _fake,
    keep=lambda ctx, inputs, output: ctx.save_for_backward(output[2]),
    differentiate=once_differentiable(lambda ctx, upstream: (ctx.saved_tensors[0] * upstream, None)),
)


# The miner, in the forms that pytorch-metric-learning and Open Metric Learning call.


class TripletMiner(nn.Module):
    """`mine_triplets` as a miner for pytorch-metric-learning's classes and for Open Metric Learning's (OML's).

    `mining`, `margin` and `distance` are those of `triplet_loss`.
    """

    def __init__(
        self, *, mining: Mining = "hard", margin: float | None = 0.2, distance: Distance = "euclidean"
    ) -> None:
        super().__init__()
        self.rule = TripletOptions(mining, margin, distance)

    @torch.no_grad()
    def forward(
        self, embeddings: Tensor, labels: Any, ref_emb: Tensor | None = None, ref_labels: Any = None
    ) -> Triplets:
        """Return the rows of the anchors, positives and negatives.

        With `ref_emb` and `ref_labels`, such as a cross-batch memory, the last two are rows of those. They are then
        mined in plain torch, and the caller leaves out an anchor's own copy.
        """
        rule = self.rule
        if ref_emb is None or ref_emb is embeddings:
            return mine_triplets(embeddings, labels, mining=rule.mining, margin=rule.margin, distance=rule.distance)
        others = ref_emb.to(working_dtype(embeddings)), check_embeddings(ref_emb, ref_labels)
        return reference_mine(embeddings.to(others[0].dtype), check_embeddings(embeddings, labels), rule, others)

    def sample(self, features: Tensor, labels: Any) -> tuple[Tensor, Tensor, Tensor]:
        """Return the embeddings of the anchors, positives and negatives, as OML's miners do."""
        anchors, positives, negatives = self(features, labels)
        return features[anchors], features[positives], features[negatives]
