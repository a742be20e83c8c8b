"""Tells a real difference in the metric from rounding. Effects are shares of such a gap, so it must be real."""

import numpy as np

from glassbox.core import stats
from glassbox.core.architecture import EMBEDDING
from glassbox.core.errors import GlassboxError
from glassbox.core.plan import Array, Intervention
from glassbox.experiments.inputs.prompts import Prompts
from glassbox.experiments.inputs.rows import Rows
from glassbox.experiments.running.context import ExperimentContext

_NOISE_ROWS = 16
_LEAST_GAP = 1e-4
"""Float32 rounding moves a metric by about a tenth of this."""


def noise_floor(context: ExperimentContext, rows: Rows) -> float:
    """Measure how far a row's metric moves, on average, when the embeddings move by one rounding step."""
    clean = Prompts.clean(rows.with_examples(rows.examples[:_NOISE_ROWS]))
    nudge = Intervention(EMBEDDING, clean.sources_from(clean), operation="add", weight=context.backend.epsilon)
    plain, nudged = context.measure(clean, [(), (nudge,)], label="noise floor")
    return float(np.abs(nudged - plain).mean())


def least_gap(context: ExperimentContext, rows: Rows) -> float:
    """Return the smallest difference of means that is more than rounding."""
    is_float32 = context.backend.epsilon < 1e-6
    return _LEAST_GAP if is_float32 else max(_LEAST_GAP, noise_floor(context, rows))


def check_gap(context: ExperimentContext, rows: Rows, gap: Array, between: str) -> list[str]:
    """Refuse a gap that is only rounding. Return a note for the record if it is within the rows' noise."""
    estimate = stats.mean(gap)
    if abs(estimate.value) <= least_gap(context, rows):
        raise GlassboxError(
            "bad_dataset",
            f"{rows.metric} is the same on {between} (they differ by {estimate.value:.1e}), so there is "
            "nothing to take a share of. Use a corruption that changes the answer.",
        )
    if estimate.excludes_zero or len(gap) == 1:
        return []
    return [f"The gap between {between} is within its own noise, so shares of it mean little."]
