"""Declares the thresholds that a hypothesis must meet."""

from pydantic import Field

from glassbox.core.schema import Schema

FEWEST_ROWS = 50
"""An attempt on fewer rows is partial at best."""


class Thresholds(Schema):
    behavior: float = Field(0.7, description="The least share of rows on which the model prefers the answer.")
    agreement: float = Field(0.9, description="The least share of rows on which predict matches the model.")
    alone: float = Field(0.7, description="The least faithfulness: the share that the circuit keeps alone.")
    alone_max: float = Field(1.3, description="The most faithfulness. Leaving out negative heads overshoots.")
    ablated: float = Field(0.5, description="The largest share that is left when the circuit is ablated.")
    control: float = Field(0.05, description="The largest p-value against random sets.")
    mechanism: float = Field(0.8, description="The least interchange intervention accuracy of a step.")
