"""A plan says what to run, as plain data. A primitive writes one, and a backend carries it out.

Every *variant* (a set of interventions) runs on every *row* (a sequence of token ids), and every *read* is taken of
each such run. A plan holds no callback and no tensor of a runtime, so it can be sent to wherever the model is.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from glassbox.core.architecture import Architecture, HookPoint
from glassbox.core.sae import SaeFeatures
from glassbox.core.tokenizer import Tokens

Array = NDArray[Any]

Where = Array | None
"""Booleans `[row, pos]` mark some positions, and None means all of them."""


# What a plan changes


@dataclass(frozen=True, eq=False)
class SourceRuns:
    """Source runs are the forward passes from which patched activations are taken.

    Each row draws on the mean over one group of sequences. For patching, that group is the row's counterfactual
    prompt alone. For mean ablation, it is many prompts.
    """

    groups: Sequence[tuple[Tokens, ...]]
    """The sequences of one group are equally long."""
    group_of: Sequence[int]
    """The index of each row's group."""
    aligned: Array
    """For each `[row, pos]`, the source position to patch from, or -1 to leave it unchanged."""
    background: "Variant" = ()
    """Interventions under which the sources themselves run. Each group must then have one sequence."""


@dataclass(frozen=True, eq=False)
class Intervention:
    """Move an activation x towards a source s: `x + weight * P(s - x)` to replace, `x + weight * P(s)` to add.

    P projects on `basis`, or is the identity. So zero ablation, patching, interpolation, steering and projecting a
    direction out are all this one intervention. With `features` it is `x + weight * (F(s) - F(x))`, where F is what
    they write, and nothing for the source None. `backends/tensors.py` has the arithmetic.

    An attention pattern can only be replaced whole, by a constant `[row, query, head * key]` with the plan's longest
    row for its keys. The heads then mix their own values by it.
    """

    point: HookPoint
    source: SourceRuns | Array | None
    """The source is other runs; a constant `[d]` or `[row, pos, d]`; or None for zero."""
    units: tuple[int, ...] | None = None
    """The heads or neurons to change, or None for all."""
    where: Where = None
    operation: Literal["replace", "add"] = "replace"
    weight: float = 1.0
    basis: Array | None = None
    """Orthonormal rows `[k, d]`."""
    outside: bool = False
    """Whether P projects on the orthogonal complement of the basis."""
    origin: HookPoint | None = None
    """The source runs are read here, if not at `point`."""
    features: SaeFeatures | None = None

    @property
    def read_at(self) -> HookPoint:
        """Return the hook point at which the source runs are read."""
        return self.origin or self.point.origin

    @property
    def is_a_copy(self) -> bool:
        """Return whether the units simply get other runs' values at the same hook point, or zero."""
        is_whole = self.weight == 1 and self.basis is None and self.features is None
        is_plain = self.operation == "replace" and self.origin is None
        return is_whole and is_plain and not isinstance(self.source, np.ndarray)

    def formula(self, architecture: Architecture) -> dict[str, Any]:
        """Return the keyword arguments of `tensors.intervene`, as plain data."""
        is_divided = self.point.kind in ("head", "neuron", "pattern")
        return {
            "n_units": architecture.units(self.point) if is_divided else 1,
            "units": list(self.units) if is_divided and self.units is not None else None,
            "add": self.operation == "add",
            "weight": float(self.weight),
            "basis": self.basis,
            "outside": self.outside,
            "features": self.features.data() if self.features else None,
        }


Sender = tuple[HookPoint, tuple[int, ...]]
"""A sender writes to the residual stream. It is some heads or an undivided point; `resid0` is the embedding."""


@dataclass(frozen=True, eq=False)
class PathPatch:
    """One receiver sees what some senders write in the source runs, in place of what they write in this run.

    No other part of the model sees the change directly.
    """

    point: HookPoint
    source: SourceRuns
    senders: tuple[Sender, ...]
    units: tuple[int, ...] | None = None
    where: Where = None
    basis: Array | None = None
    """With orthonormal rows `[k, d_model]`, only the change within their span is sent."""
    is_a_copy: ClassVar[bool] = False


Variant = tuple[Intervention | PathPatch, ...]


# What a plan reads


@dataclass(frozen=True, eq=False)
class Scores:
    """Read chosen tokens' log-probabilities, as `[variant, entry]`. The three arrays have one item for each entry."""

    rows: Array
    positions: Array
    tokens: Array
    normalized: bool = True
    """False gives logits, which need only those tokens' columns of the unembedding."""


@dataclass(frozen=True, eq=False)
class Top:
    """Read the likeliest next tokens, as `[variant, entry, k]` with the fields `token` and `logprob`."""

    rows: Array
    positions: Array
    k: int = 1


@dataclass(frozen=True, eq=False)
class Divergence:
    """Read KL(the reference run's next token || this run's), as `[variant, entry]`."""

    rows: Array
    positions: Array
    reference: SourceRuns


@dataclass(frozen=True, eq=False)
class Activations:
    """Read a hook point's value, as `[variant, row, pos, unit, d]`. A pattern's last axis is the key's position."""

    point: HookPoint
    positions: Array | None = None
    """With `[row, n]`, only those positions are returned."""


@dataclass(frozen=True, eq=False)
class DirectLogitAttribution:
    """Read what each unit of a hook point writes along a weighted sum of logits, under the final norm's actual scale.

    The result is `[variant, row, unit + 1]`. Its last item is the constant: the sublayer's bias or, at the final
    residual stream, the biases of the final norm and the unembedding.
    """

    point: HookPoint
    along: Scores
    """All entries of one row lie at one position."""
    weights: Array


