"""Tests the program's selectors in place of the circuit's attention, pooled with earlier attempts at the same ones."""

import math
from collections.abc import Sequence

import numpy as np

from glassbox.core.sequential import combined, decide
from glassbox.core.stats import Ratio, Tally
from glassbox.core.thresholds import BEYOND_MEAN_PATTERN, RECOVERED_KL, SAME_OUTPUT
from glassbox.records.verification import ReplacementCheck, ReplacementResult


def replacement_check(result: ReplacementResult, earlier: Sequence[ReplacementResult]) -> ReplacementCheck:
    pooled = [each.per_row for each in (result, *earlier) if each.per_row and _are_alike(each, result)]
    program, first_token, mean_pattern, is_same = (
        np.concatenate([getattr(rows, name) for rows in pooled])
        for name in ("program", "first_token", "mean_pattern", "same_output")
    )
    recovered, beyond = Ratio.of(first_token - program, first_token), Ratio.of(mean_pattern - program, first_token)
    same_output = Tally.of(is_same)
    faults = list(result.faults)
    if decide(beyond, BEYOND_MEAN_PATTERN) == "failed":
        faults.append("the template's mean pattern does about as well, so these rows cannot show the selectors")
    outcomes = [decide(recovered, RECOVERED_KL), decide(same_output, SAME_OUTPUT), decide(beyond, BEYOND_MEAN_PATTERN)]
    outcome = "failed" if faults else combined(outcomes)
    return ReplacementCheck(
        value=recovered.share.value,
        interval=recovered.share.interval,
        threshold=RECOVERED_KL,
        passed=outcome == "passed",
        inconclusive=outcome == "inconclusive",
        same_output=same_output.share.value,
        same_output_threshold=SAME_OUTPUT,
        beyond_mean_pattern=beyond.share.value,
        faults=faults,
    )


def _are_alike(one: ReplacementResult, other: ReplacementResult) -> bool:
    """The gains are fitted on the same rows each time, so selectors that act alike have the same ones."""
    totals = [{head: sum(gains.values()) for head, gains in result.gains.items()} for result in (one, other)]
    return all(math.isclose(total, totals[1].get(head, -1), abs_tol=1e-4) for head, total in totals[0].items())
