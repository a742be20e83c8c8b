"""A sparse autoencoder as plain data, in the one form that every file format is brought to.

    z = (x - shift(x)) / scale(x)          as `norm` says
    f = relu(z @ encoder + bias), where that is above `threshold` and among the `k` largest
    x = scale(x) * (f @ decoder + offset) + shift(x) + error(x)

So feature i writes scale(x) * f[i] * decoder[i]. `backends/tensors.py` has the arithmetic.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from glassbox.core.architecture import Point

Norm = Literal["none", "centre", "rescale", "layer_norm"]
ERROR = -1
"""The index that stands for what the features leave unexplained."""


@dataclass(frozen=True, eq=False)
class Dictionary:
    point: Point
    encoder: NDArray[np.float32]
    """`[feature, d]`, as is the decoder."""
    decoder: NDArray[np.float32]
    bias: NDArray[np.float32]
    threshold: NDArray[np.float32]
    offset: NDArray[np.float32]
    k: int = 0
    """0 for no limit."""
    grouped: bool = False
    """Whether the k features are the largest of k equal groups."""
    norm: Norm = "none"

    @property
    def size(self) -> int:
        return len(self.bias)

    def part(self, indices: Sequence[int]) -> "Features":
        """Where features do not compete, the others need not be computed."""
        chosen = np.array(indices, np.int64)
        if self.k or ERROR in chosen or 2 * len(chosen) > self.size:
            return Features(self, chosen)
        own = {name: getattr(self, name)[chosen] for name in ("encoder", "decoder", "bias", "threshold")}
        return Features(replace(self, **own), np.arange(len(chosen)))


@dataclass(frozen=True, eq=False)
class Features:
    dictionary: Dictionary
    chosen: NDArray[np.int64]

    def data(self) -> dict[str, Any]:
        """As the arithmetic takes it."""
        return {**vars(self.dictionary), "point": tuple(self.dictionary.point), "chosen": self.chosen}
