"""A plan: what to run, as plain data. A primitive writes one and a backend carries it out.

Every *variant* (a set of edits) runs on every *row* (a sequence of token ids), and every *read* is taken of each.
A plan holds no callback and no tensor of a runtime, so it can be sent to wherever the model is.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from glassbox.core.architecture import QKV, Point
from glassbox.core.dictionary import Features
from glassbox.core.tokenizer import Tokens

Array = NDArray[Any]

Where = Array | None
"""Booleans `[row, pos]` that mark positions, or None for all of them."""


@dataclass(frozen=True, eq=False)
class Donors:
    """Activations from other sequences. Each row draws on the mean over one group, which is often a group of one."""

    groups: Sequence[tuple[Tokens, ...]]
    """The sequences of one group are equally long."""
    group_of: Sequence[int]
    aligned: Array
    """`[row, pos]`: the donor's position that answers to this one, or -1 to leave it alone."""
    held: "Variant" = ()
    """Edits under which the donors themselves run. Their rows are the groups, which then hold one sequence each."""


@dataclass(frozen=True, eq=False)
class Edit:
    """Move an activation x towards a source s: `x + weight * P(s - x)` to replace, `x + weight * P(s)` to add.

    P projects on `basis`, or is the identity. So zero ablation, patching, interpolation, steering and projecting a
    direction out are all this one edit. With `features` it is `x + weight * (F(s) - F(x))`, where F is what they write,
    and nothing for the source None.
    """

    point: Point
    source: Donors | Array | None
    """Other sequences; a constant `[d]`, or `[row, pos, d]`; or None for zero."""
    units: tuple[int, ...] | None = None
    where: Where = None
    operation: Literal["replace", "add"] = "replace"
    weight: float = 1.0
    basis: Array | None = None
    """Orthonormal rows `[k, d]`."""
    outside: bool = False
    """Project on all that is orthogonal to the basis instead."""
    origin: Point | None = None
    """Where the donors are read, if not at the edited point."""
    features: Features | None = None

    @property
    def read_at(self) -> Point:
        return self.origin or (Point("resid", self.point.layer) if self.point.kind in QKV else self.point)


Sender = tuple[Point, tuple[int, ...]]
"""Heads or an undivided point, as writers to the stream. `resid0` stands for the embedding."""


@dataclass(frozen=True, eq=False)
class Reroute:
    """One receiver sees what some senders write in the donors, in place of what they write here. Nothing else does."""

    point: Point
    source: Donors
    senders: tuple[Sender, ...]
    units: tuple[int, ...] | None = None
    where: Where = None


Variant = tuple[Edit | Reroute, ...]


@dataclass(frozen=True, eq=False)
class Scores:
    """Chosen tokens' log-probabilities, `[variant, slot]`. A slot is one entry of the three arrays."""

    rows: Array
    positions: Array
    tokens: Array
    normalized: bool = True
    """False gives logits, which need only those tokens' columns of the unembedding."""


@dataclass(frozen=True, eq=False)
class Top:
    """The likeliest next tokens, `[variant, slot, k]`, with the fields `token` and `logprob`."""

    rows: Array
    positions: Array
    k: int = 1


@dataclass(frozen=True, eq=False)
class Divergence:
    """KL(the donor's next token || this run's), `[variant, slot]`."""

    rows: Array
    positions: Array
    reference: Donors


@dataclass(frozen=True, eq=False)
class Activations:
    """A point's value, `[variant, row, pos, unit, d]`. A pattern's last axis is the key's position."""

    point: Point
    positions: Array | None = None
    """`[row, n]` to take only those."""


@dataclass(frozen=True, eq=False)
class Direct:
    """What each unit of a point writes along a weighted sum of logits, under the final norm's actual scale.

    `[variant, row, unit + 1]`. The last entry is the constant: the sublayer's bias, or at the final stream the
    biases of the final norm and the unembedding.
    """

    point: Point
    along: Scores
    """Each row's slots lie at one position."""
    weights: Array


@dataclass(frozen=True, eq=False)
class Slope:
    """The objective's gradient at a point, times the change from the row's own activation to the donor's.

    `[variant, row, place, unit]`, summed over the positions of each place. With `senders`, the point is a receiver,
    the change is each sender's own, and there is one more axis with an entry for each of the senders' units.
    """

    point: Point
    toward: Donors
    places: tuple[Where, ...] = (None,)
    senders: tuple[Point, ...] = ()
    basis: Array | None = None
    """Orthonormal rows `[k, d]`, to count only the change within their span."""
    features: Features | None = None
    """To count the change in what each of these writes. They are then the units."""


Output = Scores | Top | Divergence
Read = Output | Activations | Direct | Slope


@dataclass(frozen=True, eq=False)
class Objective:
    """What gradients are taken of: a read, summed with weights `[variant, slot]`."""

    read: Scores | Divergence
    weights: Array


@dataclass(frozen=True, eq=False)
class Plan:
    rows: Sequence[Tokens]
    reads: Sequence[Read]
    variants: Sequence[Variant] = ((),)
    held: Variant = ()
    """Edits that stand in every variant, beneath its own."""
    objective: Objective | None = None

    @property
    def longest(self) -> int:
        return max(map(len, self.rows))

    @property
    def outputs(self) -> list[Output]:
        """The reads of the model's output, the objective's included."""
        reads = [*self.reads, *([self.objective.read] if self.objective else [])]
        return [read for read in reads if isinstance(read, Output)]

    @property
    def looks_inside(self) -> bool:
        return not all(isinstance(read, Output) for read in self.reads)

    def edits(self) -> Iterator[Edit | Reroute]:
        yield from self.held
        for variant in self.variants:
            yield from variant


@dataclass(frozen=True)
class Weights:
    """A linear map of the model, without its bias. Norms' gains and centring are folded in, and their scale left out.

    embedding                `[token, d]`, less the mean over these tokens
    unembedding              `[token, d]`
    q, k, v                  `[head, d, head width]`, before any rotation; one for each query head
    head, neuron             `[unit, unit width, d]`: what each unit writes to the stream
    """

    kind: Literal["embedding", "unembedding", "q", "k", "v", "head", "neuron"]
    layer: int = 0
    tokens: Tokens = ()


TOP_FIELDS = np.dtype([("token", np.int64), ("logprob", np.float64)])


def typed(numbers: Array, read: Read) -> Array:
    """A read's float32 numbers in the type that it promises. `Top` comes as pairs of a token and its score."""
    if isinstance(read, Top):
        return np.rec.fromarrays([numbers[..., 0], numbers[..., 1]], dtype=TOP_FIELDS).view(np.ndarray)
    return numbers.astype(np.float64) if isinstance(read, Scores | Divergence | Direct) else numbers
