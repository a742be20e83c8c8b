"""Reads a lookup from the model, one token at a time.

The model is shown the token behind one fixed opening token and nothing else, so a lookup cannot see the prompt and
covers words that no row had. Its value is the class whose mean is nearest, within the subspace that `alignment` saved.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from glassbox.core.architecture import HookPoint
from glassbox.core.plan import Array
from glassbox.core.site_names import parse_sites
from glassbox.experiments.running.context import ExperimentContext


class Lookup:
    def __init__(self, context: ExperimentContext, name: str) -> None:
        self._context = context
        self._saved = context.artifacts.lookup(name)
        (site,) = parse_sites(self._saved.site, context.architecture)
        self._point = site.point
        self._vectors = context.artifacts.vectors(name, site.point)
        self._values: dict[int, Any] = {}

    def read(self, tokens: Iterable[int]) -> None:
        """Ask the model about those of these tokens that are new."""
        new = sorted(set(tokens) - self._values.keys())
        if not new:
            return
        coordinates = lone_activations(self._context, self._point, self._saved.opening, new) @ self._vectors.T
        distances = np.linalg.norm(coordinates[:, None] - np.array(self._saved.means), axis=-1)
        self._values.update(zip(new, (self._saved.values[index] for index in distances.argmin(1)), strict=True))

    def __getitem__(self, token: int) -> Any:
        return self._values[token]


def lone_activations(context: ExperimentContext, point: HookPoint, opening: int, tokens: Sequence[int]) -> Array:
    """Return each token's `[d_model]` behind the opening token, since a first token's activation is outsized."""
    sequences = [(opening, token) for token in tokens]
    return np.concatenate([values[point][:, 1, 0] for _, values in context.activations(sequences, [point])])