@dataclass(frozen=True, eq=False)
class GradientAttribution:
    """Read the objective's gradient at a hook point, times the change from the row's activation to the source's.

    The result is `[variant, row, mask, unit]`, summed over the positions of each mask. With `senders`, the hook point
    is a receiver, the change is in what each sender writes, and one more axis runs over the senders' units.
    """

    point: HookPoint
    toward: SourceRuns
    masks: tuple[Where, ...] = (None,)
    senders: tuple[HookPoint, ...] = ()
    basis: Array | None = None
    """With orthonormal rows `[k, d]`, only the change within their span counts."""
    features: SaeFeatures | None = None
    """With features, the change is in what each of them writes, and they are the units."""


@dataclass(frozen=True, eq=False)
class Gradients:
    """Read the objective's gradient at an undivided hook point, after its interventions: `[variant, row, n, d]`."""

    point: HookPoint
    positions: Array
    """Shaped `[row, n]`."""


@dataclass(frozen=True, eq=False)
class ScoreAttribution:
    """Read how much of one head's attention score each sender's unit accounts for, with the norms' scales fixed.

    The score is a weighted sum over the keys of one query. The result is `[variant, row, side, unit + 1]`, where the
    sides are the query and the key. The last item is what no sender writes, so that each side sums to the score.
    """

    point: HookPoint
    """The residual stream that the head reads."""
    head: int
    queries: Array
    """Each row's query."""
    weights: Array
    """`[row, pos]` weighs the keys."""
    senders: tuple[HookPoint, ...]


OutputRead = Scores | Top | Divergence
Read = OutputRead | Activations | DirectLogitAttribution | GradientAttribution | Gradients | ScoreAttribution


@dataclass(frozen=True, eq=False)
class Objective:
    """Gradients are taken of this read, summed with the weights `[variant, entry]`."""

    read: Scores | Divergence
    weights: Array


@dataclass(frozen=True, eq=False)
class Plan:
    """Runs every variant on every row, and returns one array for each read."""

    rows: Sequence[Tokens]
    reads: Sequence[Read]
    variants: Sequence[Variant] = ((),)
    background: Variant = ()
    """Interventions that apply in every variant, before the variant's own."""
    objective: Objective | None = None
    is_temporary: bool = False
    """Whether nothing will intervene on these rows later, so that a backend needs to cache only their outputs."""
    upcast: bool = False
    """Compute in float32. This needs `Backend.can_upcast`, and a plan that reads only the output."""

    @property
    def longest(self) -> int:
        return max(map(len, self.rows))

    @property
    def outputs(self) -> list[OutputRead]:
        """List the reads of the model's output, the objective's included."""
        reads = [*self.reads, self.objective.read] if self.objective else self.reads
        return [read for read in reads if isinstance(read, OutputRead)]

    @property
    def looks_inside(self) -> bool:
        return not all(isinstance(read, OutputRead) for read in self.reads)

    @property
    def needs_output(self) -> bool:
        """Return whether a pass must go through all the layers."""
        return bool(self.objective) or not all(isinstance(read, Activations) for read in self.reads)

    @property
    def imposes_patterns(self) -> bool:
        return any(intervention.point.kind == "pattern" for intervention in self.interventions())

    def interventions(self) -> Iterator[Intervention | PathPatch]:
        yield from self.background
        for variant in self.variants:
            yield from variant


@dataclass(frozen=True)
class Weights:
    """Ask for a linear map of the model, without its bias. Norms' gains and centring are folded in; their scale is not.

    embedding      `[token, d_model]`, less the mean over these tokens
    unembedding    `[token, d_model]`
    q, k, v        `[head, d_model, d_head]`, before any rotation; one for each query head
    head, neuron   `[unit, unit width, d_model]`: what each unit writes to the residual stream
    """

    kind: Literal["embedding", "unembedding", "q", "k", "v", "head", "neuron"]
    layer: int = 0
    tokens: Tokens = ()


def read_data(read: Read, architecture: Architecture) -> dict[str, Any]:
    """Return a read as a dict for `backends/reads.py`, with what that needs to know about the architecture."""
    data = {"kind": type(read).__name__, **vars(read)}
    if not isinstance(read, OutputRead):
        data["units"] = architecture.units(read.point)
    if isinstance(read, DirectLogitAttribution):
        data["along"] = read_data(read.along, architecture)
        data["carried"] = architecture.carried(read.point, architecture.final)
    if isinstance(read, GradientAttribution):
        data["origin"] = read.point.origin
        data["senders"] = [
            (tuple(sender), architecture.units(sender), architecture.carried(sender, read.point))
            for sender in read.senders
        ]
        data["features"] = read.features and read.features.data()
    return data


TOP_FIELDS = np.dtype([("token", np.int64), ("logprob", np.float64)])


def as_result(numbers: Array, read: Read) -> Array:
    """Give a read's float32 numbers the type that it promises. `Top` arrives as pairs of a token and its score."""
    if isinstance(read, Top):
        return np.rec.fromarrays([numbers[..., 0], numbers[..., 1]], dtype=TOP_FIELDS).view(np.ndarray)
    if isinstance(read, Scores | Divergence | DirectLogitAttribution):
        return numbers.astype(np.float64)
    return numbers
