"""The request for an attribution graph, and the attributions that a backend returns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from glassbox.core.architecture import HookPoint
from glassbox.core.plan import Array
from glassbox.core.sae import Sae
from glassbox.core.tokenizer import Tokens


class NodeSet(NamedTuple):
    """All the units of one hook point, or an SAE's features there, or its error term."""

    point: HookPoint
    sae: str | None = None
    is_error: bool = False


class NodeAt(NamedTuple):
    set: NodeSet
    position: int
    unit: int


ByNode = Mapping[NodeSet, Array]
"""Each array is `[pos, unit]`."""


@dataclass(frozen=True, eq=False)
class GraphRequest:
    prompt: Tokens
    weights: Array
    """The explained logit is the sum of the last token's logits with these weights, before any soft cap."""
    saes: Mapping[str, Sae]
    choose: Callable[[ByNode, ByNode], list[NodeAt]]
    """Chooses the nodes to keep, given the scores and the influences."""


@dataclass(frozen=True, eq=False)
class Attributions:
    logit: float
    scores: ByNode
    """Each node's direct effect on the logit."""
    influences: ByNode
    """Each node's total effect on the logit, in the linearized model."""
    kept: list[NodeAt]
    edges: Array
    """`[sender, receiver]` is the part of the receiver's influence that the sender writes straight into it."""
    writes: Array
    """`[node, d_model]` is what each kept node adds to the residual stream."""
    sources: list[HookPoint]
    """The hook points that could not be linearized, so no edge leads into them."""

    def of_kept(self, values: ByNode) -> Array:
        """Return the kept nodes' scores, or their influences."""
        return np.array([values[node.set][node.position, node.unit] for node in self.kept])
