"""From measurements to checks, and from checks to the verdict. Runs nothing."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Literal

from glassbox.core import stats
from glassbox.core.schema import Json
from glassbox.core.stats import Estimate
from glassbox.core.thresholds import FEWEST_ROWS, Thresholds
from glassbox.verify.agreement import Agreement
from glassbox.verify.circuit import CONTROLS, EMPTY, MODEL, CircuitEvidence
from glassbox.verify.mechanism import Variable, overall

Verdict = Literal["verified", "screening-pass", "relaxed-pass", "partial", "failed"]


@dataclass(frozen=True)
class Evidence:
    circuit: CircuitEvidence
    agreement: Agreement
    variables: Sequence[Variable]
    rows: int
    quantized: bool


def verdict(evidence: Evidence, thresholds: Thresholds) -> Verdict:
    passed = {name: check["passed"] for name, check in checks(evidence, thresholds).items()}
    if not passed["behavior"] or sum(passed.values()) == 1:
        return "failed"
    if not all(passed.values()) or evidence.rows < FEWEST_ROWS:
        return "partial"
    if not all(check["passed"] for check in checks(evidence, Thresholds()).values()):
        return "relaxed-pass"
    return "screening-pass" if evidence.quantized else "verified"


def checks(evidence: Evidence, limits: Thresholds) -> dict[str, Json]:
    circuit, agreement = evidence.circuit, evidence.agreement
    model, empty = (stats.proportion(circuit.shown.prefers[variant]) for variant in (MODEL, EMPTY))
    alone, ablated = circuit.alone, circuit.ablated
    found = {
        "behavior": _check(
            model,
            limits.behavior,
            model.value >= limits.behavior > empty.value and alone is not None,
            empty=empty.value,
        ),
        "agreement": _check(
            agreement.share,
            limits.agreement,
            agreement.share.value >= limits.agreement and agreement.share.value > agreement.constant,
            best_constant=agreement.constant,
        ),
        "alone": _check(alone, limits.alone, alone and _in_band(alone.value, limits), upper_threshold=limits.alone_max),
        "ablated": _check(ablated, limits.ablated, ablated and ablated.value <= limits.ablated),
        "control": _control(circuit, limits),
    }
    if evidence.variables:
        shares = [share for each in evidence.variables for share in (each.found.changed, each.found.unchanged) if share]
        worst = min(shares, key=lambda share: share.value, default=None)
        status = overall(evidence.variables, limits.mechanism)
        found["mechanism"] = _check(worst, limits.mechanism, status == "confirmed", status=status)
    return found


def _control(circuit: CircuitEvidence, limits: Thresholds) -> Json:
    """A permutation test. A set is ahead if its share is nearer to 1, so overshooting is no advantage.

    A random direction is also ahead if projecting it out does as much harm.
    """
    if circuit.alone is None or circuit.ablated is None or not circuit.controls:
        return _check(None, limits.control, False, sets=0, median=None)
    rivals = [abs(share - 1) <= abs(circuit.alone.value - 1) for share in circuit.controls]
    for index, share in enumerate(circuit.controls_ablated):
        rivals[index] |= share <= circuit.ablated.value
    p = (1 + sum(rivals)) / (1 + len(rivals))
    ahead = p <= limits.control or (len(rivals) < CONTROLS and not any(rivals))
    typical = median(circuit.controls)
    estimate = Estimate(p, stats.proportion([True, *rivals]).interval)
    more = {"sets": len(rivals), "sets_ahead": sum(rivals), "median": typical}
    return _check(estimate, limits.control, ahead and not _in_band(typical, limits), **more)


def _in_band(share: float, limits: Thresholds) -> bool:
    return limits.alone <= share <= limits.alone_max


def _check(estimate: Estimate | None, threshold: float, passed: object, **more: object) -> Json:
    measured = estimate.json() if estimate else {"value": None, "interval": None}
    return {**measured, "threshold": threshold, "passed": bool(passed), **more}
