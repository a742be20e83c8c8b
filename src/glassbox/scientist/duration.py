"""Estimates how long an investigation will take, from one timed pass of the model."""

import math

from glassbox.records.primitives import TokensRecord
from glassbox.scientist.client import LabClient
from glassbox.scientist.constants import PASSES, ROWS, SECONDS_BESIDE_THE_MODEL


def expected_duration(client: LabClient, record: TokensRecord) -> str:
    """Return a line for the user, from a timed run of tokens."""
    assert record.tokens_per_second
    one_pass = client.rows(ROWS) * client.longest / record.tokens_per_second
    low, high = ((SECONDS_BESIDE_THE_MODEL + passes * one_pass) / 60 for passes in PASSES)
    unit = "minutes"
    if low > 90:
        low, high, unit = low / 60, high / 60, "hours"
    least = max(1, round(low))
    return (
        f"The model runs {record.tokens_per_second:,.0f} tokens a second here, so a whole investigation should take "
        f"{least} to {max(least + 1, math.ceil(high))} {unit}."
    )
