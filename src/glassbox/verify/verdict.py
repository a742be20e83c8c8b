"""Turns an attempt's checks into its verdict."""

from glassbox.core.thresholds import MIN_VERDICT_ROWS, Thresholds
from glassbox.records.verification import (
    Verdict,
)
from glassbox.verify.checks import checks
from glassbox.verify.evidence import Evidence


def verdict(evidence: Evidence, thresholds: Thresholds) -> Verdict:
    checked = checks(evidence, thresholds)
    if is_inconclusive(evidence, thresholds):
        return "partial"
    others = (checked.agreement, checked.alone, checked.ablated, checked.control)
    is_confirmed = checked.mechanism is not None and checked.mechanism.status == "confirmed"
    if not checked.behavior.passed or not (is_confirmed or any(check.passed for check in others)):
        return "failed"
    if checked.failed():
        return "partial"
    if checks(evidence, Thresholds()).failed():
        return "relaxed-pass"
    return "screening-pass" if evidence.quantized else "verified"


def is_inconclusive(evidence: Evidence, thresholds: Thresholds) -> bool:
    """Return whether the rows are too few to decide. Even few can show that the model does not do the task."""
    return evidence.rows < MIN_VERDICT_ROWS and not evidence.circuit.prefers.is_surely_below(thresholds.behavior)
