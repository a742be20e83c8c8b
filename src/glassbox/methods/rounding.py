"""Estimates floating-point rounding noise, and checks that the gap by which effects are normalized exceeds it."""

from typing import Annotated

import numpy as np
from pydantic import Field

from glassbox.core import stats
from glassbox.core.architecture import EMBEDDING
from glassbox.core.errors import GlassboxError
from glassbox.core.plan import Array, Intervention
from glassbox.execution.context import ExperimentContext
from glassbox.execution.prompts import Prompts
from glassbox.execution.rows import Rows
from glassbox.records.experiment import ArithmeticResult

_NOISE_ROWS = 16
_NOISE_MARGIN = 3
"""A mean of independent rounding errors rarely exceeds this multiple of the noise floor over sqrt(rows)."""
_MIN_GAP = 1e-4
"""Float32 rounding moves a metric by about a tenth of this."""


Tolerance = Annotated[
    float,
    Field(
        ge=0,
        description="Sweeps are always exact. Above 0, a 16-bit model computes in float32, which shows finer effects.",
    ),
]


def arithmetic_for(context: ExperimentContext, tolerance: float) -> ArithmeticResult | None:
    """Return the precision in which a sweep with this tolerance runs, or None if it has no tolerance."""
    if not tolerance:
        return None
    return ArithmeticResult(served="float32" if context.backend.can_upcast() else context.backend.stamp.precision)


def noise_floor(context: ExperimentContext, rows: Rows) -> float:
    """Measure how far a row's metric moves, on average, when the embeddings move by one rounding step."""
    clean = Prompts.clean(rows.with_examples(rows.examples[:_NOISE_ROWS]))
    nudge = Intervention(EMBEDDING, clean.sources_from(clean), operation="add", weight=context.backend.epsilon)
    plain, nudged = context.measure(clean, [(), (nudge,)], label="noise floor")
    return float(np.abs(nudged - plain).mean())


def rounding_noise(context: ExperimentContext, rows: Rows, gap: Array | None = None) -> float | None:
    """Return how large rounding alone can make a mean change in the metric, or its share of a gap.

    Each row rounds in its own way, so a mean over more rows is finer. In float32 this is None.
    """
    if _is_float32(context):
        return None
    noise = _NOISE_MARGIN * noise_floor(context, rows) / len(rows) ** 0.5
    return noise if gap is None else float(noise / abs(gap.mean()))


def _is_float32(context: ExperimentContext) -> bool:
    return context.backend.epsilon < 1e-6


def minimum_gap(context: ExperimentContext, rows: Rows) -> float:
    """Return the smallest difference of means that is more than rounding."""
    return _MIN_GAP if _is_float32(context) else max(_MIN_GAP, noise_floor(context, rows))


def check_gap(context: ExperimentContext, rows: Rows, gap: Array, between: str) -> list[str]:
    """Raise if a gap is only rounding noise. Return a note if its confidence interval includes zero."""
    estimate = stats.mean(gap)
    if abs(estimate.value) <= minimum_gap(context, rows):
        raise GlassboxError(
            "bad_dataset",
            f"{rows.metric} is the same on {between} (they differ by {estimate.value:.1e}), so there is "
            "nothing to take a share of. Use a corruption that changes the answer.",
        )
    if estimate.excludes_zero or len(gap) == 1:
        return []
    return [f"The gap between {between} is within its own noise, so shares of it mean little."]
