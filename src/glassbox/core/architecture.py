"""Hook points, and the architecture that says which of them a model has. Nothing here is specific to a model family."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Literal, NamedTuple, get_args

from pydantic import Field

Kind = Literal["resid", "q", "k", "v", "keys", "values", "pattern", "head", "attn", "mlp_in", "neuron", "mlp"]
"""The kinds of hook point stand in the order in which a block computes them.

`q`, `k`, `v` and `mlp_in` are the residual stream as one head or MLP reads it, before its norm. `keys` and `values` are
the projections, and `head` is what TransformerLens calls z.
"""

_ORDER: tuple[Kind, ...] = get_args(Kind)
QKV: tuple[Kind, ...] = ("q", "k", "v")
_EXPENSIVE_TOKEN_FLOPS = 10**9


class HookPoint(NamedTuple):
    """A hook point is a tensor of the forward pass. Its axes are `[row, pos, unit, d]`; a unit is a head or neuron."""

    kind: Kind
    layer: int

    @property
    def order(self) -> tuple[int, int]:
        """Sort by this to follow the forward pass."""
        return self.layer, _ORDER.index(self.kind)

    @property
    def origin(self) -> "HookPoint":
        """Return where this point's activation is read: for a head's inputs, in the residual stream."""
        return HookPoint("resid", self.layer) if self.kind in QKV else self


EMBEDDING = HookPoint("resid", 0)


@dataclass(frozen=True)
class Layer:
    """The shape of one block. The aliases are the keys under which a notebook stores it."""

    n_heads: Annotated[int, Field(alias="heads")]
    n_kv_heads: Annotated[int, Field(alias="kv_heads")]
    d_head: Annotated[int, Field(alias="head_width")]
    has_mlp: bool
    d_mlp: Annotated[int, Field(alias="neurons")]
    """0 if the MLP has no single layer of neurons, as in a mixture of experts."""
    recurrent: bool = False
    """Whether it uses linear attention, whose heads carry a state and have no pattern."""
    carry: float = 1
    """The block multiplies the whole residual stream by this at its end, as Gemma 4's do."""


@dataclass(frozen=True)
class Architecture:
    """The shape of a model. The aliases are the keys under which a notebook stores it."""

    layers: tuple[Layer, ...]
    d_model: Annotated[int, Field(alias="width")]
    d_vocab: Annotated[int, Field(alias="vocabulary")]
    d_vocab_out: Annotated[int, Field(alias="outputs")]
    """The size of the output vocabulary. A research model may have more input tokens, such as an equals sign."""
    n_ctx: Annotated[int, Field(alias="context")]
    parallel: bool
    """In a parallel block, the MLP reads the residual stream beside attention instead of after it."""
    soft_cap: float | None = None
    """The soft cap on the logits, if there is one."""
    withdrawn: dict[Kind, str] = field(default_factory=dict)
    """The kinds of hook point that failed the self-check at load, each with the reason."""
    has_sinks: bool = False
    """Whether heads have attention sinks, so that a pattern can sum to less than 1."""
    short_context: int | None = None
    """With LongRoPE, the length above which all tokens get other angles, so that longer and shorter
    rows cannot be batched.
    """

    @property
    def n_layers(self) -> int:
        return len(self.layers)

    @property
    def final(self) -> HookPoint:
        """Return the residual stream before the final norm."""
        return HookPoint("resid", self.n_layers)

    @property
    def flops_per_token(self) -> int:
        """Estimate the cost of one token's pass through the blocks, as if every MLP were gated."""
        attention = sum(4 * layer.n_heads * layer.d_head for layer in self.layers)
        mlps = sum(3 * (layer.d_mlp or 4 * self.d_model) for layer in self.layers if layer.has_mlp)
        return 2 * self.d_model * (attention + mlps)

    @property
    def is_large(self) -> bool:
        """Return whether a pass is expensive enough for searches to economize, as from gpt2-large on."""
        return self.flops_per_token >= _EXPENSIVE_TOKEN_FLOPS

    def carried(self, sender: HookPoint, receiver: HookPoint) -> float:
        """Return the factor by which the blocks have scaled what `sender` wrote, when `receiver` reads it."""
        return math.prod(layer.carry for layer in self.layers[sender.layer : receiver.layer])

    def units(self, point: HookPoint) -> int:
        """Count the heads or neurons of a hook point: 1 if it is undivided, and 0 if the model lacks it."""
        last_layer = self.n_layers if point.kind == "resid" else self.n_layers - 1
        if point.kind in self.withdrawn or not 0 <= point.layer <= last_layer:
            return 0
        if point.kind in ("resid", "attn"):
            return 1
        layer = self.layers[point.layer]
        match point.kind:
            case "head":
                return layer.n_heads
            case "neuron":
                return layer.d_mlp
            case "mlp" | "mlp_in":
                return int(layer.has_mlp)
            case _:
                return 0 if layer.recurrent else layer.n_heads

    def numbers_per_token(self, point: HookPoint, length: int) -> int:
        """Count the numbers that a hook point holds for each token of a prompt of this length."""
        if point.kind in ("head", "keys", "values", *QKV):
            layer = self.layers[point.layer]
            return layer.n_heads * layer.d_head
        if point.kind == "neuron":
            return self.units(point)
        if point.kind == "pattern":
            return self.units(point) * length
        return self.d_model

    def points(self, *kinds: Kind) -> list[HookPoint]:
        """List the model's hook points of these kinds, in the order of the forward pass."""
        possible = (HookPoint(kind, layer) for layer in range(self.n_layers + 1) for kind in _ORDER if kind in kinds)
        return [point for point in possible if self.units(point)]

    def feeds(self, sender: HookPoint, receiver: HookPoint) -> bool:
        """Return whether the residual stream holds what `sender` writes by the time that `receiver` reads it."""
        if sender.kind == "resid":
            return sender.layer <= receiver.layer and sender != receiver
        if sender.layer == receiver.layer:
            return receiver.kind == "mlp_in" and sender.kind in ("head", "attn") and not self.parallel
        return sender.layer < receiver.layer
