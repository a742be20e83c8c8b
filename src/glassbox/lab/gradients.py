"""Gradient estimates of patching, for sites and for edges."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from glassbox.core.architecture import Point
from glassbox.core.errors import GlassboxError
from glassbox.core.plan import Array, Edit, Plan, Slope, Variant
from glassbox.lab.bench import Bench
from glassbox.lab.patching import Patching

Method = Literal["plain", "integrated_gradients"]


def estimated_changes(
    bench: Bench, patching: Patching, reads: Sequence[Slope], method: Method, steps: int
) -> list[Array]:
    """Each read's estimate of how patching would move the metric, with the rows on its first axis.

    Integrated gradients average the gradient at the midpoints of `steps` equal parts of the way from the target's
    embeddings to the donor's (Hanna et al. 2024).
    """
    side, metric = patching.target, bench.metric(patching.target)
    variants: list[Variant] = [()]
    if method == "integrated_gradients":
        variants = [(Edit(Point("resid", 0), patching.donors, weight=(step + 0.5) / steps),) for step in range(steps)]
    elif metric.name == "kl" and side.prompts == bench.clean().prompts and not patching.held:
        raise GlassboxError(
            "bad_argument", "kl has no slope on the clean prompts. Use integrated_gradients, or denoise."
        )
    at = np.zeros((len(variants), len(metric.read.rows)))
    if metric.name != "accuracy" and not metric.is_linear:
        (at,) = bench.run(Plan(side.sequences, [metric.read], variants, patching.held), "slopes")
    found = bench.run(Plan(side.sequences, reads, variants, patching.held, metric.objective(at)), "gradients")
    return [np.add.reduceat(each.mean(0, dtype=np.float64), side.first) for each in found]
