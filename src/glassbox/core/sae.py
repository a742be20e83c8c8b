"""A sparse autoencoder (SAE) as plain data, in the one form to which every file format is converted.

    z = (x - shift(x)) / scale(x)          as `norm` says
    f = relu(z @ encoder + bias), where that is above `threshold` and among the `k` largest
    x = scale(x) * (f @ decoder + offset) + shift(x) + error(x)

So feature i writes scale(x) * f[i] * decoder[i]. `backends/tensors.py` has the arithmetic.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from glassbox.core.architecture import HookPoint
from glassbox.core.sites import ERROR

Norm = Literal["none", "centre", "rescale", "layer_norm"]


@dataclass(frozen=True, eq=False)
class Sae:
    point: HookPoint
    encoder: NDArray[np.float32]
    """The encoder and the decoder are both `[feature, d_model]`."""
    decoder: NDArray[np.float32]
    bias: NDArray[np.float32]
    threshold: NDArray[np.float32]
    offset: NDArray[np.float32]
    k: int = 0
    """At most this many features are active, and 0 means no limit."""
    grouped: bool = False
    """Whether the k active features are the largest of k equal groups."""
    norm: Norm = "none"
    on_devices: dict[str, Any] = field(default_factory=dict, init=False, repr=False)
    """`SaeFormulas` keeps its copy of the arrays on each device here, so that it uploads them once."""

    @property
    def size(self) -> int:
        return len(self.bias)

    def select(self, indices: Sequence[int]) -> "SaeFeatures":
        """Choose some features. Where features do not compete, the others are left out and never computed."""
        chosen = np.array(indices, np.int64)
        if self.k or ERROR in chosen or 2 * len(chosen) > self.size:
            return SaeFeatures(self, chosen)
        arrays = {name: getattr(self, name)[chosen] for name in ("encoder", "decoder", "bias", "threshold")}
        return SaeFeatures(replace(self, **arrays), np.arange(len(chosen)))


@dataclass(frozen=True, eq=False)
class SaeFeatures:
    """Some features of an SAE, by their indices."""

    sae: Sae
    chosen: NDArray[np.int64]

    def data(self) -> dict[str, Any]:
        """Return the plain data that `SaeFormulas` takes."""
        return {**vars(self.sae), "point": tuple(self.sae.point), "chosen": self.chosen}
