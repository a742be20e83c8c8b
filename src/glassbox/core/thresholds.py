"""The bars that a hypothesis must clear."""

from pydantic import Field

from glassbox.core.schema import Json, Schema

FEWEST_ROWS = 50
"""An attempt on fewer is partial at best."""


class Thresholds(Schema):
    behavior: float = Field(0.7, description="The least share of rows on which the model prefers the answer.")
    agreement: float = Field(0.9, description="The least share of rows on which predict matches the model.")
    alone: float = Field(0.7, description="The least share that the circuit keeps alone.")
    alone_max: float = Field(1.3, description="The most. Leaving out what opposes the answer overshoots.")
    ablated: float = Field(0.5, description="The largest share that is left without the circuit.")
    control: float = Field(0.05, description="The largest p-value against random sets.")
    mechanism: float = Field(0.8, description="The least share of interchanges in which the model follows the program.")


def behavior_rate(baseline: Json) -> float | None:
    """What the behavior threshold is compared with, from a baseline's summary."""
    return baseline.get("prefers", baseline.get("top1"))
