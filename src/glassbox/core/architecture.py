"""The points of a forward pass, and which of them a model has. Knows no family of models."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

Kind = Literal["resid", "q", "k", "v", "keys", "values", "pattern", "head", "attn", "mlp_in", "neuron", "mlp"]
"""In the order that a block computes them. `q`, `k`, `v` and `mlp_in` are one reader's own view of the stream."""

_ORDER: tuple[Kind, ...] = get_args(Kind)
QKV: tuple[Kind, ...] = ("q", "k", "v")


class Point(NamedTuple):
    """A tensor of the forward pass. Its axes are always `row pos unit d`, where a unit is a head or a neuron."""

    kind: Kind
    layer: int

    @property
    def order(self) -> tuple[int, int]:
        return self.layer, _ORDER.index(self.kind)


EMBEDDING = Point("resid", 0)


@dataclass(frozen=True)
class Layer:
    heads: int
    kv_heads: int
    head_width: int
    has_mlp: bool
    neurons: int
    """0 where the MLP is one site, as in a mixture of experts."""
    recurrent: bool = False
    """Linear attention: its heads carry a state along the prompt, and have no pattern."""


@dataclass(frozen=True)
class Architecture:
    layers: tuple[Layer, ...]
    width: int
    vocabulary: int
    outputs: int
    """How many tokens it can say. A research model may read more, such as an equals sign."""
    context: int
    parallel: bool
    """Whether an MLP reads the stream beside its block's attention, not after it."""
    soft_cap: float | None = None
    """The bound that the logits are squashed under, if any."""
    withdrawn: dict[Kind, str] = field(default_factory=dict)
    """Kinds of point that failed the check at load, each with the reason."""

    @property
    def depth(self) -> int:
        return len(self.layers)

    @property
    def final(self) -> Point:
        """The stream before the final norm."""
        return Point("resid", self.depth)

    @property
    def operations(self) -> int:
        """Roughly, of one token's pass through the blocks, as if every MLP were gated."""
        inner = (4 * layer.heads * layer.head_width + 3 * layer.neurons for layer in self.layers)
        return 2 * self.width * sum(inner)

    def units(self, point: Point) -> int:
        """How many heads or neurons the point has: 1 if it is undivided, 0 if the model lacks it."""
        if point.kind in self.withdrawn or not 0 <= point.layer < self.depth + (point.kind == "resid"):
            return 0
        if point.kind in ("resid", "attn"):
            return 1
        layer = self.layers[point.layer]
        match point.kind:
            case "head":
                return layer.heads
            case "neuron":
                return layer.neurons
            case "mlp" | "mlp_in":
                return int(layer.has_mlp)
            case _:
                return 0 if layer.recurrent else layer.heads

    def numbers(self, point: Point, length: int) -> int:
        """How many numbers the point holds for each token of a prompt of this length."""
        if point.kind in ("head", "q", "k", "v", "keys", "values"):
            return self.layers[point.layer].heads * self.layers[point.layer].head_width
        return {"neuron": self.units(point), "pattern": self.units(point) * length}.get(point.kind, self.width)

    def points(self, *kinds: Kind) -> list[Point]:
        """Every point of these kinds that the model has, in forward order."""
        every = (Point(kind, layer) for layer in range(self.depth + 1) for kind in _ORDER if kind in kinds)
        return [point for point in every if self.units(point)]

    def feeds(self, sender: Point, receiver: Point) -> bool:
        """Whether the stream holds what `sender` writes by the time that `receiver` reads it."""
        if sender.kind == "resid":
            return sender.layer <= receiver.layer
        if sender.layer == receiver.layer:
            return receiver.kind == "mlp_in" and sender.kind in ("head", "attn") and not self.parallel
        return sender.layer < receiver.layer
