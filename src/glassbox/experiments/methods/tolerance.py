"""Runs a sweep in cheaper arithmetic, where the caller allows an error and exact runs show that it stays within that.

1. Ask the backend which kinds of arithmetic would gain anything here, the quickest first.
2. Try one on a few random sites, against their exact effects.
3. Sweep all sites with it, and hold the strongest against their exact effects too. Those sites keep the exact ones.
4. If either check misses, go on to the next kind, and in the end to the exact sweep.
"""

from collections.abc import Callable
from typing import Annotated

import numpy as np
from pydantic import Field

from glassbox.core.plan import Arithmetic, Array
from glassbox.experiments.running.context import ExperimentContext
from glassbox.records.experiment import ArithmeticResult

Tolerance = Annotated[
    float,
    Field(
        ge=0,
        description="The largest error allowed in an effect. 0 is exact. Above it, a sweep may take quicker "
        "arithmetic, and a 16-bit model finer. Use it to screen.",
    ),
]
Sweep = Callable[[Array, Arithmetic], Array]
"""This gives the change in the metric under some of the variants, as `[variant, row]`."""

_CHECKED = 4
"""This many random sites are checked, and as many of the strongest."""
_FEWEST_SITES = 32
_FEWEST_RUNS = 1024
"""With fewer sites, or fewer sites times rows, the checks and the copy of the weights would cost what is saved."""
_MARGIN = 2
"""The checked sites must be this many times closer than is asked, since another site may be worse."""


def swept_within(
    context: ExperimentContext,
    sweep: Sweep,
    count: int,
    rows: int,
    tolerance: float,
    unit: Callable[[], float] = lambda: 1,
) -> tuple[Array, ArithmeticResult | None]:
    """Return the changes under all `count` variants. An effect is a mean change, in units of what `unit` gives."""
    everything = np.arange(count)
    if not tolerance:
        return sweep(everything, "native"), None
    *cheaper, exact = context.backend.arithmetics()
    context.checkpoints.branch(*cheaper, exact)
    missed: dict[str, float] = {}
    known: dict[int, Array] = {}

    def exactly(variants: Array) -> Array:
        unknown = np.array([variant for variant in variants if variant not in known], int)
        if len(unknown):
            known.update(zip(unknown.tolist(), sweep(unknown, exact), strict=True))
        return np.array([known[variant] for variant in variants])

    def error_of(changes: Array, variants: Array) -> float:
        return float(np.abs((changes - exactly(variants)).mean(1) / unit()).max())

    for arithmetic in cheaper if count >= _FEWEST_SITES and count * rows >= _FEWEST_RUNS else ():
        checked = np.random.default_rng(0).choice(count, _CHECKED, replace=False)
        trial = sweep(checked, arithmetic)
        error = error_of(trial, checked)
        if _MARGIN * error <= tolerance:
            others = np.setdiff1d(everything, checked)
            changes = np.empty((count, trial.shape[1]))
            changes[checked], changes[others] = trial, sweep(others, arithmetic)
            checked = np.union1d(checked, np.argsort(-np.abs(changes.mean(1)))[:_CHECKED])
            error = error_of(changes[checked], checked)
            if _MARGIN * error <= tolerance:
                changes[checked] = exactly(checked)
                return changes, ArithmeticResult(served=arithmetic, error=error, checked=len(checked), missed=missed)
        missed[arithmetic] = error

    if missed:
        reason = "cheaper arithmetic came too near to the tolerance"
    elif cheaper:
        reason = (
            f"a sweep of fewer than {_FEWEST_SITES} sites, or {_FEWEST_RUNS:,} sites times rows, would gain nothing"
        )
    else:
        reason = "no cheaper arithmetic is quicker with this model on this machine"
    served = context.backend.stamp.precision if exact == "native" else exact
    return exactly(everything), ArithmeticResult(served=served, error=0, checked=0, missed=missed, reason=reason)


def is_in_float32(arithmetic: ArithmeticResult | None) -> bool:
    """Say whether a sweep had a float32 baseline, so that a 16-bit model's rounding is not in its effects."""
    return arithmetic is not None and (not arithmetic.is_exact or arithmetic.served == "float32")
